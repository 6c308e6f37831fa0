"""Deciding which scans to make from which. The plan ignores the results so far, so shards find the same one."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.choosing import Choice, Chooser, lost_source
from ptrt.runtime.catalogue.ignoring import HOW_TO_IGNORE
from ptrt.runtime.catalogue.listing import Entry, Grids
from ptrt.runtime.catalogue.masks import Masks
from ptrt.runtime.catalogue.rivals import Rivals
from ptrt.runtime.catalogue.sessions import Catalogue, Session, read_catalogue
from ptrt.runtime.catalogue.subjects import one_of_each
from ptrt.runtime.cohort import nnunet
from ptrt.runtime.cohort.outputs import result_names
from ptrt.runtime.cohort.request import Request
from ptrt.runtime.core.errors import BundleError, InputError
from ptrt.runtime.core.tasks import ENHANCED, UNENHANCED, Task, display


@dataclass(frozen=True)
class Case:
    """Real scans of one session, read once, and the contrasts to make from them."""

    scan: Entry
    """The results lie on its grid."""
    others: tuple[Entry, ...]
    left_out: tuple[tuple[str, str], ...]
    targets: tuple[str, ...]
    """If only the image can tell the scan's contrast, one of them may turn out to be that contrast."""
    names: dict[str, tuple[str, str]]
    """For each target, the image and its deviation map, from the output folder."""
    is_bids: bool
    masks: tuple[Path | None, ...] = ()
    """One for each scan."""
    problem: str | None = None
    """Why it is bound to fail."""
    channels: tuple[str, ...] = ()
    """For nnU-Net, the contrasts in their order. A target that it has already is then written stripped and aligned."""
    is_check: bool = False
    """Whether its last scan is the real target, to be scored against. It then leaves a record and no image."""

    @property
    def scans(self) -> tuple[Entry, ...]:
        return self.scan, *self.others

    @property
    def mask(self) -> Path | None:
        """The one that gives the results their brain."""
        return self.masks[0] if self.masks else None

    def real(self, target: str) -> Entry | None:
        """The scan that is written as this result, if it is not synthetic."""
        return next((scan for scan in self.scans if self.channels and scan.contrast == target), None)

    def output(self, target: str) -> str:
        return self.names[target][0]


class Gap(NamedTuple):
    subject: str
    target: str
    reason: str


@dataclass
class Plan:
    catalogue: Catalogue
    ignored: list[tuple[str, str]]
    """Images that are no source, each with the reason."""
    cases: list[Case] = field(default_factory=list)
    unserved: list[Gap] = field(default_factory=list)
    """What was asked for and is not made."""
    without_t1c: list[str] = field(default_factory=list)
    """The subjects who have none, if it was not asked for."""
    channels: tuple[str, ...] = ()

    @property
    def is_bids(self) -> bool:
        return self.catalogue.is_bids


def make_plan(request: Request, bundle: Bundle) -> Plan:
    targets, tasks = _wanted(request, bundle)
    catalogue = read_catalogue(request.root, [request.out])
    refuse_if_empty(catalogue)
    masks, rivals = Masks(catalogue, request.masks), Rivals(catalogue.sessions)
    plan = Plan(catalogue, [(entry.path.as_posix(), reason) for entry, reason in catalogue.unused])
    if request.for_nnunet:
        plan.channels = nnunet.channels_of(catalogue.sessions, request.fill)
        for session, name in zip(catalogue.sessions, nnunet.case_names(catalogue.sessions), strict=True):
            case = _whole_set(session, name, plan.channels, targets, tasks, rivals)
            plan.cases.append(_completed(case, request, session, Grids(request.root), masks))
    for session in () if request.for_nnunet else catalogue.sessions:
        grids = Grids(request.root)
        chooser = Chooser(grids, session, tasks)
        for choice, own in _choose(request, session, chooser, rivals, targets, plan).items():
            names = {target: result_names(session, choice.scan, target, is_bids=plan.is_bids) for target in own}
            lost = None if request.source else lost_source(session, (choice.scan, *choice.others), own)
            case = Case(*choice, tuple(own), names, plan.is_bids, problem=lost or chooser.unsettled(choice))
            plan.cases.append(_completed(case, request, session, grids, masks))
    if plan.unserved and not plan.cases and not request.is_filling:
        subject, target, reason = plan.unserved[0]
        raise InputError(
            f"{request.root}: no subject has a source for {display(target)} ({subject}: {reason}); "
            "check --from, --to and --model"
        )
    plan.cases = _one_case_per_output(plan.cases)
    used = {mask for case in plan.cases for mask in case.masks}
    plan.ignored = [(name, reason) for name, reason in plan.ignored if request.root / name not in used]
    return plan


def _wanted(request: Request, bundle: Bundle) -> tuple[tuple[str, ...], set[Task]]:
    """The contrasts to make, and the tasks that may make them."""
    network, source = bundle.network, request.source
    tasks = {task for task in network.tasks if source is None or task.sources == (source,)}
    target = request.target or (network.default_target([source]) if source and not request.fill else None)
    named = (target,) if target else request.fill
    for contrast in named:
        if contrast != source and not any(task.target == contrast for task in tasks):
            offered = ", ".join(str(task) for task in network.tasks if len(task.sources) == 1)
            lacked = Task((source,), contrast) if source else display(contrast)
            raise BundleError(f"{bundle.folder}: has no model for {lacked}; choose from {offered}")
    return named or UNENHANCED, tasks


def refuse_if_empty(catalogue: Catalogue) -> None:
    if not any(session.scans for session in catalogue.sessions):
        reasons = "; ".join(sorted({reason for _, reason in catalogue.unused}))
        raise InputError(
            f"{catalogue.root}: holds no real T1, T1c, T2 or FLAIR scan{f' (left out: {reasons})' if reasons else ''}; "
            "give a BIDS dataset, or a folder of NIfTI files or DICOM series"
        )


def _choose(
    request: Request, session: Session, chooser: Chooser, rivals: Rivals, targets: tuple[str, ...], plan: Plan
) -> dict[Choice, list[str]]:
    """The targets to make from each set of the session's scans. What it will still lack is added to the plan."""
    unnamed = [scan for scan in session.scans if scan.contrast is None]
    present = {scan.contrast or request.source for scan in session.scans}
    unread = {scan.contrast: f"{scan.path.name} is one, but is not used: {why}" for scan, why in session.unread}
    if request.is_filling and ENHANCED not in (*targets, *present, *unread):
        plan.without_t1c.append(str(session))
    chosen = defaultdict(list)
    for target in targets:
        if request.is_filling and target in present:
            continue
        if request.is_filling and target in unread:
            plan.unserved.append(Gap(str(session), target, unread[target]))
            continue
        # With --from, the caller has said what every unnamed scan is.
        if request.is_filling and not (unnamed and request.source) and (doubt := rivals.of(session, target)):
            plan.unserved.append(Gap(str(session), target, doubt))
            continue
        choices = [Choice(scan) for scan in unnamed] or chooser.choices(target)
        for choice in choices:
            chosen[Choice(choice.scan) if request.source else choice].append(target)
        if not choices:
            plan.unserved.append(Gap(str(session), target, _why_unserved(request, session, target)))
    return chosen


def _why_unserved(request: Request, session: Session, target: str) -> str:
    has = sorted({display(str(scan.contrast)) for scan in session.scans if scan.contrast != target})
    if request.source:
        return f"it has no {display(request.source)}"
    return f"the model cannot make it from {' or '.join(has)}" if has else "it has no other contrast that ptrt can use"


def _whole_set(
    session: Session, name: str, channels: tuple[str, ...], wanted: tuple[str, ...], tasks: set[Task], rivals: Rivals
) -> Case:
    """A subject gets every channel or none."""
    names = nnunet.channel_names(name, channels)
    case = Case((session.scans or session.unread[0])[0], (), (), channels, names, False, channels=channels)
    try:
        first, *others = one_of_each(session)
    except InputError as error:
        return replace(case, problem=str(error))
    has = [str(scan.contrast) for scan in (first, *others)]
    left_out = tuple((scan.path.as_posix(), reason) for scan, reason in session.unread)
    case = replace(case, scan=first, others=tuple(others), left_out=left_out)
    for target in (channel for channel in channels if channel not in has):
        if doubt := rivals.of(session, target):
            return replace(case, problem=f"its subject seems to have no {display(target)}, but {doubt}")
        if target not in wanted:
            remedy = f"pass --fill {','.join(channels)} to make it"
            remedy += ", or --fill t1,t2,flair to go without that channel" * (target == ENHANCED)
            return replace(case, problem=f"its subject has no {display(target)}, which is a channel; {remedy}")
        if (task := Task.of(has, target)) not in tasks:
            return replace(case, problem=f"the model has no {task} task; choose one that has with --model")
    return case


def _completed(case: Case, request: Request, session: Session, grids: Grids, masks: Masks) -> Case:
    """With its masks, or with the reason that it cannot be served."""
    if case.problem:
        return case
    if request.dicom and not case.scan.slices:
        return replace(case, problem="is not DICOM, so it has no study to write into; run it without --dicom")
    try:
        return replace(case, masks=masks.of(session, case.scans, grids))
    except InputError as error:
        return replace(case, problem=str(error).removeprefix(f"{case.scan.path.as_posix()}: "))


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
                clash = f"{case.scan.path.as_posix()} would also give {case.output(target)}; list one {HOW_TO_IGNORE}"
                kept[owner] = replace(kept[owner], problem=clash)
        if free:
            kept.append(replace(case, targets=tuple(free)))
    return kept
