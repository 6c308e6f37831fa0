"""Telling tissue from background, whatever value the background has."""

import math

import numpy as np

HALO_LEVEL = 0.04  # of typical tissue: spline ringing and the noise in air stay below this
HALO_SHARE = 0.08  # of the non-background voxels; no brain has so many that faint
_SAMPLE_SIZE = 100_000


def sparse_sample(volume: np.ndarray) -> np.ndarray:
    """An even lattice of about 100,000 voxels."""
    step = max(1, math.ceil((volume.size / _SAMPLE_SIZE) ** (1 / 3)))
    return volume[::step, ::step, ::step]


def background_value(volume: np.ndarray) -> float:
    """The usual value along the box's twelve edges, which even a tightly cropped brain leaves empty."""
    ends = [slice(None, None, max(1, side - 1)) for side in volume.shape]
    edges = [volume[:, ends[1], ends[2]], volume[ends[0], :, ends[2]], volume[ends[0], ends[1], :]]
    values = np.concatenate([edge.ravel() for edge in edges])
    finite = np.sort(values[np.isfinite(values)])
    return float(finite[finite.size // 2]) if finite.size * 2 > values.size else math.nan


def find_foreground(volume: np.ndarray) -> np.ndarray:
    """Finite voxels that differ from the background, less any faint halo that interpolation or noise left."""
    background = background_value(volume)
    if math.isnan(background):
        finite = np.isfinite(volume)
        sample = sparse_sample(volume)[sparse_sample(finite)]
        # NaN may only pad the field of view around a background of zeros.
        return finite & (volume != 0) if np.count_nonzero(sample == 0) > HALO_SHARE * sample.size else finite
    level = _halo_level(volume, background)
    mask = volume != volume.dtype.type(background) if level is None else volume > level
    if volume.dtype.kind == "f":
        mask &= np.isfinite(volume)
    return mask


def _halo_level(volume: np.ndarray, background: float) -> float | None:
    offsets = sparse_sample(volume).astype(float).ravel() - background
    offsets = offsets[np.isfinite(offsets) & (offsets != 0)]
    if not offsets.size:
        return None
    sizes = np.abs(offsets)
    tissue = offsets[sizes >= 0.1 * np.percentile(sizes, 99.5)]
    faint = HALO_LEVEL * np.median(np.abs(tissue))
    straddles_background = np.mean(tissue < 0) > 0.2  # z-scored
    return None if straddles_background or np.mean(sizes < faint) < HALO_SHARE else float(background + faint)


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Add the background voxels that tissue encloses: dark fluid rounded to zero, or a stray NaN."""
    # Most of the outside is in plain sight along z or y. That leaves few voxels for the flood fill.
    hidden = np.pad(~mask, 1)
    for axis in (0, 1):
        for step in (1, -1):
            planes, doubtful = (np.moveaxis(array, axis, 0)[::step] for array in (mask, hidden[1:-1, 1:-1, 1:-1]))
            passed_tissue = np.zeros(planes.shape[1:], bool)
            for plane, doubt in zip(planes, doubtful, strict=True):
                doubt &= passed_tissue
                passed_tissue |= plane
    filled = np.pad(mask, 1) | hidden
    flat_hidden, flat_filled = hidden.reshape(-1), filled.reshape(-1)
    neighbours = np.array([sign * stride for stride in hidden.strides for sign in (1, -1)])
    front = np.flatnonzero(flat_hidden)
    front = front[~flat_filled[front[:, None] + neighbours].all(axis=1)]
    while front.size:
        flat_hidden[front] = flat_filled[front] = False
        around = (front[:, None] + neighbours).ravel()
        front = np.unique(around[flat_hidden[around]])
    return filled[1:-1, 1:-1, 1:-1]
