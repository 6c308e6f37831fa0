"""Finding the brain in a scan: the one door through which scans reach synthesis, training and calibration."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.threads import alongside
from ptrt.runtime.imaging import damage, plausibility
from ptrt.runtime.imaging.foreground import fill_holes, find_foreground, sample_step, sparse_sample
from ptrt.runtime.imaging.geometry import Box, axial_spacing, axial_view, bounding_box
from ptrt.runtime.imaging.intensity import Levels, brain_levels
from ptrt.runtime.imaging.scan import Scan, same_grid
from ptrt.runtime.imaging.stripping import shows_a_brain, strip
from ptrt.runtime.imaging.survey import Survey, survey
from ptrt.runtime.imaging.wrapping import check_not_wrapped

MIN_FURTHER_COVERAGE = 0.2
PADDING_SHARE = 0.01


@dataclass(frozen=True)
class Brain:
    """The brain's bounding box, as axial slices at the scan's own resolution."""

    voxels: np.ndarray
    mask: np.ndarray
    box: Box
    spacing: np.ndarray
    levels: Levels
    stripped: bool
    """Whether the extractor took skull, scalp or noise away."""

    @cached_property
    def millilitres(self) -> float:
        return int(np.count_nonzero(self.mask)) * float(self.spacing.prod()) / 1000

    @property
    def blank_ml(self) -> float:
        return damage.blank_ml(self.voxels, self.mask, self.spacing)

    def places(self) -> np.ndarray:
        """Some thousands of the brain's voxels, evenly spread, as [z, y, x] in the box."""
        step = sample_step(self.mask, 40_000)
        return step * np.argwhere(self.mask[::step, ::step, ::step])

    def values(self, slices: slice = slice(None)) -> np.ndarray:
        """A finite float32 copy. A NaN or infinity in the brain becomes the mean of its neighbours."""
        with np.errstate(over="ignore"):
            values = self.voxels[slices].astype(np.float32, order="C")
        if self.voxels.dtype.kind == "f" and (broken := ~np.isfinite(values)).any():
            values[broken] = self.levels.median
            z, y, x = np.nonzero(broken & self.mask[slices])
            around = [(y + dy, x + dx) for dy, dx in ((0, 1), (0, -1), (1, 0), (-1, 0))]
            _, height, width = values.shape
            values[z, y, x] = sum(values[z, y.clip(0, height - 1), x.clip(0, width - 1)] / 4 for y, x in around)
        return values


def find_brain(scan: Scan, given_mask: Scan | None = None, threads: int = 1) -> Brain:
    """Use the mask if there is one, else the foreground of a clean brain, else the extractor's outline."""
    whole, spacing = axial_view(scan.voxels, scan.affine), axial_spacing(scan.affine)
    plausibility.check_field(scan.name, whole.shape, spacing)
    check_not_wrapped(scan)
    # Compared in the file's own order, which is faster than through a flipped view.
    box, mask = _cropped(axial_view(find_foreground(scan.voxels), scan.affine), scan.name)
    plausibility.check_size(scan.name, mask, spacing, plausibility.MAX_FIELD_MM)
    damage.check_no_gap(scan.name, mask)
    surveyed = whole[box], mask, spacing
    surveying = alongside(partial(survey, *surveyed), threads)

    outlined = levels = None
    if given_mask is None:
        plausibility.check_intensities(scan.name, whole[box], mask)
        filled = None if plausibility.exceeds_a_brain(mask, spacing) else fill_holes(mask)
        levels = None if filled is None else brain_levels(whole[box], filled)  # most such scans turn out clean
        if (outlined := strip(whole[box], mask, spacing, seen := surveying(), threads)) is None:
            mask = fill_holes(mask) if filled is None else filled
        else:
            (box, mask), levels = _tightened(scan, box, outlined, spacing), None
    else:
        box, mask = _cropped(_checked_mask(given_mask, scan, box, mask, seen := surveying()), given_mask.name)
        plausibility.check_intensities(scan.name, whole[box], mask)
    masked_by = given_mask or scan
    plausibility.check_size(masked_by.name, mask, spacing, plausibility.MAX_BRAIN_MM)
    if plausibility.exceeds_a_brain(mask, spacing):
        raise InputError(f"{masked_by.name}: the brain mask covers more than a brain; give a tighter one with --mask")
    if shows_a_brain(seen):
        plausibility.check_upright(scan.name, seen, *surveyed)

    damage.check_defined(scan.name, whole[box], mask, spacing)
    levels = _unless_blank(scan, levels or brain_levels(whole[box], mask))
    return Brain(whole[box], mask, box, spacing, levels, outlined is not None)


def brain_within(scan: Scan, first: Brain) -> Brain:
    """What another scan on the same grid shows of that brain. It may have a skull, or cover only a part."""
    check_not_wrapped(scan)
    volume = axial_view(scan.voxels, scan.affine)[first.box]
    mask = axial_view(find_foreground(scan.voxels), scan.affine)[first.box] & first.mask
    if np.mean(sparse_sample(volume)[sparse_sample(first.mask)] == 0) > PADDING_SHARE:
        mask &= volume != 0  # resampling fills what it did not cover with zero, whatever the background was
    if np.array_equal(mask, first.mask) or np.array_equal(mask := fill_holes(mask) & first.mask, first.mask):
        mask = first.mask
    else:
        check_coverage(scan.name, np.count_nonzero(mask) / np.count_nonzero(first.mask))
    plausibility.check_intensities(scan.name, volume, mask)
    damage.check_defined(scan.name, volume, mask, first.spacing)
    return replace(first, voxels=volume, mask=mask, levels=_unless_blank(scan, brain_levels(volume, mask)))


def check_coverage(name: str, share: float) -> None:
    if share < MIN_FURTHER_COVERAGE:
        raise InputError(
            f"{name}: covers only {math.floor(100 * share)}% of the first scan's brain, "
            f"and a further scan needs {MIN_FURTHER_COVERAGE:.0%}; leave it out"
        )


def _unless_blank(scan: Scan, levels: Levels) -> Levels:
    if levels.deviation <= 1e-6 * abs(levels.mean):
        raise _blank(scan.name)
    return levels


def _blank(name: str) -> InputError:
    return InputError(f"{name}: the image is blank or constant; check the step that made it")


def _cropped(mask: np.ndarray, name: str) -> tuple[Box, np.ndarray]:
    box = bounding_box(mask)
    if box[0].start == box[0].stop:
        raise _blank(name)
    return box, np.ascontiguousarray(mask[box])


def _mask_on_grid(mask: Scan, scan: Scan) -> np.ndarray:
    if not same_grid(mask, scan):
        raise InputError(f"{mask.name}: the mask is not on the grid of {scan.name}; resample it onto that scan")
    values = axial_view(mask.voxels, mask.affine)
    # A probability map is mostly at its maximum, whether that is 1 or 255. Labels and masked images are not.
    highest, inside = np.fmax.reduce(values, axis=None), values > 0
    if highest <= 1.001 or (highest in (100, 255) and np.mean(values[inside] > 0.9 * highest) > 0.4):
        return values > highest / 2
    return inside


def _checked_mask(given: Scan, scan: Scan, box: Box, foreground: np.ndarray, seen: Survey) -> np.ndarray:
    """`foreground` is what lies in `box`, and what was surveyed."""
    wanted = _mask_on_grid(given, scan)
    is_clean = seen.is_mostly_brain
    if shows_a_brain(seen):
        plausibility.check_mask_fits(given.name, scan.name, wanted[box], seen, is_clean)
    if is_clean:  # a loose mask must not turn the background into tissue
        inside = wanted[box] & fill_holes(foreground)
        wanted[...] = False
        wanted[box] = inside
    return wanted


def _tightened(scan: Scan, box: Box, outlined: np.ndarray, spacing: np.ndarray) -> tuple[Box, np.ndarray]:
    """The outline lies in `box`. Gives the smaller box around it."""
    inner = bounding_box(outlined)
    mask = np.ascontiguousarray(outlined[inner])
    if not plausibility.is_adult(mask, spacing):
        raise plausibility.no_brain(scan.name)
    moved = (slice(outer.start + part.start, outer.start + part.stop) for outer, part in zip(box, inner, strict=True))
    return tuple(moved), mask
