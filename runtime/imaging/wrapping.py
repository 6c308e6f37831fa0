"""Refusing intensities that wrapped round, as when they were stored in too few bits or with the wrong sign."""

from collections.abc import Iterable

import numpy as np
from nibabel.affines import voxel_sizes

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.foreground import background_value, sparse_sample
from ptrt.runtime.imaging.scan import Scan

FEW_BITS = (8, 10, 12, 14, 15)
STRIDE, LEAP, FULL_LEAP = 0.5, 0.75, 0.9  # of the range
LEAST_LEAPS = 8
FIRST_PLANES = 3


def check_not_wrapped(scan: Scan) -> None:
    """Where values wrap round, neighbours leap from one end of the range to the other. Tissue makes smaller steps."""
    planes = scan.voxels.transpose(np.argsort(np.abs(scan.voxels.strides), kind="stable")[::-1])
    highest = np.fmax.reduce(planes, axis=(1, 2))
    high, background = float(np.fmax.reduce(highest)), background_value(planes)
    if not np.isfinite(high):
        return
    # Values wrap only beside the brightest ones, so a few planes clear most scans.
    brightest = np.flatnonzero(highest >= high - 0.02 * abs(high - np.nan_to_num(background)))
    few = planes[brightest[np.unique(np.linspace(0, brightest.size - 1, FIRST_PLANES).astype(int))]]
    if not _steps(few, background, high - float(np.fmin.reduce(few, axis=None)))[1]:
        return
    low = float(np.fmin.reduce(planes, axis=None))
    whole, shades = high - low, np.unique(sparse_sample(planes)).astype(float)
    gaps = np.diff(shades[np.isfinite(shades)])
    # Counted in the stored numbers, which a slope may since have scaled.
    ranges = whole, whole / gaps.min(initial=np.inf)
    is_signed = abs(high + low) < 0.2 * whole < np.inf
    is_wide = is_signed or any(LEAP * 2**16 < size < 1.01 * 2**16 for size in ranges)
    if not (is_wide or any(FULL_LEAP * 2**bits < size < 1.01 * 2**bits for size in ranges for bits in FEW_BITS)):
        return
    along_finest_axis = scan.voxels.transpose(np.argsort(voxel_sizes(scan.affine), kind="stable")[::-1])
    strides, leaps, full_leaps = _steps(along_finest_axis, background, whole, np.nan if is_wide else high)
    # Many a sound scan fills a narrow range, and its fat may be clipped there, so that takes more proof.
    if leaps >= LEAST_LEAPS and 2 * leaps > strides and (is_wide or 5 * full_leaps > strides):
        cause = "unsigned values were stored as signed" if low < 0 else "negative or too large values were stored"
        raise InputError(
            f"{scan.name}: its intensities wrap round, as when {cause}; convert it again, to 32-bit floats"
        )


def _steps(planes: Iterable[np.ndarray], background: float, whole: float, clipped: float = np.nan) -> np.ndarray:
    """How many steps between neighbours are strides, leaps and full leaps."""
    counts = np.zeros(3, int)
    with np.errstate(over="ignore", invalid="ignore"):
        for plane in planes:
            values = plane.astype(np.float32)
            values[(values == np.float32(background)) | (values == np.float32(clipped))] = np.nan
            steps = np.abs(np.diff(values))
            counts += [np.count_nonzero(steps > share * whole) for share in (STRIDE, LEAP, FULL_LEAP)]
    return counts
