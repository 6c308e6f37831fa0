"""Generating the probe: a drawn brain, since no part of a real scan may ship in a bundle."""

import numpy as np
from scipy import ndimage

from ptrt.runtime.imaging.intensity import standardise

SHAPE = (64, 96)
COSTLY_SHAPE = (32, 64)  # for networks as large as the paper's, which take seconds a slice
# Fluid, grey matter, white matter, lesion.
TISSUE_VALUES = {
    "t1": (0.35, 0.85, 1.15, 0.75),
    "t1c": (0.4, 0.9, 1.1, 1.9),
    "t2": (2.3, 1.1, 0.8, 1.7),
    "flair": (0.35, 1.15, 0.9, 1.8),
}


def probe_stacks(contrast: str, context: int, costly: bool = False) -> np.ndarray:
    """[2, context, H, W], standardised, in FP16 to keep the file small."""
    rng, shape = np.random.default_rng(0), (context + 1, *(COSTLY_SHAPE if costly else SHAPE))
    _, y, x = np.meshgrid(*(np.linspace(-1.1, 1.1, side) for side in shape), indexing="ij")
    folds = ndimage.gaussian_filter(rng.standard_normal(shape), (1.5, 3, 3))
    radius = np.hypot(x, y)
    depth = radius + 0.16 * folds / folds.std()
    ventricles, lesion = np.hypot((abs(x) - 0.13) / 0.09, y / 0.35) < 1, np.hypot(x - 0.5, y - 0.2) < 0.17
    tissue = np.select([lesion, ventricles | (depth > 1.02), depth > 0.72], [3, 0, 1], 2)
    volume = ndimage.gaussian_filter(np.take(TISSUE_VALUES[contrast], tissue), (0.5, 1, 1))
    volume += ndimage.gaussian_filter(rng.normal(0, 0.05, shape), (0, 0.7, 0.7))
    brain = radius < 1
    volume = standardise(volume, volume[brain].mean(), volume[brain].std()) * brain
    return np.stack([volume[:-1], volume[1:]]).astype(np.float16)
