"""One person's contrasts, brought onto the voxels of the first. Synthesis, training and calibration all go this way."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import display
from ptrt.runtime.imaging.alignment import CLEAR_AGREEMENT, LEAST_AGREEMENT, Alignment, alignment
from ptrt.runtime.imaging.brain import MIN_FURTHER_COVERAGE, Brain, brain_within, find_brain
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.scan import Scan, same_grid
from ptrt.runtime.imaging.slices import Slices, widest_slices

if TYPE_CHECKING:
    from ptrt.runtime.imaging.registration import Volume

WORTH_RESAMPLING = 1.1  # the gain in agreement
RIM_MM = 3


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
    fit: Alignment = Alignment(1.0, True)
    """With the earlier scan that it fits best, as some pairs of contrasts share few edges."""

    def moved(self, contrast: str, onto: str) -> list[str]:
        """A note, if it was registered."""
        note = f"the {display(contrast)} was registered onto the {display(onto)}, which moved it by up to"
        return [] if self.transform is None else [f"{note} {self.moved_mm:.1f} mm"]


class Exam:
    def __init__(self, first: Scan, network: Network, mask: Scan | None = None, threads: int = 1) -> None:
        self._first, self._threads = first, threads
        self.brain = find_brain(first, mask, threads)
        self.grid = Grid(first, self.brain, network, threads=threads)
        self.members = [Member(self.brain, self.grid.slices(self.brain))]
        self._names = [first.name]
        self._fixed: Volume | None = None

    def add(self, scan: Scan, mask: Scan | None = None) -> Member:
        """Register the scan, unless it lies right already. One that cannot be made to fit is refused.

        `mask` is its own brain mask, which only registration needs.
        """
        best = self._member(scan.name, brain_within(scan, self.brain)) if same_grid(scan, self._first) else None
        if best is None or not best.fit.is_clear:
            for moved in self._registrations(scan, mask):
                gain = WORTH_RESAMPLING if best and best.transform is None else 1
                if best is None or moved.fit.agreement > gain * max(best.fit.agreement, 0):
                    best = moved
                confirmed = best.transform is None and best.fit.agreement >= LEAST_AGREEMENT and moved.moved_mm < 3
                if confirmed or best.fit.agreement >= CLEAR_AGREEMENT:
                    break
        if best is None or best.fit.agreement < LEAST_AGREEMENT:
            raise Mismatch(
                f"{scan.name}: its anatomy does not line up with that of {self._first.name}, even when registered; "
                f"check that both are of one person, and that it covers {MIN_FURTHER_COVERAGE:.0%} of that brain"
            )
        self.members.append(best)
        self._names.append(scan.name)
        return best

    def _member(self, name: str, brain: Brain) -> Member:
        brain = _with_rim(brain, self.brain.mask)
        slices, fits = self.grid.slices(brain), []
        middle = widest_slices(slices.mask, 3)
        for other, other_name in zip(self.members, self._names, strict=True):
            if np.allclose(slices.centres(middle), other.slices.centres(middle), atol=1e-3):
                raise InputError(f"{name}: is the same image as {other_name}; give each scan once")
        for other in self.members:
            fits.append(alignment(other.slices, slices, self.grid.slice_mm))
            if fits[-1].is_clear:
                break
        coverage = np.count_nonzero(brain.mask) / np.count_nonzero(self.brain.mask)
        return Member(brain, slices, coverage, fit=fits[-1] if fits[-1].is_clear else max(fits))

    def _registrations(self, scan: Scan, mask: Scan | None) -> Iterator[Member]:
        """A quick one, and then a wide search."""
        from ptrt.runtime.imaging import registration  # SimpleITK takes a while to load

        self._fixed = fixed = self._fixed or registration.Volume(self._first, self.brain)
        moving = registration.Volume(scan, find_brain(scan, mask, self._threads))
        for widely in (False, True):
            if (transform := registration.find_transform(fixed, moving, self._threads, widely=widely)) is not None:
                brain = registration.resampled(moving, transform, fixed, self._threads)
                if np.count_nonzero(brain.mask) >= MIN_FURTHER_COVERAGE * np.count_nonzero(self.brain.mask):
                    moved_mm = registration.moved_by(transform, fixed)
                    yield self._member(scan.name, brain)._replace(transform=transform, moved_mm=moved_mm)


def _with_rim(brain: Brain, wanted: np.ndarray) -> Brain:
    """Two masks of one brain differ by a thin rim. Within each slice, the nearest tissue is continued into it."""
    if brain.mask is wanted:
        return brain
    values, mask, missing = brain.values(), brain.mask.copy(), np.argwhere(wanted & ~brain.mask)
    missing = missing[np.asarray(brain.mask.any(axis=(1, 2)))[missing[:, 0]]]
    steps = np.array([[0, 0, 1], [0, 0, -1], [0, 1, 0], [0, -1, 0]])
    for _ in range(max(1, round(RIM_MM / brain.spacing[1:].max()))):
        around = tuple(np.moveaxis((missing[:, None] + steps).clip(0, np.subtract(mask.shape, 1)), -1, 0))
        known = mask[around]
        reached = known.any(axis=1)
        at = tuple(missing[reached].T)
        values[at], mask[at] = (values[around] * known)[reached].sum(axis=1) / known[reached].sum(axis=1), True
        missing = missing[~reached]
    return replace(brain, voxels=values, mask=mask)
