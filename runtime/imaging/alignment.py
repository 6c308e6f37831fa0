"""Whether two contrasts on one grid show the same anatomy in the same place."""

import numpy as np

from ptrt.runtime.imaging.slices import Slices, widest_slices

PLANES = 7
EDGE_MARGIN = 4  # the outline is the mask's, which would match in any two scans
TRIAL_SHIFT = 4
LEAST_AGREEMENT = 0.06  # two people reach 0.04, even registered
CLEAR_AGREEMENT = 0.15  # about what is left when two scans lie 2 mm apart


def edge_agreement(a: Slices, b: Slices) -> float:
    """How much more parallel their edges run as they lie than when one is shifted. It is near 0 for two people."""
    shared = a.mask & b.mask
    chosen = widest_slices(shared, PLANES)
    inside = shared[chosen]
    for axis in (1, 2):
        inside = inside & np.roll(inside, EDGE_MARGIN, axis) & np.roll(inside, -EDGE_MARGIN, axis)
    if not inside.any():
        return 0.0

    def doubled_directions(slices: Slices) -> np.ndarray:
        """Squaring makes an edge equal to its negative. Strong edges count for no more than typical ones."""
        planes = slices.centres(chosen)
        for axis in (1, 2):
            planes = 2 * planes + np.roll(planes, 1, axis) + np.roll(planes, -1, axis)
        along_y, along_x = np.gradient(planes, axis=(1, 2))
        squares = (along_x + 1j * along_y) ** 2 * inside
        sizes = np.abs(squares)
        return squares / (sizes + np.float32(sizes[inside].mean() / 2 + 1e-12))

    first, second = doubled_directions(a), doubled_directions(b)

    def parallel(moved: np.ndarray) -> float:
        products = first.conj() * moved
        return float(products.real.sum() / max(np.abs(products).sum(), 1e-12))

    shifted = [parallel(np.roll(second, sign * TRIAL_SHIFT, axis)) for axis in (1, 2) for sign in (1, -1)]
    return parallel(second) - sum(shifted) / len(shifted)
