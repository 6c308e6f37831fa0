"""One subject's scans, checked and placed on the model's grid, and the passes that make a contrast from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptrt.runtime.bundle.identification import Classifier, Identity, identify
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import Task, contrast_named, display
from ptrt.runtime.formats.sources import Source
from ptrt.runtime.imaging.alignment import LEAST_AGREEMENT, edge_agreement
from ptrt.runtime.imaging.brain import Brain, brain_within, find_brain
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.scan import same_grid
from ptrt.runtime.imaging.slices import Slices, joined
from ptrt.runtime.synthesis import Timings

NEGLIGIBLE_SHARE = 0.001
FULL_COVERAGE = 0.95
USUAL_BRAIN_ML = (800, 2100)


class Placed(NamedTuple):
    given: Source
    identity: Identity
    slices: Slices
    coverage: float
    """Its share of the first scan's brain."""


class Pass(NamedTuple):
    """One run of the network. Its answer counts where `slices.mask` is set."""

    task: Task
    slices: Slices


@dataclass(frozen=True)
class Job:
    """Scans that have passed every check. Any contrast that they lack can be made from it."""

    scans: tuple[Placed, ...]
    """The result lies on the grid of the first."""
    grid: Grid
    skull_stripped: bool
    brain_ml: float
    timings: Timings

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(placed.identity.contrast for placed in self.scans)

    def task(self, target: str | None, network: Network) -> Task:
        if (target := contrast_named(target) or network.default_target(self.sources)) is None:
            raise InputError("these scans lack only T1c, whose enhancement would be a guess; pass --to t1c to make it")
        if target in self.sources:
            name = self.scans[self.sources.index(target)].given.scan.name
            raise InputError(f"{name}: is already {display(target)}; choose another contrast with --to")
        return Task.of(self.sources, target)

    def passes(self, task: Task) -> list[Pass]:
        """The bridge starts from the task's first source, so where that one ends, the others make the rest."""
        by_contrast = {placed.identity.contrast: placed.slices for placed in self.scans}
        whole, passes = self.scans[0].slices, []
        left = whole.mask
        for start in range(len(task.sources)):
            first, *further = (by_contrast[source] for source in task.sources[start:])
            rest = None if first is whole else left & ~first.mask
            is_last = rest is None or np.count_nonzero(rest) <= NEGLIGIBLE_SHARE * np.count_nonzero(whole.mask)
            slices = joined(first, further, left, whole) if is_last else joined(first, further, left & first.mask)
            passes.append(Pass(Task(task.sources[start:], task.target), slices))
            if rest is None or is_last:
                break
            left = rest
        return passes

    def doubts(self) -> list[str]:
        """Reasons to look at the result before using it."""
        least, most = USUAL_BRAIN_ML
        doubts = [note for placed in self.scans for note in (*placed.given.scan.notes, placed.identity.doubt) if note]
        if not least <= self.brain_ml <= most:
            doubts.append(f"the brain measures {self.brain_ml:.0f} mL, and {least} to {most} is usual")
        return doubts

    @property
    def notes(self) -> list[str]:
        notes = []
        for placed in self.scans:
            if placed.coverage < FULL_COVERAGE:
                notes.append(
                    f"the {display(placed.identity.contrast)} covers {placed.coverage:.0%} of the brain, "
                    "and the rest is made without it"
                )
        return notes


def prepare_job(
    given: Sequence[tuple[str | None, Source]], network: Network, classifier: Classifier, threads: int, timings: Timings
) -> Job:
    """`given` pairs each scan with the contrast that the caller says it has, or None."""
    first = given[0][1]
    for _, other in given[1:]:
        if not same_grid(other.scan, first.scan):
            raise InputError(f"{other.scan.name}: is not on the grid of {first.scan.name}; register it onto that scan")
    with timings.of("prepare"):
        brain = find_brain(first.scan, first.mask, threads)
        grid = Grid(first.scan, brain, network, threads=threads)
    size = np.count_nonzero(brain.mask)

    def place(said: str | None, source: Source, own: Brain) -> Placed:
        with timings.of("prepare"):
            slices = grid.slices(own)
        with timings.of("classify"):
            option = "--from " if own is brain else "--with CONTRAST=SCAN, where CONTRAST is "
            seen = classifier.probabilities(slices)
            identity = identify(source.scan.name, seen, contrast_named(said), source.named, source.enhanced, option)
        return Placed(source, identity, slices, np.count_nonzero(own.mask) / size)

    scans = [place(*given[0], brain)]
    for said, other in given[1:]:
        with timings.of("prepare"):
            own = brain_within(other.scan, brain)
        scans.append(place(said, other, own))
        with timings.of("prepare"):
            _check_belongs(scans[-1], scans[:-1])
    return Job(tuple(scans), grid, brain.stripped, round(size * float(brain.spacing.prod()) / 1000, 1), timings)


def _check_belongs(new: Placed, earlier: list[Placed]) -> None:
    name = new.given.scan.name
    for other in earlier:
        if other.identity.contrast == new.identity.contrast:
            raise InputError(
                f"{name}: is {display(new.identity.contrast)}, and so is {other.given.scan.name}; give each contrast "
                "once, and if they differ, say which is which with --from and --with CONTRAST=SCAN"
            )
    if max(edge_agreement(other.slices, new.slices) for other in earlier) < LEAST_AGREEMENT:
        raise InputError(
            f"{name}: its anatomy does not line up with that of {earlier[0].given.scan.name}; "
            "check that they are of one person, and register them"
        )
