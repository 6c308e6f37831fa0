"""Outlining the brain where a survey found it: a network at 2 mm, and then each voxel by its brightness."""

import numpy as np

from ptrt.runtime.imaging import cells, rims
from ptrt.runtime.imaging.extractor import networks
from ptrt.runtime.imaging.extractor.inputs import OUTLINE_MM, PRIOR_LIMIT, outline_input
from ptrt.runtime.imaging.foreground import fill_holes, sparse_sample
from ptrt.runtime.imaging.geometry import bounding_box, resample
from ptrt.runtime.imaging.survey import MOST_OTHER_TISSUE, MOST_SPECKS, Survey

SOME_OTHER_TISSUE = 0.03  # of the foreground; 19 in 20 published scans have under 0.002
SURELY_A_HEAD = 0.3  # of the foreground, removed
LEAST_UNLIKE_BRAIN = 0.5
ALL_DARK = 0.85
LEAST_BRAIN_CELLS = 20
MOST_UNSURE_SHARE = 0.8
LEAST_PART = 0.05  # of the largest; a low slab shows the temporal lobes apart from the cerebellum
MARGIN_CELLS = 2
ODDS = np.linspace(-8, 8, 65)
SHADES = 64
SETTLING_ROUNDS = 10
MOST_OVERLAP = 0.15  # noise and a bright rim stay far below this, and a real skull far above
TRUST = 0.5  # in the network's odds, where the shades tell the two sides apart
_VOXELS_AT_ONCE = 2**19


def shows_a_brain(seen: Survey) -> bool:
    """Enough of one, and not just a patch that the survey is in two minds about."""
    found = seen.brain > 0.5
    sure = seen.brain[found] > 0.9 * seen.coverage[found]
    return bool(found.sum() >= LEAST_BRAIN_CELLS and 1 - sure.mean() <= MOST_UNSURE_SHARE)


def strip(
    volume: np.ndarray, foreground: np.ndarray, spacing: np.ndarray, seen: Survey, threads: int = 1
) -> np.ndarray | None:
    """The brain's mask, which is empty if there is no brain. None if the foreground is a clean brain already."""
    is_speckled = seen.specks > MOST_SPECKS
    if seen.other_tissue <= SOME_OTHER_TISSUE and not is_speckled:
        return rims.without_bright_rim(volume, foreground, spacing)
    if not shows_a_brain(seen):
        return None if seen.is_mostly_brain else np.zeros_like(foreground)
    mask = outline(volume, foreground, spacing, seen, threads)
    values, inside, tissue = map(sparse_sample, (volume, mask, foreground))
    kept, removed = values[tissue & inside], values[tissue > inside]
    share = removed.size / max(kept.size + removed.size, 1)
    if is_speckled or share >= SURELY_A_HEAD:
        return mask
    if share <= SOME_OTHER_TISSUE:
        return None
    # Bone, fat and noise are darker or brighter than brain. A shell that is neither is an unusual brain's cortex.
    low, high = np.percentile(kept, 5), rims.brightest_tissue(volume, mask & foreground, spacing)
    if np.mean(removed > high) > LEAST_UNLIKE_BRAIN:
        return rims.without_bright_piece(volume, foreground, mask, high, spacing)
    if share <= MOST_OTHER_TISSUE and np.mean(removed < low) > ALL_DARK:
        return None  # the fluid and dura that a generous mask takes in, and that the model has learnt
    return mask if np.mean((removed < low) | (removed > high)) > LEAST_UNLIKE_BRAIN else None


def outline(volume: np.ndarray, foreground: np.ndarray, spacing: np.ndarray, seen: Survey, threads: int) -> np.ndarray:
    """The brain's mask. Takes the arrays that were surveyed, in which the survey must have found some brain."""
    found = seen.brain > 0.5
    kept = fill_holes(cells.large_parts(found, LEAST_PART))
    # Ventricles can be as dark as air, and then the survey has nothing to say of them.
    share = np.select([found & ~kept, cells.neighbours(kept) == 6], [0, 1], seen.brain).clip(1e-3, 1 - 1e-3)
    prior = np.log(share / (1 - share)).clip(-1.5 * PRIOR_LIMIT, 1.5 * PRIOR_LIMIT)

    sides = np.array(volume.shape)
    ends = np.array([(part.start, part.stop) for part in bounding_box(kept, MARGIN_CELLS)]).T * sides / kept.shape
    start, stop = np.floor(ends[0]).astype(int), np.ceil(ends[1]).astype(int)
    box = tuple(map(slice, start, stop))
    volume, foreground = volume[box], foreground[box]
    counts = cells.cell_counts(volume.shape, spacing, OUTLINE_MM)
    prior = cells.interpolated(prior, dict(enumerate(map(cells.centres, counts, start / sides, stop / sides))))

    values, tissue = (cells.picked(array, np.minimum(volume.shape, 3 * counts)) for array in (volume, foreground))
    low, high = cells.tissue_range(values, tissue)
    image = resample(cells.brightness(values, tissue, low, high), tuple(counts))
    del values, tissue
    median = max(float(np.median(image[prior >= min(prior.max(), 0)])), 1e-3)
    odds = networks.cell_odds("outliner", outline_input(image / median, prior), threads)

    settled = _settled(odds, volume, foreground, low, min(high, low + 4 * median * (high - low)))
    mask = np.zeros(sides, bool)
    mask[box] = rims.tidied(settled)
    return mask


def _settled(odds: np.ndarray, volume: np.ndarray, foreground: np.ndarray, low: float, high: float) -> np.ndarray:
    """Decide each voxel by the network's odds and by its shade, so that a sharp edge is followed exactly."""
    kinds = np.empty(volume.shape, np.uint16)
    counts = np.zeros(ODDS.size * SHADES)
    z, y, x = map(cells.centres, volume.shape)
    steps = ((odds - ODDS[0]) / (ODDS[1] - ODDS[0]) + 0.5).astype(np.float32)
    planes = max(1, _VOXELS_AT_ONCE // (y.size * x.size))
    for part in (slice(first, first + planes) for first in range(0, z.size, planes)):
        step = cells.interpolated(steps, {0: z[part], 2: x, 1: y}).clip(0, ODDS.size - 1).astype(np.uint16)
        shade = np.sqrt(cells.brightness(volume[part], foreground[part], low, high)) * (SHADES - 2)
        kinds[part] = step * SHADES + shade.astype(np.uint16) + foreground[part]
        counts += np.bincount(kinds[part].ravel(), minlength=counts.size)
    return (_posterior(counts.reshape(-1, SHADES)) > 0).ravel()[kinds]


def _posterior(counts: np.ndarray) -> np.ndarray:
    """Learn the shades on each side of the edge by expectation-maximisation, and use them if they hardly overlap."""
    near = np.abs(ODDS[:, None]) < ODDS[-1]
    beyond = near | ((ODDS[:, None] < 0) & (np.arange(SHADES) > 0))  # whatever lies further out, but for background
    prior = posterior = np.broadcast_to(ODDS[:, None], counts.shape)
    for _ in range(SETTLING_ROUNDS):
        is_brain = 1 / (1 + np.exp(-posterior))
        inner, outer = ((counts * side).sum(axis=0) + 1e-3 for side in (near * is_brain, beyond * (1 - is_brain)))
        inner, outer = inner / inner.sum(), outer / outer.sum()
        posterior = TRUST * prior + near * np.log(inner / outer)
    return posterior if np.minimum(inner, outer).sum() < MOST_OVERLAP else prior
