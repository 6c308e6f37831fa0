"""Finding the brain in a scan: the one door through which scans reach synthesis, training and calibration."""

from dataclasses import dataclass, replace

import numpy as np

from ptrt.runtime.core.errors import BackendUnavailable, InputError, install_hint
from ptrt.runtime.imaging import plausibility
from ptrt.runtime.imaging.foreground import fill_holes, find_foreground
from ptrt.runtime.imaging.geometry import Box, axial_spacing, axial_view, bounding_box
from ptrt.runtime.imaging.intensity import Levels, brain_levels
from ptrt.runtime.imaging.scan import Scan, same_grid

MIN_FURTHER_COVERAGE = 0.2


@dataclass(frozen=True)
class Brain:
    """The brain's bounding box, as axial slices at the scan's own resolution."""

    voxels: np.ndarray
    mask: np.ndarray
    box: Box
    spacing: np.ndarray
    levels: Levels
    stripped: bool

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
    """Use the mask if there is one, else the foreground of a stripped scan, else strip the skull."""
    volume, spacing = axial_view(scan.voxels, scan.affine), axial_spacing(scan.affine)
    plausibility.check_field(scan.name, volume.shape, spacing)
    # Compared in the file's own order, which is faster than through a flipped view.
    foreground = axial_view(find_foreground(scan.voxels), scan.affine)
    box, mask = _cropped(foreground, scan.name)
    if given_mask is None:
        mask = fill_holes(mask)
    else:
        already_stripped = not plausibility.has_skull(volume[box], mask, spacing)
        wanted = _mask_on_grid(given_mask, scan)
        if already_stripped:  # a loose mask must not turn its background into tissue
            foreground[box] = fill_holes(mask)
            wanted &= foreground
        box, mask = _cropped(wanted, given_mask.name)
    del foreground
    plausibility.check_size(scan.name, mask, spacing, plausibility.MAX_FIELD_MM)
    plausibility.check_intensities(scan.name, volume[box], mask)

    stripped = given_mask is None and plausibility.has_skull(volume[box], mask, spacing)
    if stripped:
        plausibility.check_head_size(scan.name, volume, spacing)
        box, mask = _cropped(axial_view(_strip(scan, threads), scan.affine), scan.name)
    masked_by = given_mask or scan
    plausibility.check_size(masked_by.name, mask, spacing, plausibility.MAX_BRAIN_MM)
    if plausibility.exceeds_a_brain(mask, spacing):
        raise InputError(f"{masked_by.name}: the brain mask covers more than a brain; give a tighter one with --mask")

    return Brain(volume[box], mask, box, spacing, _levels(scan, volume[box], mask), stripped)


def brain_within(scan: Scan, first: Brain) -> Brain:
    """What another scan on the same grid shows of that brain. It may have a skull, or cover only a part."""
    volume = axial_view(scan.voxels, scan.affine)[first.box]
    mask = axial_view(find_foreground(scan.voxels), scan.affine)[first.box] & first.mask
    if not np.array_equal(mask, first.mask):
        mask = fill_holes(mask) & first.mask
    share = np.count_nonzero(mask) / np.count_nonzero(first.mask)
    if share < MIN_FURTHER_COVERAGE:
        raise InputError(f"{scan.name}: covers only {share:.0%} of the first scan's brain; leave it out")
    plausibility.check_intensities(scan.name, volume, mask)
    return replace(first, voxels=volume, mask=first.mask if share == 1 else mask, levels=_levels(scan, volume, mask))


def _levels(scan: Scan, volume: np.ndarray, mask: np.ndarray) -> Levels:
    levels = brain_levels(volume, mask)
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


def _strip(scan: Scan, threads: int) -> np.ndarray:
    from ptrt.runtime.imaging.stripping import strip_skull

    try:
        return strip_skull(scan.voxels, scan.affine, threads)
    except InputError as error:
        raise InputError(f"{scan.name}: {error}") from error
    except BackendUnavailable as error:
        raise InputError(
            f"{scan.name}: shows a whole head, and the model needs the brain alone; "
            f"give a brain mask with --mask, or let ptrt strip the skull: {install_hint('strip')}"
        ) from error
