"""Telling tissue from background, whatever value the background has."""

import math

import numpy as np

from ptrt.runtime.imaging.geometry import bounding_box

HALO_LEVEL = 0.04  # of typical tissue: spline ringing and the noise in air stay below this
HALO_SHARE = 0.08  # of the non-background voxels; no brain has so many that faint
SECOND_BACKGROUND_SHARE = 0.15
_SAMPLE_SIZE = 100_000
_BITS = np.packbits(np.eye(8, dtype=bool))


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
    background, sample = background_value(volume), np.copy(sparse_sample(volume))
    if math.isnan(background):
        mask = np.isfinite(volume)
    else:
        mask = _beyond_halo(volume, sample, background)
        if volume.dtype.kind == "f":
            mask &= np.isfinite(volume)
    # Padding may surround a box with a background of its own.
    sample = sample[sparse_sample(mask)]
    values, counts = np.unique(sample, return_counts=True)
    if values.size > 1 and counts.max() > SECOND_BACKGROUND_SHARE * sample.size:
        inner = values[counts.argmax()]
        if inner == background_value(volume[bounding_box(mask)]):
            mask &= volume != inner
    return mask


def _beyond_halo(volume: np.ndarray, sample: np.ndarray, background: float) -> np.ndarray:
    offsets = sample[np.isfinite(sample) & (sample != volume.dtype.type(background))].astype(float) - background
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
    """Add the background voxels that tissue encloses: dark fluid rounded to zero, or a stray NaN. It may be no copy."""
    # Most of the outside is in plain sight along z or y, which is quick to see 64 voxels at a time.
    width = mask.shape[2]
    packed = np.zeros((*mask.shape[:2], (width // 64 + 1) * 8), np.uint8)  # each row ends in background
    packed[..., : (width + 7) // 8] = np.packbits(mask, axis=2)
    words = packed.view(np.uint64)
    unseen = ~words
    for axis in (0, 1):
        planes = np.ascontiguousarray(words.swapaxes(0, axis))
        before, after = planes.copy(), planes.copy()
        for index in range(1, len(planes)):
            before[index] |= before[index - 1]
            after[-1 - index] |= after[-index]
        unseen &= (before & after).swapaxes(0, axis)
    hidden, filled = (bits.view(np.uint8).ravel() for bits in (unseen, unseen | words))
    # That leaves few voxels for the flood fill.
    row, some = 8 * packed.shape[2], np.flatnonzero(hidden != 0)
    neighbours = np.array([sign * stride for stride in (1, row, row * mask.shape[1]) for sign in (1, -1)])
    front = (8 * some[:, None] + np.arange(8)).ravel()[np.unpackbits(hidden[some]).view(bool)]
    front = front[~_are_set(filled, front[:, None] + neighbours).all(axis=1)]
    while front.size:
        np.bitwise_xor.at(hidden, front >> 3, _BITS[front & 7])
        around = (front[:, None] + neighbours).ravel()
        front = np.unique(around[_are_set(hidden, around)])
    if not hidden.any():
        return mask
    return np.unpackbits(packed | hidden.reshape(packed.shape), axis=2, count=width).view(bool)


def _are_set(packed: np.ndarray, bits: np.ndarray) -> np.ndarray:
    return packed[bits >> 3] & _BITS[bits & 7] != 0
