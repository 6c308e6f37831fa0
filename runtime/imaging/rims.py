"""Fat and marrow that a loose mask left on a brain: too thin for the networks, but brighter than any tissue within."""

import numpy as np

from ptrt.runtime.imaging import cells
from ptrt.runtime.imaging.foreground import fill_holes

RIM_MM, PIECE_MM = 3, 8
CORE_MM = 10
MOST_BRIGHT_SURFACE = 0.6  # vessels and fluid reach 0.4 in published scans
LEAST_NEIGHBOURS = 3  # a voxel with fewer is a speck on the surface


def without_bright_rim(volume: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> np.ndarray | None:
    """None unless most of the surface is brighter than the tissue within."""
    limit, planes, inside = brightest_tissue(volume, mask, spacing), _some_planes(volume), _some_planes(mask)
    surface = planes[inside > _eroded(inside, (1, 1))]
    if np.count_nonzero(surface > limit) <= MOST_BRIGHT_SURFACE * surface.size:
        return None
    within = cells.neighbours(np.pad(mask, 1))[1:-1, 1:-1, 1:-1] == 6
    return tidied(mask > _bright_part(volume, mask > within, limit, spacing, RIM_MM))


def without_bright_piece(
    volume: np.ndarray, foreground: np.ndarray, outline: np.ndarray, limit: float, spacing: np.ndarray
) -> np.ndarray:
    """For an outline that left out mostly bright tissue. Away from that tissue, the scan keeps its own edge."""
    piece = _bright_part(volume, foreground > outline, limit, spacing, PIECE_MM)
    return tidied(foreground > _grown(piece, foreground > outline, spacing, RIM_MM))


def brightest_tissue(volume: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> float:
    """The 99th percentile, well inside the mask. Infinite if it has no inside."""
    core = _eroded(_some_planes(mask), tuple(np.ceil(CORE_MM / spacing[1:]).astype(int)))
    values = _some_planes(volume)[:, ::2, ::2][core[:, ::2, ::2]]
    values = np.sort(values[np.isfinite(values)])
    return float(values[values.size * 99 // 100]) if values.size else np.inf


def _bright_part(volume: np.ndarray, seeds: np.ndarray, limit: float, spacing: np.ndarray, mm: float) -> np.ndarray:
    """The bright seeds, and the bright tissue joined to them."""
    values = volume[seeds]
    bright = volume > limit + (np.median(values[values > limit]) - limit) / 3
    return _grown(seeds & bright, bright, spacing, mm)


def _grown(seeds: np.ndarray, through: np.ndarray, spacing: np.ndarray, mm: float) -> np.ndarray:
    for step in range(1, int(mm / spacing.min()) + 1):
        reached = seeds.copy()
        for axis in np.flatnonzero(step * spacing <= mm):
            here, grown = (np.moveaxis(array, axis, 0) for array in (seeds, reached))
            grown[1:] |= here[:-1]
            grown[:-1] |= here[1:]
        seeds = seeds | reached & through
    return seeds


def tidied(mask: np.ndarray) -> np.ndarray:
    return fill_holes(cells.neighbours(mask) >= LEAST_NEIGHBOURS)


def _some_planes(volume: np.ndarray) -> np.ndarray:
    step = max(1, len(volume) // 6)
    return volume[step // 2 :: step]


def _eroded(planes: np.ndarray, steps: tuple[int, ...]) -> np.ndarray:
    """What still lies inside when moved by these steps within its plane."""
    (y, x), kept = steps, np.zeros_like(planes)
    kept[:, y:-y] = planes[:, y:-y] & planes[:, : -2 * y] & planes[:, 2 * y :]
    kept[..., x:-x] &= planes[..., : -2 * x] & planes[..., 2 * x :]
    kept[..., :x] = kept[..., -x:] = False
    return kept
