"""One subject's scans, checked and placed on the model's grid, and the passes that make a contrast from them."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from ptrt.runtime.bundle.identification import Classifier, Identity, identify
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import Task, contrast_named, display
from ptrt.runtime.formats.sources import Source
from ptrt.runtime.imaging.exam import Exam, Member
from ptrt.runtime.imaging.filters import eroded
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.overlap import share_a_mask
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.imaging.slices import Slices, joined
from ptrt.runtime.synthesis import Timings

NEGLIGIBLE_SHARE = 0.003
RIM_STEPS = 3  # of 2 mm, from each side


class Placed(NamedTuple):
    given: Source
    identity: Identity
    slices: Slices
    coverage: float
    """Its share of the brain that the scans show between them."""
    moves: list[str]
    """A note, if it was registered."""
    off_grid: float
    """The share of its own brain for which the result's grid has no room."""
    blank_ml: float
    """How much of the brain is solid background in it."""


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

    def placed_others(self) -> list[np.ndarray]:
        return [self.grid.restore(placed.slices.centres(), 0) for placed in self.scans[1:]]

    def passes(self, task: Task, network: Network) -> list[Pass]:
        """Each part of the brain is made by the task of the sources that show it. A thin rim gets no pass."""
        by_contrast = {placed.identity.contrast: placed.slices for placed in self.scans}
        whole, passes = reduce(_completed, (placed.slices for placed in self.scans)), []
        left, size = whole.mask, int(np.count_nonzero(whole.mask))
        for start, leader in enumerate(task.sources):  # the bridge starts from it, so it has to be there
            first = by_contrast[leader]
            rest = None if first is whole else left & ~first.mask
            is_last = rest is None or np.count_nonzero(rest) <= NEGLIGIBLE_SHARE * size
            region, own = left if is_last else left & first.mask, Task(task.sources[start:], task.target)
            for part, mask in self._divided(own, region, size, network):
                further = [by_contrast[source] for source in part.sources[1:]]
                passes.append(Pass(part, joined(first, further, mask, whole if is_last else None)))
            if rest is None or is_last:
                break
            left = rest
        return passes

    def _divided(self, task: Task, region: np.ndarray, size: int, network: Network) -> list[tuple[Task, np.ndarray]]:
        """The task, and those without the further sources that end within the region, each with its part of it."""
        leader, *further = task.sources
        partial = {
            placed.identity.contrast: placed.slices.mask
            for placed in self.scans
            if placed.identity.contrast in further and placed.coverage < 1 - NEGLIGIBLE_SHARE
        }
        parts = []
        for absent in chain(*(combinations(partial, count) for count in range(len(partial), 0, -1))):
            lesser = Task((leader, *(source for source in further if source not in absent)), task.target)
            part = _without_rims(region & ~reduce(np.logical_or, (partial[source] for source in absent)), region)
            if lesser in network.tasks and np.count_nonzero(part) > NEGLIGIBLE_SHARE * size:
                parts.append((lesser, part))
                region = region & ~part
        return [(task, region), *parts] if not parts or region.any() else parts


def _without_rims(part: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Two masks of one brain differ a little in every slice, which is not worth running the network again for."""
    for plane, whole in zip(part, region, strict=True):
        if plane.any() and (whole > plane).any() and not eroded(plane[None, ::2, ::2], RIM_STEPS).any():
            plane[:] = False
    return part


def _completed(slices: Slices, other: Slices) -> Slices:
    """With the other's planes wherever only that shows the brain."""
    if not (other.mask > slices.mask).any():
        return slices
    planes = np.where(slices.tissue, slices.planes, other.planes)
    return replace(slices, planes=planes, tissue=slices.tissue | other.tissue, mask=slices.mask | other.mask)


def prepare_job(
    given: Sequence[tuple[str | None, Source]], network: Network, classifier: Classifier, threads: int, timings: Timings
) -> Job:
    """`given` pairs each scan with the contrast that the caller says it has, or None."""
    sources, identities = [source for _, source in given], list[Identity]()
    with timings.of("prepare"):
        exam = Exam(sources[0].scan, network, sources[0].mask, threads)
    for said, source in given:
        with timings.of("prepare"):
            member = exam.add(source.scan, source.mask) if identities else exam.members[0]
        with timings.of("classify"):
            option = "--with CONTRAST=SCAN, where CONTRAST is " if identities else "--from "
            seen = classifier.probabilities(member.slices)
            identity = identify(source.scan.name, seen, contrast_named(said), source.named, source.enhanced, option)
        for twin, earlier in zip(sources, identities, strict=False):
            if earlier.contrast == identity.contrast:
                raise InputError(
                    f"{source.scan.name}: is {display(identity.contrast)}, and so is {twin.scan.name}; give each "
                    "contrast once, and if they differ, say which is which with --from and --with CONTRAST=SCAN"
                )
        identities.append(identity)
    members, leader = exam.members, identities[0]
    if len(members) > 2 and all(member.transform is not None for member in members[1:]):
        with timings.of("prepare"):
            if outvoting := _outvoting([source.scan for source in sources], exam, network, threads):
                members, leader = outvoting, identities[1]
    grid, brain = exam.grid, exam.brain
    del exam
    if any(member.transform is not None for member in members):
        _release_memory()
    scans = []
    for source, own, one in zip(sources, identities, members, strict=True):
        moves = one.moved(own.contrast, leader.contrast)
        scans.append(Placed(source, own, one.slices, one.coverage, moves, one.off_grid, one.brain.blank_ml))
    return Job(tuple(scans), grid, brain.stripped, round(brain.millilitres, 1), timings)


def _release_memory() -> None:
    """glibc keeps what registration freed, in pieces too small for the network's arrays."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _outvoting(scans: list[Scan], exam: Exam, network: Network, threads: int) -> list[Member] | None:
    """Scans that were stripped with one mask are a set. If only the first is out of line, it alone is moved."""
    first, second, *rest = scans
    if not all(share_a_mask(first, scan) for scan in (second, *rest)):
        return None
    other = Exam(second, network, threads=threads)
    if np.array_equal(other.brain.mask, exam.brain.mask) and all(other.add(one).transform is None for one in rest):
        return [other.add(first), *other.members[:-1]]
    return None
