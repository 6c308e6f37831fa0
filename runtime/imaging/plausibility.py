"""Is this an image of a brain, of a whole head, or of something else?"""

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.foreground import sparse_sample

MAX_VOXEL_MM = 12
MAX_FIELD_MM = 1000
MAX_HEAD_MM = 320
MAX_BRAIN_MM = 256
MIN_LENGTH_MM = 95
MIN_WIDTH_MM = 30
MAX_BRAIN_ML = 2700  # masks of brains reach about 2,430 ml, and heads start near 2,960
MAX_BRAIN_SECTION_CM2 = 300
SKULL_DEPTH_MM = 25
# Gaps between lobes also darken rays, so the smaller the widest section (cm²), the more rays must cross bone.
SKULL_RAY_SHARE_BY_SECTION = {170: 0.85, 200: 0.55, 225: 0.3, 240: 0.2}
WHOLE_HEAD_MM, WHOLE_HEAD_RAY_SHARE = 75, 0.48  # across so thick a stack, the gaps between lobes count for less


def check_field(name: str, shape: tuple[int, ...], spacing: np.ndarray) -> None:
    if spacing.max() > MAX_VOXEL_MM or (spacing * shape).max() > MAX_FIELD_MM:
        raise _impossible(name, f"its voxels are {_size(spacing)} mm and its field of view {_size(spacing * shape)} mm")


def check_size(name: str, mask: np.ndarray, spacing: np.ndarray, largest_mm: float) -> None:
    """Refuse tissue too small or large to be human. Stray voxels do not count, and partial coverage passes."""
    sample = mask[:: max(1, len(mask) // 16)]
    footprint = sample.sum(axis=0, dtype=np.uint8)
    extent = spacing * [len(mask), *(np.count_nonzero(footprint.sum(axis=axis) > 4) for axis in (1, 0))]
    if extent.max() < MIN_LENGTH_MM or extent[1:].min() < MIN_WIDTH_MM:
        raise _impossible(name, f"its tissue spans {_size(extent)} mm, too small to be a brain")
    if extent[1:].max() > largest_mm:
        raise _impossible(name, f"its tissue spans {_size(extent)} mm, too large to be a head")


def check_head_size(name: str, volume: np.ndarray, spacing: np.ndarray) -> None:
    """Judge a head by its bright tissue, since noise fills the air around it."""
    sample = np.nan_to_num(sparse_sample(volume).astype(float), posinf=0, neginf=0)
    low, high = np.percentile(sample, [1, 99])
    check_size(name, sample > low + 0.15 * (high - low), spacing * volume.shape / sample.shape, MAX_HEAD_MM)


def check_intensities(name: str, volume: np.ndarray, mask: np.ndarray) -> None:
    """Refuse masks and label maps: they have few values, or neighbours that are nearly always equal."""
    step = max(1, len(volume) // 6)
    planes, inside = volume[step // 2 :: step], mask[step // 2 :: step]
    along_x = (planes[:, :, 1:] == planes[:, :, :-1])[inside[:, :, 1:]]
    along_y = (planes[:, 1:] == planes[:, :-1])[inside[:, 1:]]
    levels = np.unique(sparse_sample(volume)[sparse_sample(mask)]).size
    flat = along_x.size and along_y.size and min(along_x.mean(), along_y.mean()) > 0.8
    if flat or 0 < levels < min(8, along_x.size // 8):
        raise InputError(f"{name}: looks like a mask or label map, not an MR image; give the scan itself")


def _sections(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Each slice's area in cm²."""
    return np.array([np.count_nonzero(plane) for plane in mask]) * spacing[1] * spacing[2] / 100


def exceeds_a_brain(mask: np.ndarray, spacing: np.ndarray) -> bool:
    areas = _sections(mask, spacing)
    return bool(areas.sum() * spacing[0] / 10 > MAX_BRAIN_ML or areas.max() > MAX_BRAIN_SECTION_CM2)


def has_skull(volume: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> bool:
    """More tissue than a brain has, or, for a slab or a small head, a ring of bone under the scalp."""
    if exceeds_a_brain(mask, spacing):
        return True
    # A sagittal or coronal slab is also judged in its own plane, where it shows the whole outline.
    extent = spacing * mask.shape
    thin = int(extent.argmin()) if extent.min() < 0.6 * extent.max() else 0
    orders = [[across, *(axis for axis in range(3) if axis != across)] for across in sorted({0, thin})]
    return any(_outline_is_a_head_s(volume.transpose(order), mask.transpose(order), spacing[order]) for order in orders)


def _outline_is_a_head_s(volume: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> bool:
    areas, limits = _sections(mask, spacing), SKULL_RAY_SHARE_BY_SECTION
    limit = float(np.interp(areas.max(), list(limits), list(limits.values())))
    if len(mask) * spacing[0] > WHOLE_HEAD_MM:
        limit = min(limit, WHOLE_HEAD_RAY_SHARE)
    return _skull_ray_share(volume, mask, spacing, areas) > limit


def _skull_ray_share(volume: np.ndarray, mask: np.ndarray, spacing: np.ndarray, areas: np.ndarray) -> float:
    """Of rays sent inward across the widest slices, the share that meet tissue, then darkness, then tissue."""
    widest = np.flatnonzero(areas > 0.7 * areas.max())
    chosen = np.unique(widest[np.linspace(0, widest.size - 1, 5).astype(int)])
    planes, inside = volume[chosen].astype(float), mask[chosen]
    inside = inside & np.isfinite(planes)
    darkest, typical = np.percentile(planes[inside], [0.1, 60])
    planes = np.where(inside, planes, darkest) - darkest
    bright, dark = planes > 0.55 * (typical - darkest), planes < 0.3 * (typical - darkest)
    crossings = []
    for axis in (1, 2):
        for step in (1, -1):
            lit, unlit = (
                np.moveaxis(array, axis, 2)[:, ::3, ::step].reshape(-1, array.shape[axis]) for array in (bright, dark)
            )
            central = lit.sum(axis=1) > 0.5 * lit.sum(axis=1).max()
            if central.any() and lit[central, 0].mean() > 0.4:
                continue  # the field of view cuts the tissue on this side
            lit, unlit = lit[central], unlit[central]
            depths = lit.argmax(axis=1)[:, None] + np.arange(int(SKULL_DEPTH_MM / spacing[axis]) + 1)
            lit, unlit = (np.take_along_axis(a, np.minimum(depths, a.shape[1] - 1), axis=1) for a in (lit, unlit))
            crossings.append((np.logical_or.accumulate(unlit, axis=1) & lit).any(axis=1))
    rays = np.concatenate([*crossings, np.zeros(0)])
    return float(rays.mean()) if rays.size else 0.0


def _size(millimetres: np.ndarray) -> str:
    return " x ".join(f"{side:.3g}" for side in millimetres[::-1])


def _impossible(name: str, cause: str) -> InputError:
    return InputError(f"{name}: {cause}; check the voxel size and units in its header")
