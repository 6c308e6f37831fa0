"""Telling tissue from background, whatever value the background has."""

import math

import numpy as np

from ptrt.runtime.imaging.geometry import bounding_box

HALO_LEVEL = 0.04  # of typical tissue: spline ringing and the noise in air stay below this
HALO_SHARE = 0.08  # of the non-background voxels; no brain has so many that faint
SECOND_BACKGROUND_SHARE = 0.15
_SAMPLE_SIZE = 100_000


def sample_step(volume: np.ndarray, count: int = _SAMPLE_SIZE) -> int:
    return max(1, math.ceil((volume.size / count) ** (1 / 3)))


def sparse_sample(volume: np.ndarray) -> np.ndarray:
    """An even lattice of about 100,000 voxels."""
    step = sample_step(volume)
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
        mask = np.isfinite(volume)
    else:
        mask = _beyond_halo(volume, background)
        if volume.dtype.kind == "f":
            mask &= np.isfinite(volume)
    # Padding may surround a box with a background of its own.
    sample = sparse_sample(volume)[sparse_sample(mask)]
    values, counts = np.unique(sample, return_counts=True)
    if values.size > 1 and counts.max() > SECOND_BACKGROUND_SHARE * sample.size:
        inner = values[counts.argmax()]
        if inner == background_value(volume[bounding_box(mask)]):
            mask &= volume != inner
    return mask


def _beyond_halo(volume: np.ndarray, background: float) -> np.ndarray:
    offsets = sparse_sample(volume).astype(float).ravel() - background
    offsets = offsets[np.isfinite(offsets) & (offsets != 0)]
    if offsets.size:
        sizes = np.abs(offsets)
        tissue = offsets[sizes >= 0.1 * np.percentile(sizes, 99.5)]
        faint = float(HALO_LEVEL * np.median(np.abs(tissue)))
        if np.mean(sizes < faint) >= HALO_SHARE:
            if np.mean(tissue < 0) > 0.2:  # z-scored, so tissue lies on both sides of the background
                return (volume > background + 2 * faint) | (volume < background - 2 * faint)
            return volume > background + faint
    return volume != volume.dtype.type(background)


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
