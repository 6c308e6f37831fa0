"""Which of a session's scans a contrast is made from, and why any other is left out."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from ptrt.runtime.catalogue.ignoring import HOW_TO_IGNORE
from ptrt.runtime.catalogue.listing import DAMAGED, Entry, Grids
from ptrt.runtime.catalogue.sessions import Session
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import BEST_SOURCES, ENHANCED, Task, display
from ptrt.runtime.formats.names import BIDS_NAME, entities

MOST_SCANS = 64  # of one session; every pair of them is compared


class Choice(NamedTuple):
    scan: Entry
    """It gives the result its grid, its brain and its name."""
    others: tuple[Entry, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()
    """The session's scans that are not used, each with the reason."""


class Chooser:
    """For one session."""

    def __init__(self, grids: Grids, session: Session, tasks: Collection[Task]) -> None:
        if len(session.scans) > MOST_SCANS:
            raise InputError(
                f"{grids.root / str(session)}: has over {MOST_SCANS} scans for one subject; "
                "give each subject a folder, or start each file's name with the subject's"
            )
        self._grids, self._session, self._tasks = grids, session, tasks

    def choices(self, target: str) -> list[Choice]:
        """One for each run of the best contrast in the largest set of sources that can be used together."""
        order = sorted(BEST_SOURCES[target], key=lambda contrast: contrast == ENHANCED)
        scans = [scan for scan in self._session.scans if scan.contrast in order]
        # The result ends where the first scan does.
        whole = {scan.contrast for scan in scans if not scan.is_slab_beside(scans)}
        order.sort(key=lambda contrast: contrast not in whole)
        options = {scan: sets for scan in scans if (sets := list(self._sets(scan, scans, order, target)))}

        def merit(chosen: tuple[Entry, ...]) -> tuple[int, list[int]]:
            return len(chosen), [-order.index(str(scan.contrast)) for scan in chosen]

        best = [max(sets, key=merit) for sets in options.values()]
        leading = max(best, key=merit)[0].contrast if best else None
        return [
            Choice(first, tuple(rest), tuple(self._left_out(first, rest, scans, target)))
            for first, *rest in best
            if first.contrast == leading
        ]

    def unsettled(self, choice: Choice) -> str | None:
        """Why a further source cannot be chosen. One of two T1s may be enhanced, unless BIDS vouches for both."""
        for used in choice.others:
            for scan in self._session.scans:
                is_twin = scan.contrast == used.contrast and scan != used and not BIDS_NAME.fullmatch(scan.stem)
                if is_twin and _kinship(choice.scan, scan) == _kinship(choice.scan, used):
                    return tie(used, scan)
        return None

    def _sets(self, first: Entry, scans: list[Entry], order: list[str], target: str) -> Iterator[tuple[Entry, ...]]:
        """Those that start with `first` and that the model has a task for."""
        sets: list[tuple[Entry, ...]] = [(first,)]
        for contrast in order[order.index(str(first.contrast)) + 1 :]:
            fitting = [scan for scan in scans if scan.contrast == contrast]
            if fitting:
                closest = fitting[0] if len(fitting) == 1 else max(fitting, key=partial(self._closeness, first))
                sets += [(*chosen, closest) for chosen in sets]
        return (chosen for chosen in sets if _task(chosen, target) in self._tasks)

    def _closeness(self, first: Entry, scan: Entry) -> tuple[bool, int, bool]:
        return *_kinship(first, scan), self._grids.same(first, scan)

    def _left_out(self, first: Entry, rest: list[Entry], scans: list[Entry], target: str) -> Iterator[tuple[str, str]]:
        for scan in scans:
            if scan.contrast == first.contrast or scan in rest:
                continue
            if any(scan.contrast == used.contrast for used in rest):
                reason = f"another {display(str(scan.contrast))} is used; to pick this one, list that {HOW_TO_IGNORE}"
            else:
                reason = f"the model has no {_task((first, *rest, scan), target)} task"
            yield scan.path.as_posix(), reason
        for scan, reason in self._session.unread:
            if scan.contrast not in (target, first.contrast):
                yield scan.path.as_posix(), reason


def lost_source(session: Session, used: Collection[Entry], unwanted: Collection[str]) -> str | None:
    """Why a series that would have been a source is none, if too little of it is left to be read and refused."""
    for scan, why in session.unread:
        if why == DAMAGED and scan.contrast not in (None, *unwanted, *(one.contrast for one in used)):
            return f"{scan.path.as_posix()}: {why}, or list it {HOW_TO_IGNORE}"
    return None


def tie(first: Entry, second: Entry) -> str:
    return (
        f"{first.path.as_posix()}: is a {display(str(first.contrast))}, and so is {second.path.as_posix()}; "
        f"list the one to leave out {HOW_TO_IGNORE}"
    )


def _kinship(first: Entry, scan: Entry) -> tuple[bool, int]:
    return not scan.declared.enhanced, len(entities(scan.stem).items() & entities(first.stem).items())


def _task(scans: tuple[Entry, ...], target: str) -> Task:
    return Task.of([str(scan.contrast) for scan in scans], target)
