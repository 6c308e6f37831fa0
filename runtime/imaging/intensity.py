"""The intensity scales of the model's input and output. Training and inference share them."""

from typing import Any, NamedTuple, TypeVar

import numpy as np

SPREAD = 0.18
SOURCE_RANGE = (0.02, 3.0)  # above zero, so that tissue always differs from background
OUTPUT_SCALE = 1000.0  # the network's 1 is the target's median in the brain
OUTPUT_FLOOR = 1.0

Array = TypeVar("Array")


class Levels(NamedTuple):
    median: float
    mean: float
    deviation: float


def brain_levels(volume: np.ndarray, mask: np.ndarray) -> Levels:
    """Statistics that a few extreme voxels cannot move: the outer 0.5% on each side is clipped first."""
    step = max(1, len(volume) // 32)
    first = (int(np.argmax([np.count_nonzero(plane) for plane in mask]))) % step  # through the widest slice
    values = volume[first::step][mask[first::step]]
    values = values.astype(np.result_type(values, np.float32), copy=False)
    values.sort()  # infinities and NaN go to the ends
    values = values[slice(*values.searchsorted(np.nextafter(np.array([-np.inf, np.inf], values.dtype), 0)))]
    if not values.size:
        return Levels(0, 0, 0)
    tail = values.size // 200
    values = values.clip(values[tail], values[-1 - tail], out=values).astype(float)
    return Levels(float(values[values.size // 2]), float(values.mean()), float(values.std()))


def standardise(values: Array, mean: Any, deviation: Any) -> Array:
    """A source's tissue, around 1. Gain and offset both cancel, so a z-scored scan equals its original.

    Takes a NumPy array or a tensor of floats, and overwrites it.
    """
    scaled: Any = values
    scaled -= mean
    scaled *= SPREAD / deviation
    scaled += 1
    in_place: dict[str, Any] = {"out": scaled} if isinstance(values, np.ndarray) else {}
    return scaled.clip(*SOURCE_RANGE, **in_place)
