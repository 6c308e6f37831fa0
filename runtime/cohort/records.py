"""What is remembered of each synthetic scan, and whether that still holds."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.cohort.planning import Case
from ptrt.runtime.cohort.request import Request
from ptrt.runtime.formats.volumes import member_files, open_image

DONE, FAILED, SKIPPED, PENDING = "done", "failed", "skipped", "pending"
CHECKED = "checked"  # a real scan was made again, to be scored


class Stamp(TypedDict):
    """The hash decides whether a file changed. The times only save reading it again."""

    sha256: str
    size: int
    mtime_ns: int
    ctime_ns: int | None


@dataclass(frozen=True)
class Record:
    status: str
    """`done`, `failed`, `pending`, or `skipped` if the image showed that this scan was not to be made."""
    output: str
    """From the output folder."""
    source: str
    """The scan whose grid the result has, from the input folder."""
    recipe: dict[str, Any]
    """The task, the model and every setting that can change the image."""
    reason: str = ""
    """Why it failed or was skipped."""
    doubts: list[str] = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)
    """What `ptrt synth --report` holds."""
    inputs: list[Stamp] = field(default_factory=list)
    files: dict[str, Stamp] = field(default_factory=dict)
    earlier_files: dict[str, Stamp] = field(default_factory=dict)
    """Those of an earlier run, which may outlast a kill or a failure and must still be known as ptrt's."""
    others: list[str] = field(default_factory=list)
    """The further sources."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The subject's scans that were not used for it, each with the reason."""
    study: str = ""

    @property
    def notes(self) -> list[str]:
        """What a user should know of it, other than its doubts."""
        return [note for note in self.report.get("notes", ()) if note not in self.doubts]


def pending_record(request: Request, case: Case, target: str) -> Record:
    recipe: dict[str, Any] = {
        "from": "+".join(scan.contrast or request.source or "" for scan in case.scans) or None,
        "agent": case.scan.declared.enhanced,
        "to": target,
        "mask": case.mask and case.mask.relative_to(request.masks or request.root).as_posix(),
        "model_hash": request.model.hash,
        "code": request.model.code,
        "backend": request.model.backend,
        "precision": request.model.precision,
        "sd": request.sd,
        "samples": request.samples,
        "seed": request.seed if request.samples else None,
    }
    if case.channels:
        recipe |= {"channels": list(case.channels), "real": bool(real := case.real(target))}
        recipe |= {"from": target, "scan": real.path.as_posix()} if real else {}
    if request.model.profile_hash:
        recipe["profile_hash"] = request.model.profile_hash
    if case.is_check:
        recipe["check"] = True
    elif request.dicom:
        recipe["dicom"] = True
    source, *others = (scan.path.as_posix() for scan in case.scans)
    left_out = dict(case.left_out)
    return Record(PENDING, case.output(target), source, recipe, others=others, left_out=left_out, study=request.study)


def input_files(request: Request, case: Case) -> list[Path]:
    return files_of(request.root, case.scans, case.masks)


def files_of(root: Path, scans: Sequence[Entry], masks: Sequence[Path | None]) -> list[Path]:
    """The first scan's come first."""
    of_masks = [file for mask in dict.fromkeys(masks) if mask for file in member_files(open_image(mask))]
    return [file for scan in scans for file in scan.files(root)] + of_masks


def stamp(path: Path, *, will_move: bool = False) -> Stamp:
    """Scans unpacked from one archive can share a size and an mtime, so the ctime is kept, unless a move resets it."""
    status = path.stat()
    ctime = None if will_move else status.st_ctime_ns
    return Stamp(sha256=_sha256(path), size=status.st_size, mtime_ns=status.st_mtime_ns, ctime_ns=ctime)


def unchanged(path: Path, known: Stamp) -> bool:
    try:
        status = path.stat()
        untouched = status.st_mtime_ns == known["mtime_ns"] and known["ctime_ns"] in (None, status.st_ctime_ns)
        return status.st_size == known["size"] and (untouched or _sha256(path) == known["sha256"])
    except OSError:
        return False


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()
