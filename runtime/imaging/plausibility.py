"""Refusing scans and masks whose size, values or anatomy cannot be what their files say."""

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.extractor.inputs import POSES, SURVEY_MM
from ptrt.runtime.imaging.foreground import sparse_sample
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.imaging.stripping import strip
from ptrt.runtime.imaging.survey import Survey, survey

MAX_VOXEL_MM = 12
MAX_FIELD_MM = 1000
MAX_BRAIN_MM = 256
MIN_LENGTH_MM = 95
MIN_WIDTH_MM = 30
MAX_BRAIN_ML = 2700  # masks of brains reach about 2,430 ml, and heads start near 2,960
MAX_BRAIN_SECTION_CM2 = 300
IMPOSSIBLE_POSE = 0.005  # the survey's probability that the header is right
IMPOSSIBLE_POSE_OF_A_HEAD = 0.1
IMPOSSIBLE_POSE_OF_A_PART = 1e-5  # half a brain can look much like a whole one that lies another way
SURE_POSE = 0.98
WHOLE_BRAIN_ML = 1100
DIRECTIONS = (("up", "down"), ("forward", "backward"), ("right", "left"))
CLEAN_TOLERANCE, HEAD_TOLERANCE = 0.45, 0.75  # of a cell; in a head, the survey itself is a little off
MOST_NEGATIVE_SHARE = 0.25
RINGING = 0.03  # of bright tissue; interpolation undershoots by less
MOST_MISFIT = 0.005  # of the brain, both left out by a mask and added to it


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


def check_magnitude(scan: Scan) -> None:
    """A real scan that is scored against needs its true zero, since only a gain is fitted."""
    sample = sparse_sample(scan.voxels)
    values = sample[np.isfinite(sample) & (sample != 0)]
    if values.size and np.mean(values < -RINGING * np.percentile(values, 99)) > MOST_NEGATIVE_SHARE:
        raise InputError(
            f"{scan.name}: is z-scored or largely negative, which spoils a score; give its original values"
        )


def exceeds_a_brain(mask: np.ndarray, spacing: np.ndarray) -> bool:
    areas_cm2 = np.array([np.count_nonzero(plane) for plane in mask]) * spacing[1] * spacing[2] / 100
    return bool(areas_cm2.sum() * spacing[0] / 10 > MAX_BRAIN_ML or areas_cm2.max() > MAX_BRAIN_SECTION_CM2)


def has_skull(volume: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> bool:
    """Whether the tissue in this bounding box is more than a brain."""
    if exceeds_a_brain(mask, spacing):
        return True
    # Some published masks take in a little bone, and those scans must stay usable as ground truth.
    seen = survey(volume, mask, spacing)
    return not seen.is_mostly_brain and strip(volume, mask, spacing, seen) is not None


def is_adult(mask: np.ndarray, spacing: np.ndarray) -> bool:
    """Whether an outline, cut to its bounding box, has the size of a grown brain or of a slab through one."""
    return MIN_LENGTH_MM <= (spacing * mask.shape).max() <= MAX_BRAIN_MM and not exceeds_a_brain(mask, spacing)


def no_brain(name: str) -> InputError:
    return InputError(
        f"{name}: shows no adult brain, or too little of one; check the scan and its voxel size, or give --mask"
    )


def check_upright(name: str, seen: Survey, volume: np.ndarray, foreground: np.ndarray, spacing: np.ndarray) -> None:
    """Takes the arrays that were surveyed. Left and right look alike, so only the other two axes can be checked."""
    poses = seen.poses()
    order, up, front = POSES[poses.argmax()]
    is_whole = seen.brain.sum() * SURVEY_MM**3 / 1000 >= WHOLE_BRAIN_ML
    limit = IMPOSSIBLE_POSE if seen.is_mostly_brain else IMPOSSIBLE_POSE_OF_A_HEAD
    is_wrong = poses[0] < (limit if is_whole else IMPOSSIBLE_POSE_OF_A_PART)
    if not is_wrong and is_whole and poses.argmax() and order == POSES[0][0]:
        # A flipped head is also surveyed badly, so it gets a second look the other way round.
        is_wrong = survey(volume[::up, ::front], foreground[::up, ::front], spacing).poses()[0] > SURE_POSE
    if is_wrong:
        crown, face = (DIRECTIONS[axis][sign < 0] for axis, sign in zip(order, (up, front), strict=False))
        raise InputError(
            f"{name}: the anatomy contradicts the header, by which the top of the head points {crown} and the face "
            f"{face}; correct its orientation, or convert it again from DICOM"
        )


def check_mask_fits(name: str, scan: str, mask: np.ndarray, seen: Survey, is_clean: bool) -> None:
    """A loose mask only adds to the brain, and a tight or partial one only leaves out. Another person's does both."""
    left_out, added = seen.misfit(mask, CLEAN_TOLERANCE if is_clean else HEAD_TOLERANCE)
    if min(left_out, added) > MOST_MISFIT:
        raise InputError(
            f"{name}: does not fit {scan}: it leaves out {left_out:.1%} of the brain and adds {added:.1%} elsewhere; "
            "give this scan's own mask or none, or if the mask is right, multiply the scan by it"
        )


def _size(millimetres: np.ndarray) -> str:
    return " x ".join(f"{side:.3g}" for side in millimetres[::-1])


def _impossible(name: str, cause: str) -> InputError:
    return InputError(f"{name}: {cause}; check the voxel size and units in its header")
