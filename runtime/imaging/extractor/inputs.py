"""What the extractor's networks are shown. Training and inference share it. Arrays are [z, y, x], RAS."""

from itertools import permutations, product

import numpy as np

from ptrt.runtime.imaging.cells import halved

SURVEY_MM = 6.0
OUTLINE_MM = 2.0
CUBE = 32
"""Cells along each side of a training example."""
PRIOR_LIMIT = 4.0
"""The survey's log-odds are cut off here before the outliner sees them."""
COMPASS_CELLS = 14  # of 12 mm, along each side
POSES = tuple(product(permutations(range(3)), (1, -1), (1, -1)))
"""The axes that could be up, front and side, and the signs of the first two. The header claims the first pose."""


def survey_input(total: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """From each cell's mean brightness, which is 0 in the background, and the foreground's share of it."""
    typical = max(float(np.square(total).sum() / max((total * coverage).sum(), 1e-6)), 1e-6)  # air hardly counts
    return np.stack([3 * np.tanh(total * (0.7 / typical)) - coverage, coverage], dtype=np.float32)


def compass_input(shown: np.ndarray, brain: np.ndarray) -> np.ndarray:
    """[pose, features]: the brain's shape and brightness around its centre, set upright as each pose would have it."""
    size = max(float(brain.sum()), 1e-6)
    profiles = [brain.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
    centre = [int(profile @ np.arange(profile.size) / size + 1) for profile in profiles]
    both = np.stack([brain, brain * (shown[0] - (shown[0] * brain).sum() / size)])
    both = np.pad(both, [(0, 0), *[(COMPASS_CELLS, COMPASS_CELLS)] * 3])
    window = (slice(at, at + 2 * COMPASS_CELLS) for at in centre)
    cube = np.stack([halved(channel) for channel in both[(slice(None), *window)]])
    posed = [cube.transpose(0, *(axis + 1 for axis in axes))[:, ::up, ::front] for axes, up, front in POSES]
    return np.stack(posed).reshape(len(POSES), -1)


def outline_input(brightness: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """`brightness` is 0 in air and 1 at the brain's median. `prior` is the survey's log-odds of brain."""
    return np.stack([2 * np.sqrt(brightness.clip(0, 4) + 0.05) - 1.5, (prior / PRIOR_LIMIT).clip(-1, 1)], dtype="f4")
