"""Whether two contrasts on one grid show the same anatomy in the same place."""

from typing import NamedTuple

import numpy as np

from ptrt.runtime.imaging.slices import Slices, widest_slices

PLANES = 7
EDGE_MARGIN = 4  # the outline is the mask's, which would match in any two scans
NEAR_MM, FAR_MM = 2, 4
LEAST_AGREEMENT = 0.06  # two people reach 0.04, even registered
WEAK_AGREEMENT = 0.11
CLEAR_AGREEMENT = 0.15


class Alignment(NamedTuple):
    agreement: float
    """How much more parallel their edges run as they lie than 4 mm apart. It is near 0 for two people."""
    centred: bool
    """Whether a shift of 2 mm along any axis makes them less parallel."""

    @property
    def is_clear(self) -> bool:
        return self.centred and self.agreement >= CLEAR_AGREEMENT


def alignment(a: Slices, b: Slices, slice_mm: float) -> Alignment:
    shared = a.mask & b.mask
    chosen = widest_slices(shared, PLANES)
    inside = shared[chosen]
    for axis in (1, 2):
        inside = inside & np.roll(inside, EDGE_MARGIN, axis) & np.roll(inside, -EDGE_MARGIN, axis)
    if not inside.any():
        return Alignment(0.0, False)

    def doubled_directions(slices: Slices, above: int = 0) -> np.ndarray:
        """Squaring makes an edge equal to its negative. Strong edges count for no more than typical ones."""
        planes = slices.centres((chosen + above).clip(0, len(shared) - 1))
        for axis in (1, 2):
            planes = 2 * planes + np.roll(planes, 1, axis) + np.roll(planes, -1, axis)
        along_y, along_x = np.gradient(planes, axis=(1, 2))
        squares = (along_x + np.complex64(1j) * along_y) ** 2 * inside
        sizes = np.abs(squares)
        return squares / (sizes + np.float32(sizes[inside].mean() / 2 + 1e-12))

    first, second = doubled_directions(a), doubled_directions(b)
    sizes = np.abs(first)

    def parallel(moved: np.ndarray) -> float:
        return float(np.vdot(first, moved).real / max(np.vdot(sizes, np.abs(moved)), 1e-12))

    def shifted(pixels: int) -> list[float]:
        return [parallel(np.roll(second, sign * pixels, axis)) for axis in (1, 2) for sign in (1, -1)]

    here, step = parallel(second), max(1, round(NEAR_MM / slice_mm))
    near = [*shifted(NEAR_MM), *(parallel(doubled_directions(b, sign * step)) for sign in (1, -1))]
    return Alignment(here - float(np.mean(shifted(FAR_MM))), here >= max(near))
