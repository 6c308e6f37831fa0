"""One person's contrasts, brought onto the voxels of the first. Synthesis, training and calibration all go this way."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import display
from ptrt.runtime.imaging import overlap
from ptrt.runtime.imaging.alignment import CLEAR_AGREEMENT, Alignment, alignment
from ptrt.runtime.imaging.brain import Brain, brain_within, check_coverage, find_brain
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.imaging.slices import Slices, widest_slices

if TYPE_CHECKING:
    from ptrt.runtime.imaging.registration import Volume

# Once registered, two people agree by up to 0.06 and a mirror image by 0.1. One blurred person can fall to 0.13.
LEAST_AGREEMENT, SURE_AGREEMENT = 0.1, 0.2
LEAD_OVER_MIRROR = 1.5
FULL_COVERAGE = 0.95
# The contrasts of a published, aligned set lie up to this far apart, and moving them gains nothing.
TOLERATED_MM = 1.5
SOME_GAIN, GREAT_GAIN = 1.1, 1.7  # in agreement

Lay = Callable[[Brain], Brain]
"""Gives what one scan shows of a brain on the first scan's grid."""


class Mismatch(InputError):
    """A scan cannot be made to fit the others."""


class Member(NamedTuple):
    brain: Brain
    """What the scan shows of the exam's brain, on the first scan's voxels."""
    slices: Slices
    lay: Lay
    coverage: float = 1.0
    transform: np.ndarray | None = None
    """From a place in the first scan to the same anatomy in this one, in RAS millimetres. None if it was not moved."""
    moved_mm: float = 0.0
    fit: Alignment = Alignment(1.0, True)
    """With the earlier scan that it fits best, as some pairs of contrasts share few edges."""
    off_grid: float = 0.0
    """The share of its own brain for which the first scan's grid has no room."""

    def moved(self, contrast: str, onto: str) -> list[str]:
        """A note, if it was registered."""
        note = f"the {display(contrast)} was registered onto the {display(onto)}, which moved it by up to"
        return [] if self.transform is None else [f"{note} {self.moved_mm:.1f} mm"]


class Exam:
    """Adding a scan that shows more of the brain replaces `brain`, `grid` and every one of `members`."""

    def __init__(self, first: Scan, network: Network, mask: Scan | None = None, threads: int = 1) -> None:
        self._first, self._network, self._threads = first, network, threads
        self._start(mask)

    def _start(self, mask: Scan | None) -> None:
        self.brain = find_brain(self._first, mask, self._threads)
        self.grid = Grid(self._first, self.brain, self._network, threads=self._threads)
        self.members = [Member(self.brain, self.grid.slices(self.brain), partial(overlap.reboxed, self.brain))]
        self._given, self._own_brain = [(self._first, mask)], self.brain
        self._fixed: Volume | None = None

    def add(self, scan: Scan, mask: Scan | None = None) -> Member:
        """Register the scan, unless it lies right already. One that cannot be made to fit is refused.

        `mask` is its own brain mask, which is needed only to register it or to widen the exam's brain. If it is
        the first scan's too, it was borrowed from this one, and so moves with it.
        """
        laid, own = overlap.on_grid_of(self._first, scan), None
        member = None if laid is None else self._member(scan.name, partial(brain_within, laid))
        if member is None or not member.fit.is_clear:
            member = self._registered(scan, own := find_brain(scan, mask, self._threads), member)
        elif overlap.has_more_tissue(scan, member.brain):
            with suppress(InputError):  # what lies within the first scan's brain has passed its checks
                own = find_brain(scan, mask, self._threads)
        (_, borrowed), *earlier = self._given
        if own and mask and borrowed and mask.name == borrowed.name and member.moved_mm > TOLERATED_MM:
            self._start(overlap.mask_for(self._first, scan, own, member.transform))
            for pair in earlier:
                self.add(*pair)
            return self.add(scan, mask)
        self.members.append(member)
        self._given.append((scan, mask))
        if own is not None:
            self._take_in(scan, own)
        return self.members[-1]

    def _take_in(self, scan: Scan, own: Brain) -> None:
        """Widen the brain by what the newest member alone shows of it."""
        member = self.members[-1]
        lacking, off_grid = overlap.shares_beyond(self._first, self.brain, scan, own, member.transform)
        self.members[-1] = member._replace(off_grid=off_grid)
        if lacking > overlap.NEGLIGIBLE_PART:
            self.brain = overlap.widened(self._first, self.brain, scan, own, member.transform)
            self.grid = Grid(self._first, self.brain, self._network, threads=self._threads)
            for index, earlier in enumerate(self.members):
                brain, slices, _, coverage, *_ = self._laid(earlier.lay)
                self.members[index] = earlier._replace(brain=brain, slices=slices, coverage=coverage)

    def _laid(self, lay: Lay) -> Member:
        brain = overlap.with_rim(lay(self.brain), self.brain.mask)
        coverage = 1.0 if brain.mask is self.brain.mask else brain.millilitres / self.brain.millilitres
        return Member(brain, self.grid.slices(brain), lay, coverage)

    def _member(self, name: str, lay: Lay) -> Member:
        member, fits = self._laid(lay), []
        middle = widest_slices(member.slices.mask, 3)
        for other, (given, _) in zip(self.members, self._given, strict=True):
            if np.abs(member.slices.centres(middle) - other.slices.centres(middle)).max() < 1e-3:
                raise InputError(f"{name}: is the same image as {given.name}; give each scan once")
        for other in self.members:
            fits.append(alignment(other.slices, member.slices, self.grid.slice_mm))
            if fits[-1].is_clear:
                break
        return member._replace(fit=fits[-1] if fits[-1].is_clear else max(fits))

    def _registered(self, scan: Scan, own: Brain, as_it_lies: Member | None) -> Member:
        from ptrt.runtime.imaging.registration import Volume  # SimpleITK takes a while to load

        check_coverage(scan.name, own.millilitres / self.brain.millilitres)
        best, agreement, moving = as_it_lies, as_it_lies.fit.agreement if as_it_lies else 0, Volume.of(scan, own)
        for widely in (False, True):
            if found := self._moved(moving, widely=widely):
                moved, mean_mm = found
                is_near = as_it_lies is not None and best is as_it_lies and mean_mm <= TOLERATED_MM
                gain = GREAT_GAIN if is_near else SOME_GAIN if best is as_it_lies else 1
                if best is None or moved.fit.agreement > gain * max(best.fit.agreement, 0):
                    best = moved
                agreement = max(agreement, moved.fit.agreement)
                if agreement >= (LEAST_AGREEMENT if is_near else CLEAR_AGREEMENT):
                    break
        found = self._moved(moving.mirrored()) if agreement < SURE_AGREEMENT else None
        mirrored = found[0].fit.agreement if found else 0
        if mirrored > max(CLEAR_AGREEMENT, LEAD_OVER_MIRROR * agreement):
            raise Mismatch(
                f"{scan.name}: lines up with {self._first.name} only when mirrored, so one of their headers swaps "
                "left and right; convert both again from DICOM"
            )
        if best is None or agreement < max(LEAST_AGREEMENT, LEAD_OVER_MIRROR * mirrored):
            raise Mismatch(
                f"{scan.name}: its anatomy does not line up with that of {self._first.name}, even when registered; "
                "check that both are of one person, and show the same part of the brain"
            )
        check_coverage(scan.name, best.coverage)
        return best

    def _moved(self, moving: "Volume", *, widely: bool = False) -> tuple[Member, float] | None:
        """With how far the average place moved, in millimetres. None if the two share too little to tell."""
        from ptrt.runtime.imaging import registration

        self._fixed = fixed = self._fixed or registration.Volume.of(self._first, self._own_brain)
        if (transform := registration.find_transform(fixed, moving, self._threads, widely=widely)) is None:
            return None
        affine = np.linalg.inv(transform) @ moving.box_affine
        lay = partial(registration.resampled, moving.brain, affine, self._first, threads=self._threads)
        member, distances = self._member(moving.name, lay), registration.moved_by(transform, fixed)
        return member._replace(transform=transform, moved_mm=float(distances.max())), float(distances.mean())
