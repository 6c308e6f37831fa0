"""Whether two contrasts on one grid show the same anatomy in the same place, judged patch by patch."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ptrt.runtime.imaging.slices import Slices

PLANES = 7
PATCH = 16
EDGE_MARGIN = 4  # the outline is the mask's, which would match in any two scans
NEAR_MM, FAR_MM = 2, 4
AMPLE_ML = 1000
CLEAR_AGREEMENT = 0.14
MOST_SHIFT_MM, MOST_TURN_MM = 1.5, 0.9


class Alignment(NamedTuple):
    agreement: float
    """How much more parallel the folds of their cortex run as they lie than 4 mm apart. It is near 0 for two people."""
    centred: bool
    """Whether no shift or turn worth making would make them more parallel."""

    @property
    def is_clear(self) -> bool:
        return self.centred and self.agreement >= CLEAR_AGREEMENT


def alignment(a: Slices, b: Slices, slice_mm: float) -> Alignment:
    areas = 16 * (a.mask[:, ::4, ::4] & b.mask[:, ::4, ::4]).sum(axis=(1, 2))
    wide = np.flatnonzero(areas >= 0.45 * areas.max())  # far up and down the brain, where a nod moves it most
    chosen = np.unique(wide[np.linspace(0, len(wide) - 1, PLANES).round().astype(int)])
    inside = a.mask[chosen] & b.mask[chosen]
    for axis in (1, 2):
        inside = inside & np.roll(inside, EDGE_MARGIN, axis) & np.roll(inside, -EDGE_MARGIN, axis)
    count, height, width = inside.shape
    filled = inside.reshape(count, height // PATCH, PATCH, width // PATCH, PATCH).sum(axis=2, dtype="u2").sum(axis=3)
    z, y, x = np.nonzero(filled > PATCH**2 / 2)
    if not z.size:
        return Alignment(0.0, False)

    def patches(slices: Slices, above: int = 0, border: int = 0) -> np.ndarray:
        field = _doubled_directions(slices.centres((chosen + above).clip(0, len(slices.mask) - 1)), inside)
        field = np.pad(field, [(0, 0), (0, 0), (border, border), (border, border)]) if border else field
        return sliding_window_view(field, (PATCH + 2 * border,) * 2, (2, 3))[:, z, y * PATCH, x * PATCH]

    first, second = patches(a), patches(b, border=FAR_MM)

    def parallel(moved: np.ndarray) -> np.ndarray:
        cosines, sines, sizes = np.einsum("cpyx,cpyx->cp", first, moved)
        return (cosines + sines) / (sizes + 1e-6)

    def shifted(dy: int, dx: int) -> np.ndarray:
        return parallel(second[..., FAR_MM + dy : FAR_MM + dy + PATCH, FAR_MM + dx : FAR_MM + dx + PATCH])

    def around(mm: int) -> list[list[np.ndarray]]:
        return [[shifted(mm, 0), shifted(-mm, 0)], [shifted(0, mm), shifted(0, -mm)]]

    here, step = shifted(0, 0), max(1, round(NEAR_MM / slice_mm))
    near = np.array([[parallel(patches(b, sign * step)) for sign in (1, -1)], *around(NEAR_MM)])
    places = np.stack([chosen[z] * slice_mm, y * PATCH, x * PATCH], axis=1)
    places = places - places.mean(axis=0)
    shift, turn = _motion(places, here, near, np.array([step * slice_mm, NEAR_MM, NEAR_MM]))
    # The midline and the ventricles are much alike in two people, and in a mirror image.
    lateral = np.abs(places[:, 2]) >= np.median(np.abs(places[:, 2]))
    gains = here - np.mean(around(FAR_MM), axis=(0, 1))
    weight = min(1, np.sqrt(areas.sum() * slice_mm / 1000 / AMPLE_ML))  # a thin slab agrees more by chance
    return Alignment(float(weight * gains[lateral].mean()), shift < MOST_SHIFT_MM and turn < MOST_TURN_MM)


def _doubled_directions(planes: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The cosine, sine and size of each edge. Doubling the angle makes an edge equal to its negative."""
    # As one long row, which is fastest. Where it runs on into the next line or plane lies outside.
    smooth, width = planes.ravel(), planes.shape[2]
    for step in (1, 1, width, width):
        smooth = smooth[step:] + smooth[:-step]
    along_y = smooth[2 * width + 1 : -1] - smooth[1 : -2 * width - 1]
    along_x = smooth[width + 2 : -width] - smooth[width : -width - 2]
    field, trim = np.zeros((3, planes.size), np.float32), 2 * width + 2
    cosine, sine, size = field[:, trim:-trim]
    np.multiply(2 * along_x, along_y, out=sine)
    along_x *= along_x
    along_y *= along_y
    np.subtract(along_x, along_y, out=cosine)
    np.add(along_x, along_y, out=size)
    counted = inside.ravel().astype(np.float32)
    typical = np.float32(field[2] @ counted / np.count_nonzero(inside) / 2 + 1e-12)
    field *= counted / (field[2] + typical)  # strong edges count for no more than typical ones
    return field.reshape(3, *planes.shape)


def _motion(places: np.ndarray, here: np.ndarray, near: np.ndarray, steps_mm: np.ndarray) -> tuple[float, float]:
    """One Newton step towards the best rigid fit: how far its shift and its turn take the average patch, in mm.

    `near` is [axis, side, patch]: the scores one step to either side of `here`.
    """
    curvatures = (2 * here.mean() - near.sum(axis=1).mean(axis=1)).clip(min=1e-3) / steps_mm**2
    slopes, weights = (near[:, 0] - near[:, 1]) / (2 * steps_mm[:, None]), np.sqrt(curvatures)[:, None]
    axes = np.eye(3)[:, None].repeat(len(places), axis=1)
    moves = np.concatenate([axes, np.cross(places, axes)], axis=2)  # [axis, patch, parameter]
    best = np.linalg.lstsq((moves * weights[..., None]).reshape(-1, 6), (slopes / weights).ravel(), rcond=None)[0]
    return float(np.linalg.norm(best[:3])), float(np.linalg.norm(moves[..., 3:] @ best[3:], axis=0).mean())
