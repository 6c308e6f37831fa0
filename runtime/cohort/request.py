"""What was asked for, in a form that can travel to another machine."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@cache
def code_hash() -> str:
    """Of the runtime's own source, so that no fix to it leaves an older result standing."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class ModelChoice:
    """Requests with equal choices can share one loaded model."""

    folder: Path | None
    hash: str
    backend: str
    precision: str | None
    threads: int | None
    engines: Path | None
    code: str
    profile: Path | None = None
    profile_hash: str | None = None
    scans: int | None = None
    """Of the whole cohort, so that every run and shard takes the same back end."""


@dataclass(frozen=True)
class Request:
    """Every path is absolute."""

    root: Path
    study: str
    """Tells `root` from any other input folder."""
    out: Path
    masks: Path | None
    source: str | None
    target: str | None
    fill: tuple[str, ...]
    """Empty if the caller named none."""
    sd: bool
    samples: int | None
    seed: int
    model: ModelChoice
    for_nnunet: bool = False
    dicom: bool = False

    @property
    def is_filling(self) -> bool:
        """Whether only what a subject lacks is made. A named task runs for everyone."""
        return bool(self.fill) or not (self.source or self.target)

    def shorten(self, message: str) -> str:
        return shortened(message, (self.root, self.out, self.masks, self.model.folder, self.model.engines))


def shortened(message: str, folders: Iterable[Path | None]) -> str:
    """One line without the folders above the cohort, whose names may say more than a report should."""
    for folder in sorted((str(folder) for folder in folders if folder), key=len, reverse=True):
        message = message.replace(folder + os.sep, "")
    return " ".join(message.splitlines())
