"""Deciding which scans to make from which. The plan depends on the input alone, so every shard finds the same one."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.cohort.discovery import Found, discover
from ptrt.runtime.cohort.masks import Masks
from ptrt.runtime.cohort.request import Request
from ptrt.runtime.core.errors import BundleError, InputError
from ptrt.runtime.core.tasks import CONTRASTS, Task

# For each target, best first, as measured on held-out subjects.
BEST_SOURCES = {"t1": ("t2", "flair"), "t2": ("t1", "flair"), "flair": ("t2", "t1")}


@dataclass(frozen=True)
class Case:
    """One real scan, read once, and the contrasts to make from it."""

    scan: Found
    targets: tuple[str, ...]
    """If only the image can tell the scan's contrast, one of them may turn out to be that contrast."""
    mask: Path | None = None
    problem: str | None = None
    """Why it is bound to fail."""

    def output(self, target: str) -> str:
        return self.scan.result_names(target)[0]


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    ignored: list[tuple[str, str]]
    """Images that are no source, each with the reason."""
    unserved: list[tuple[str, str]]
    """Subjects, each with a contrast that none of its scans can give."""
    is_bids: bool


def make_plan(request: Request, bundle: Bundle) -> Plan:
    tasks = _tasks(request, bundle)
    scans, ignored = discover(request.root, request.out)
    if not scans:
        reasons = "; ".join(sorted({reason for _, reason in ignored}))
        raise InputError(
            f"{request.root}: holds no real T1, T2 or FLAIR scan{f' (left out: {reasons})' if reasons else ''}; "
            "give a BIDS dataset, BraTS folders or a folder of NIfTI files"
        )
    subjects: dict[tuple[Path, str], list[Found]] = defaultdict(list)
    for scan in scans:
        subjects[scan.folder, scan.subject].append(replace(scan, contrast=scan.contrast or request.source))
    filling = not (request.source or request.target)
    targets: dict[Found, list[str]] = defaultdict(list)
    unserved = []
    for (folder, name), own in subjects.items():
        present = {scan.contrast for scan in own}
        for target in CONTRASTS if filling else [tasks[0].target]:
            if filling and target in present:
                continue
            best = next((s for s in BEST_SOURCES[target] if s in present and Task(s, target) in tasks), None)
            sources = [scan for scan in own if scan.contrast == best]  # with no best, those that are not named
            for scan in sources:
                targets[scan].append(target)
            if not sources:
                unserved.append((name or folder.as_posix(), target))
    if unserved and not targets:
        names = " or ".join(map(str, tasks))
        raise InputError(f"{request.root}: no subject has a source for {names}; check --from, --to and --model")
    masks = Masks(request.root, request.masks, scans)
    cases = [_with_mask(Case(scan, tuple(made)), masks) for scan, made in targets.items()]
    return Plan(_one_case_per_output(cases), ignored, unserved, scans[0].is_bids)


def _tasks(request: Request, bundle: Bundle) -> list[Task]:
    if request.source:
        task = Task(request.source, request.target or bundle.network.default_target(request.source))
        bundle.measured(Graph(task, FP32))  # refuses a task that the bundle lacks
        return [task]
    tasks = [task for task in bundle.network.tasks if request.target in (None, task.target)]
    if not tasks:
        offered = ", ".join(map(str, bundle.network.tasks))
        raise BundleError(f"{bundle.folder}: has no model for --to {request.target}; choose from {offered}")
    return tasks


def _with_mask(case: Case, masks: Masks) -> Case:
    try:
        return replace(case, mask=masks.of(case.scan))
    except InputError as error:
        return replace(case, problem=str(error))


def _one_case_per_output(cases: list[Case]) -> list[Case]:
    """Where two scans would give one file, neither is picked: the first stays in the plan, to fail."""
    kept: list[Case] = []
    owners: dict[str, int] = {}
    for case in cases:
        free = []
        for target in case.targets:
            owner = owners.setdefault(case.output(target).casefold(), len(kept))  # some file systems ignore case
            if owner == len(kept):
                free.append(target)
            else:
                clash = f"{case.scan.path.as_posix()} would also give {case.output(target)}; keep one of the two"
                kept[owner] = replace(kept[owner], problem=clash)
        if free:
            kept.append(replace(case, targets=tuple(free)))
    return kept
