"""Finding where the model expects its largest error."""

from typing import NamedTuple

import numpy as np

CUBE_MM = 12
STEP = 3  # every third pixel is enough for a mean
LEAST_TISSUE = 0.9


class Cube(NamedTuple):
    error: float
    """The mean deviation in it, as a share of the target's median."""
    centre: tuple[float, float, float]
    """[z, y, x] on the model's grid."""


def least_certain_cube(deviation: np.ndarray, mask: np.ndarray, slice_mm: float) -> Cube | None:
    """Among overlapping cubes inside the brain. None if it has room for none."""
    skip = max(1, int(STEP / slice_mm))
    steps = np.array([skip, STEP, STEP])
    halves = np.maximum(1, np.round(CUBE_MM / 2 / (steps * [slice_mm, 1, 1]))).astype(int)
    inside = mask[::skip, ::STEP, ::STEP].astype(np.float32)

    def cube_sums(values: np.ndarray) -> np.ndarray:
        for half in halves:  # each pass sums along the first axis, which is fastest, and moves it last
            parts = [
                values[start : start + 2 * half].sum(axis=0) for start in range(0, max(1, len(values) - half), half)
            ]
            values = np.stack(parts, axis=-1)
        return values

    totals, counts = cube_sums(deviation[::skip, ::STEP, ::STEP] * inside), cube_sums(inside)
    full = counts >= LEAST_TISSUE * np.minimum(2 * halves, inside.shape).prod()
    if not full.any():
        return None
    errors = np.divide(totals, counts, out=np.zeros_like(totals), where=full)
    at = np.unravel_index(errors.argmax(), errors.shape)
    z, y, x = np.minimum(((np.array(at) + 1) * halves - 0.5) * steps, np.subtract(mask.shape, 1)).tolist()
    return Cube(float(errors[at]), (z, y, x))
