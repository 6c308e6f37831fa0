"""What was asked for, in a form that can travel to another machine."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelChoice:
    """Requests with equal choices can share one loaded model."""

    folder: Path | None
    hash: str
    backend: str
    precision: str | None
    threads: int | None
    engines: Path | None


@dataclass(frozen=True)
class Request:
    """Every path is absolute."""

    root: Path
    out: Path
    masks: Path | None
    source: str | None
    target: str | None
    samples: int | None
    seed: int
    model: ModelChoice

    def shorten(self, message: str) -> str:
        """One line without the folders above the cohort, whose names may say more than a report should."""
        folders = (self.root, self.out, self.masks, self.model.folder, self.model.engines)
        for folder in sorted((str(folder) for folder in folders if folder), key=len, reverse=True):
            message = message.replace(folder + os.sep, "")
        return " ".join(message.splitlines())
