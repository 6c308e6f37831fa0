"""Whether two contrasts on one grid show the same anatomy in the same place."""

import numpy as np

from ptrt.runtime.imaging.slices import Slices, widest_slices

PLANES = 9
EDGE_MARGIN = 4  # the outline is the mask's, which would match in any two scans
LEAST_AGREEMENT = 0.2


def edge_agreement(a: Slices, b: Slices) -> float:
    """How parallel their edges run: near 0 for unrelated images, and 1 where one is a function of the other."""
    shared = a.mask & b.mask
    chosen = widest_slices(shared, PLANES)
    inside = shared[chosen]
    for axis in (1, 2):
        inside = inside & np.roll(inside, EDGE_MARGIN, axis) & np.roll(inside, -EDGE_MARGIN, axis)

    def doubled_directions(slices: Slices) -> np.ndarray:
        """Squaring makes an edge equal to its negative. Strong edges count for no more than typical ones."""
        planes = slices.centres(chosen)
        for axis in (1, 2):
            planes = 2 * planes + np.roll(planes, 1, axis) + np.roll(planes, -1, axis)
        along_y, along_x = np.gradient(planes, axis=(1, 2))
        squares = (along_x[inside] + 1j * along_y[inside]) ** 2
        return squares / (np.abs(squares) + np.mean(np.abs(squares)) / 2 + 1e-12)

    if not inside.any():
        return 0.0
    first, second = doubled_directions(a), doubled_directions(b)
    return float(np.vdot(first, second).real / max(np.sum(np.abs(first * second)), 1e-12))
