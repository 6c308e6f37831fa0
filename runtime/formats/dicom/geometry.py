"""Stacking DICOM slices into one regular grid, or saying why they do not form one."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.dicom.frames import Frame
from ptrt.runtime.formats.tags import SAME_ECHO

# Wide enough for headers rounded to a few decimals, and far below anything one could see.
_SAME_PLACE_MM = 0.01
_OFF_GRID_MM = 0.1
_OFF_GRID_STEPS = 0.05
_SAME_DIRECTION = 1e-3
_SAME_SPACING_MM = 1e-3
_ORTHONORMAL = 0.01

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def stack_frames(path: Path, frames: list[Frame]) -> tuple[list[Frame], np.ndarray]:
    """The frames in order along their normal, and the affine from (column, row, slice) to RAS millimetres."""
    if len(frames) < 2:
        raise InputError(f"{path}: holds a single slice, not a volume; give the folder with the whole series")
    _check_alike(path, frames, "has another size than", lambda frame: frame.shape, 0)
    _check_alike(path, frames, "lies in another plane than", lambda frame: frame.orientation, _SAME_DIRECTION)
    _check_alike(path, frames, "has another pixel size than", lambda frame: frame.pixel_spacing, _SAME_SPACING_MM)
    _check_one_echo(path, frames)
    directions, spacing = frames[0].orientation, frames[0].pixel_spacing
    if np.abs(directions @ directions.T - np.eye(2)).max() > _ORTHONORMAL or spacing.min() <= 0:
        raise InputError(f"{frames[0].path}: its orientation or pixel size is impossible; export the original series")
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    normal = np.cross(*directions)

    frames = sorted(frames, key=lambda frame: frame.position @ normal)
    gaps = np.diff([frame.position @ normal for frame in frames])
    _check_no_repeats(path, frames, gaps)
    _check_none_missing(path, frames, gaps)

    affine = np.eye(4)
    affine[:3, :2] = directions.T * spacing[::-1]
    affine[:3, 2] = _slice_step(path, frames)
    affine[:3, 3] = frames[0].position
    return frames, _LPS_TO_RAS @ affine


def _check_alike(
    path: Path, frames: list[Frame], differs: str, value: Callable[[Frame], object], tolerance: float
) -> None:
    values = np.array([value(frame) for frame in frames]).reshape(len(frames), -1)
    distances = np.abs(values - np.median(values, axis=0)).max(axis=1)
    if distances.max() > tolerance:
        usual = int(distances.argmin())
        odd = int(np.abs(values - values[usual]).max(axis=1).argmax())
        raise InputError(
            f"{path}: {frames[odd].name} {differs} {frames[usual].name}, as a localiser would; "
            "keep only the slices of one stack"
        )


def _check_one_echo(path: Path, frames: list[Frame]) -> None:
    times = [frame.echo_time for frame in frames if frame.echo_time]
    if times and max(times) - min(times) > SAME_ECHO * max(times):
        raise InputError(
            f"{path}: holds several echoes ({min(times):g} to {max(times):g} ms), not one scan; "
            "keep one echo, or split them with dcm2niix"
        )


def _check_no_repeats(path: Path, frames: list[Frame], gaps: np.ndarray) -> None:
    repeats = [(frames[at], frames[at + 1]) for at in np.flatnonzero(gaps < _SAME_PLACE_MM)]
    if not repeats:
        return
    for first, second in repeats:
        if first.path != second.path and first.sop_instance and first.sop_instance == second.sop_instance:
            raise InputError(f"{first.path}: is a duplicate of {second.path}; keep one copy of each file")
    per_place = Counter(np.cumsum([0, *(gaps >= _SAME_PLACE_MM)])).values()
    if min(per_place) > 1:
        raise InputError(
            f"{path}: a series of volumes ({max(per_place)} images at each of {len(per_place)} positions), "
            "not one scan; keep one volume, or convert it with dcm2niix and extract one"
        )
    first, second = repeats[0]
    raise InputError(f"{path}: {first.name} and {second.name} are duplicates of one position; keep one of them")


def _check_none_missing(path: Path, frames: list[Frame], gaps: np.ndarray) -> None:
    step = float(np.sort(gaps)[(len(gaps) - 1) // 2])
    # With every second file gone the gaps are even. The stated spacing is often wrong, so it is believed only
    # where the instance numbers skip in the same way.
    stated, numbers = abs(frames[0].slice_spacing or 0), [frame.number for frame in frames]
    if stated and None not in numbers:
        skips = np.abs(np.diff(np.array(numbers)))
        if np.allclose(gaps, skips * stated, rtol=_OFF_GRID_STEPS):
            step = stated
    missing = np.rint(gaps / step).astype(int) - 1
    if missing.max() > 0:
        at, count = int(np.argmax(missing > 0)), missing.clip(0).sum()
        raise InputError(
            f"{path}: {count} {'slice is' if count == 1 else 'slices are'} missing: {frames[at].name} and "
            f"{frames[at + 1].name} are {gaps[at]:.3g} mm apart, not {step:.3g}; export the whole series again"
        )


def _slice_step(path: Path, frames: list[Frame]) -> np.ndarray:
    """Measured from end to end, so that rounding does not add up and a sheared stack keeps its shear."""
    positions = np.array([frame.position for frame in frames])
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    errors = np.linalg.norm(positions - positions[0] - np.outer(np.arange(len(frames)), step), axis=1)
    if errors.max() > max(_OFF_GRID_MM, _OFF_GRID_STEPS * float(np.linalg.norm(step))):
        raise InputError(
            f"{path}: the slices are unevenly spaced: {frames[errors.argmax()].name} is {errors.max():.2g} mm "
            "off a regular grid; resample the series to NIfTI first"
        )
    return step
