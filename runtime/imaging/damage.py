"""Parts of a brain that a scan has lost. Left unseen, they would come out as plausible tissue or as a bright mass."""

from collections.abc import Callable

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.foreground import background_value, sample_step

ABRUPT_SHARE = 0.2  # of the widest slice; a brain's own edge tapers
MOST_UNDEFINED_ML = 0.5
_AXES = ("axial", "coronal", "sagittal")
_CROSS = np.array([[0, 0, 0], [0, 0, 1], [0, 0, -1], [0, 1, 0], [0, -1, 0]])


def check_no_gap(name: str, foreground: np.ndarray) -> None:
    """Refuse empty slices between full ones."""
    footprint = foreground[:: max(1, len(foreground) // 16)].sum(axis=0, dtype=np.uint8)
    axial = np.array([np.count_nonzero(plane) for plane in foreground])
    for axis, areas in zip(_AXES, (axial, footprint.sum(axis=1), footprint.sum(axis=0)), strict=True):
        occupied = np.flatnonzero(areas)
        full = areas[occupied] > ABRUPT_SHARE * areas.max()
        if count := (np.diff(occupied) - 1)[full[1:] & full[:-1]].sum():
            raise InputError(
                f"{name}: {count} of its {axis} slices inside the head {'is' if count == 1 else 'are'} empty; "
                "convert it again from the whole series"
            )


def check_defined(name: str, voxels: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> None:
    """A stray NaN is filled in from its neighbours, but a region of them cannot be."""
    if voxels.dtype.kind != "f":
        return
    if (lost := _solid_ml(voxels, mask, spacing, lambda values: ~np.isfinite(values))) > MOST_UNDEFINED_ML:
        raise InputError(
            f"{name}: about {lost:.0f} mL inside the brain is NaN or infinite; give the scan as it was before masking"
        )


def blank_ml(voxels: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> float:
    """How much of the brain is solid background: fluid that was rounded to zero, or a part that was masked out."""
    background = background_value(voxels)
    return _solid_ml(voxels, mask, spacing, lambda values: (values == 0) | (values == background))


def _solid_ml(
    voxels: np.ndarray, mask: np.ndarray, spacing: np.ndarray, is_lost: Callable[[np.ndarray], np.ndarray]
) -> float:
    """Voxels that are lost, as are their neighbours within the slice. A sample tells."""
    lattice = (slice(None, None, step := sample_step(mask)),) * 3
    places = step * np.argwhere(is_lost(voxels[lattice]) & mask[lattice])
    around = (places[:, None] + _CROSS).clip(0, np.subtract(mask.shape, 1))
    solid = is_lost(voxels[tuple(np.moveaxis(around, -1, 0))]).all(axis=1)
    return float(solid.sum() * step**3 * spacing.prod() / 1000)
