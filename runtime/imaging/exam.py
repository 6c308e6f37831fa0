"""One person's contrasts, brought onto the voxels of the first. Synthesis, training and calibration all go this way."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.imaging.alignment import CLEAR_AGREEMENT, LEAST_AGREEMENT, edge_agreement
from ptrt.runtime.imaging.brain import MIN_FURTHER_COVERAGE, Brain, brain_within, find_brain
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.scan import Scan, same_grid
from ptrt.runtime.imaging.slices import Slices

if TYPE_CHECKING:
    from ptrt.runtime.imaging.registration import Volume

WORTH_RESAMPLING = 1.25  # the gain in agreement


class Mismatch(InputError):
    """A scan cannot be made to fit the others."""


class Member(NamedTuple):
    brain: Brain
    """What the scan shows of the first one's brain, on that one's voxels."""
    slices: Slices
    coverage: float = 1.0
    transform: np.ndarray | None = None
    """From a place in the first scan to the same anatomy in this one, in RAS millimetres. None if it was not moved."""
    moved_mm: float = 0.0


class Exam:
    def __init__(self, first: Scan, network: Network, mask: Scan | None = None, threads: int = 1) -> None:
        self._first, self._threads = first, threads
        self.brain = find_brain(first, mask, threads)
        self.grid = Grid(first, self.brain, network, threads=threads)
        self.members = [Member(self.brain, self.grid.slices(self.brain))]

    def add(self, scan: Scan, mask: Scan | None = None) -> Member:
        """Register the scan, unless it lies right already. One that cannot be made to fit is refused.

        `mask` is its own brain mask, which only registration needs.
        """
        member, agreement = None, -1.0
        if same_grid(scan, self._first):
            member = self._member(brain_within(scan, self.brain))
            agreement = self._agreement(member)
        if agreement < CLEAR_AGREEMENT:
            from ptrt.runtime.imaging.registration import Volume  # SimpleITK takes a while to load

            moving, needed = Volume(scan, find_brain(scan, mask, self._threads)), WORTH_RESAMPLING * agreement
            for widely in (False, True):
                moved = self._registered(moving, widely)
                if (after := self._agreement(moved)) > max(needed, agreement) or agreement < min(
                    after, LEAST_AGREEMENT
                ):
                    member, agreement = moved, after
                if agreement >= CLEAR_AGREEMENT or (
                    member and member.transform is None and agreement >= LEAST_AGREEMENT
                ):
                    break
        if member is None or agreement < LEAST_AGREEMENT:
            raise Mismatch(
                f"{scan.name}: its anatomy does not line up with that of {self._first.name}, even when registered; "
                "check that both are of one person"
            )
        self.members.append(member)
        return member

    def _member(self, brain: Brain) -> Member:
        coverage = np.count_nonzero(brain.mask) / np.count_nonzero(self.brain.mask)
        return Member(brain, self.grid.slices(brain), coverage)

    def _agreement(self, new: Member) -> float:
        """The best with any earlier scan, as some pairs of contrasts share few edges."""
        best = -1.0
        for member in self.members:
            if (best := max(best, edge_agreement(member.slices, new.slices))) >= CLEAR_AGREEMENT:
                break
        return best

    @cached_property
    def _fixed(self) -> "Volume":
        from ptrt.runtime.imaging.registration import Volume

        return Volume(self._first, self.brain)

    def _registered(self, moving: "Volume", widely: bool) -> Member:
        from ptrt.runtime.imaging import registration

        transform = registration.find_transform(self._fixed, moving, self._threads, widely=widely)
        brain = registration.resampled(moving, transform, self._fixed, self._threads)
        if (share := np.count_nonzero(brain.mask) / np.count_nonzero(self.brain.mask)) < MIN_FURTHER_COVERAGE:
            raise InputError(f"{moving.name}: covers only {share:.0%} of the first scan's brain; leave it out")
        return self._member(brain)._replace(transform=transform, moved_mm=registration.moved_by(transform, self._fixed))
