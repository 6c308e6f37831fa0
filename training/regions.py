"""A rough map of what lies where in a subject, from thresholds. Augmentation and the loss's weights follow it."""

import numpy as np
from scipy.ndimage import uniform_filter

# Values between 0 and 1 are the share of fluid.
WHITE_MATTER = -1.0
TUMOUR = 2.0
BRIGHT_SPOT = 3.0


def find_regions(images: dict[str, np.ndarray], tumour: np.ndarray) -> np.ndarray:
    """`images` are stacks of slices, each contrast over its median."""

    def smooth(planes: np.ndarray, side: int) -> np.ndarray:
        return uniform_filter(planes, (1, side, side), np.float32)

    tissue = np.logical_and.reduce([image > 0 for image in images.values()])
    t1, t2, flair = images.get("t1", images.get("t1c")), images.get("t2"), images.get("flair")
    dark = next((image for image in (flair, t1) if image is not None), None)
    if dark is None:
        return np.where(tumour, TUMOUR, 0)
    regions = ((0.85 - dark) / 0.45).clip(0, 1) * tissue
    deep = smooth(tissue, 15) > 0.99
    white = (regions < 0.1) & deep
    if t1 is not None:
        white &= smooth(t1, 3) > 1.03
    if t2 is not None:
        white &= smooth(t2, 3) < 1.0
    regions[smooth(white, 5) > 0.65] = WHITE_MATTER
    if flair is not None:
        solid = (flair > 0.8).astype(np.float32)
        around = smooth(flair * solid, 15) / smooth(solid, 15).clip(min=0.01)
        spots = (smooth(flair, 2) > np.maximum(1.2 * around, 1.25)) & (smooth(white, 11) > 0.4)
        regions[spots if t2 is None else spots & (t2 > 1.05)] = BRIGHT_SPOT
    regions[tumour] = TUMOUR
    return regions
