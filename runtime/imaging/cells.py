"""Coarse grids that tile a box of voxels edge to edge, for the extractor."""

import numpy as np

from ptrt.runtime.imaging.foreground import background_value, sparse_sample


def cell_counts(shape: tuple[int, ...], spacing: np.ndarray, mm: float) -> np.ndarray:
    return np.round(spacing * shape / mm + 1e-3).astype(int).clip(1)  # rounding in a header must not decide a tie


def picked(volume: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """The voxel at each cell's centre. The cost follows the cells, however fine the scan."""
    for axis in np.argsort(-np.abs(volume.strides)):  # whole planes of memory first, which is fastest
        middles = (2 * np.arange(shape[axis]) + 1) * volume.shape[axis] // (2 * shape[axis])
        volume = volume[(*[slice(None)] * axis, middles)]
    return np.ascontiguousarray(volume)


def halved(volume: np.ndarray) -> np.ndarray:
    """The mean of each 2 x 2 x 2 block."""
    volume = np.add(volume[::2], volume[1::2], dtype=np.float32)
    volume = volume[:, ::2] + volume[:, 1::2]
    return (volume[..., ::2] + volume[..., 1::2]) / 8


def interpolated(cells: np.ndarray, places: dict[int, np.ndarray]) -> np.ndarray:
    """Linear interpolation. `places` holds positions by axis, from 0 at one face of the box to 1."""
    for axis, along in places.items():
        last = cells.shape[axis] - 1
        at = (along * (last + 1) - 0.5).clip(0, last)
        below = at.astype(int)
        low, high = cells.take(below, axis), cells.take(np.minimum(below + 1, last), axis)
        high -= low
        high *= (at - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        cells = np.add(low, high, out=low)
    return cells


def centres(count: int, start: float = 0, stop: float = 1) -> np.ndarray:
    return start + (np.arange(count) + 0.5) / count * (stop - start)


def tissue_range(values: np.ndarray, foreground: np.ndarray) -> tuple[float, float]:
    """Black and white, which a few extreme voxels cannot move. Black is the background, if that could be air."""
    tissue = sparse_sample(values)[sparse_sample(foreground)]
    low, high = np.percentile(tissue.astype(float), [0.2, 99.8]) if tissue.size else (0, 0)
    if 2 * low - high < (background := background_value(values)) < low:
        low = background
    return float(low), float(high if high > low else low + 1)


def brightness(values: np.ndarray, foreground: np.ndarray, low: float, high: float) -> np.ndarray:
    """From 0, for the background and the darkest tissue, to 1. Always finite."""
    precise: type = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    with np.errstate(over="ignore", invalid="ignore"):
        scaled: np.ndarray = values.astype(precise)
        scaled -= low
        scaled /= high - low
    np.copyto(scaled, 0, where=~foreground)
    return scaled.clip(0, 1, out=scaled).astype(np.float32, copy=False)


def neighbours(mask: np.ndarray) -> np.ndarray:
    """For each cell in the mask, how many of its six neighbours are too. The mask goes on beyond the array."""
    padded, count = np.pad(mask, 1, "edge"), np.zeros(mask.shape, np.uint8)
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            count += padded[tuple(side if other == axis else slice(1, -1) for other in range(3))]
    return count * mask


def large_parts(mask: np.ndarray, least_share: float) -> np.ndarray:
    """Without the connected parts that are smaller than this share of the largest. Meant for coarse grids."""
    padded = np.pad(mask, 1)
    inside = np.flatnonzero(padded)
    if not inside.size:
        return mask
    around = inside + np.array([0, *padded.strides, *np.negative(padded.strides)])[:, None]
    labels = np.zeros(padded.size, int)
    labels[inside] = inside
    while not np.array_equal(spread := labels[labels[around].max(axis=0)], labels[inside]):
        labels[inside] = spread
    sizes = np.bincount(spread)
    return (sizes >= least_share * sizes.max())[labels].reshape(padded.shape)[1:-1, 1:-1, 1:-1]
