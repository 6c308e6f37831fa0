"""Keeping one study's results from being replaced by, or credited to, another with the same subject names."""

import hashlib
import os
from pathlib import Path

from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.cohort.planning import Plan
from ptrt.runtime.cohort.records import Record, unchanged
from ptrt.runtime.cohort.request import Request
from ptrt.runtime.cohort.store import Store
from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.formats.declarations import Declaration


def study_of(root: Path) -> str:
    """A hash, since a record holds no path above the cohort. The inode tells two folders that are mounted in turn."""
    return hashlib.sha256(os.fsencode(f"{root}\0{root.stat().st_ino}")).hexdigest()[:16]


def refuse_another_study(request: Request, store: Store, plan: Plan, overwrite: bool) -> None:
    """A result made from another folder is this study's only if its source is here too, byte for byte."""
    # Release 0.2.0 recorded no study, but an output folder inside the input is that input's.
    own = {request.study, *[""] * request.out.is_relative_to(request.root)}
    scans = {scan.path.as_posix(): scan for case in plan.cases for scan in case.scans}
    outputs = {case.output(target) for case in plan.cases for target in case.targets}
    absent, recognised = None, False
    records = [record for record in store.records() if os.path.lexists(request.out / record.output)]
    # One changed scan is made again. But a folder whose every scan has changed may have been refilled.
    replaced = [record for record in records if record.output in outputs]
    several = len({record.source for record in replaced}) > 1
    if several and not overwrite and not any(_has_source(request, record, scans) for record in replaced):
        raise OutputError(
            f"{request.out}: holds another study's results, or every scan has changed since they were made; "
            "give each study its own output folder, or pass --overwrite to replace them"
        )
    for record in records:
        if record.study in own or _has_source(request, record, scans):
            recognised = True
        elif record.output in outputs or os.path.lexists(request.root / record.source):
            raise _another(request, record)
        else:
            absent = record
    if absent and plan.is_bids and not recognised:  # a derivative dataset links to one source dataset
        raise _another(request, absent)


def _has_source(request: Request, record: Record, scans: dict[str, Entry]) -> bool:
    try:
        files = scans.get(record.source, Entry(Path(record.source), Declaration())).files(request.root)
    except InputError:
        return False
    return len(files) <= len(record.inputs) and all(map(unchanged, files, record.inputs))


def _another(request: Request, record: Record) -> OutputError:
    return OutputError(
        f"{request.out}: holds another study's results, as {record.output} was not made from a scan in "
        f"{request.root}; give each study its own output folder, or if it is the same study, delete that file"
    )
