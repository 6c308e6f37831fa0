"""Between a scan's own grid and the model's: axis order, boxes and resampling. Arrays here are [z, y, x], RAS."""

from functools import lru_cache

import numpy as np
from nibabel.affines import from_matvec
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from numpy.typing import ArrayLike

Box = tuple[slice, ...]

NATIVE_IN_PLANE_MM = (0.89, 1.11)  # training zooms cover this range, and not interpolating keeps detail
THINNEST_NATIVE_SLICE_MM = 0.75
_BLOCK = 32


def _orientation(affine: np.ndarray) -> np.ndarray:
    return _orientation_of(np.asarray(affine, float).tobytes())


@lru_cache(16)
def _orientation_of(affine: bytes) -> np.ndarray:
    """One scan asks for this many times, and each takes a decomposition."""
    return io_orientation(np.frombuffer(affine).reshape(4, 4))


def axial_view(voxels: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """The same memory as a stack of axial slices, by flips and transposes alone."""
    return apply_orientation(voxels, _orientation(affine)).T


def axial_spacing(affine: np.ndarray) -> np.ndarray:
    """Millimetres per voxel along the axes of `axial_view`."""
    return np.linalg.norm(affine[:3, :3], axis=0)[np.argsort(_orientation(affine)[:, 0])][::-1]


def box_affine(affine: np.ndarray, shape: tuple[int, ...], box: Box) -> np.ndarray:
    """From [x, y, z] in a box of the axial view to the world."""
    corner = from_matvec(np.eye(3), [side.start for side in reversed(box)])
    return affine @ inv_ornt_aff(_orientation(affine), shape) @ corner


def model_shape(shape: tuple[int, ...], spacing: np.ndarray) -> tuple[int, ...]:
    """The grid that covers the same field at about 1 mm in plane. Slices stay native unless they are thin."""
    low, high = NATIVE_IN_PLANE_MM
    native = [spacing[0] >= THINNEST_NATIVE_SLICE_MM, *(low <= mm <= high for mm in spacing[1:])]
    return tuple(n if keep else max(1, round(n * mm)) for n, mm, keep in zip(shape, spacing, native, strict=True))


def span(occupied: ArrayLike) -> slice:
    """From the first true entry to the last."""
    found = np.flatnonzero(occupied)
    return slice(int(found[0]), int(found[-1]) + 1) if found.size else slice(0, 0)


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """The smallest box around a mask, widened where the array allows. An empty mask gives an empty box."""
    # A reduction is many times faster along memory than across it, so flips and transposes are undone first.
    steps = [-1 if stride < 0 else 1 for stride in mask.strides]
    axes = np.argsort(np.abs(mask.strides))[::-1]
    rest, box = mask[tuple(slice(None, None, step) for step in steps)].transpose(axes), {}
    for axis in axes:
        found = span(np.asarray(rest.any(axis=tuple(range(1, rest.ndim))))[:: steps[axis]])
        box[axis] = slice(max(found.start - margin, 0), found.stop and min(found.stop + margin, len(rest)))
        rest = np.asarray(rest.any(axis=0))
    return tuple(box[axis] for axis in range(mask.ndim))


def resample(volume: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cubic resampling, edge to edge, averaging where it shrinks."""
    for axis in np.argsort(np.divide(shape, volume.shape)):  # shrink first, so later passes have less to do
        if shape[axis] != volume.shape[axis]:
            volume = _resample_axis(volume, int(axis), shape[axis])
    return volume


def resample_inside(volume: np.ndarray, mask: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Resample a volume that is zero outside `mask` without darkening its edge. Also gives each voxel's coverage."""
    coverage = resample(mask, shape).astype(np.float32, copy=False)
    values = resample(volume, shape)
    return np.divide(values, coverage, out=np.zeros_like(values), where=coverage > 1e-3), coverage


@lru_cache(8)
def _cubic_weights(before: int, after: int) -> np.ndarray:
    """[after, before]: Keys' kernel with a = -0.5."""
    step = before / after
    centres = (np.arange(after) + 0.5) * step - 0.5
    d = np.abs(np.arange(before) - centres[:, None]) / max(step, 1)
    weights = np.select([d < 1, d < 2], [(1.5 * d - 2.5) * d**2 + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2])
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _resample_axis(volume: np.ndarray, axis: int, size: int) -> np.ndarray:
    weights = _cubic_weights(volume.shape[axis], size)
    result = np.empty((*volume.shape[:axis], size, *volume.shape[axis + 1 :]), np.float32)
    # The matrix is banded, so multiplying it block by block keeps the cost linear in the voxels.
    for start in range(0, size, _BLOCK):
        rows = slice(start, start + _BLOCK)
        band = span(weights[rows].any(axis=0))
        if axis == 2:
            np.matmul(volume[..., band], weights[rows, band].T, out=result[..., rows])
        else:
            source, target = (np.moveaxis(array, axis, 1) for array in (volume, result))
            np.matmul(weights[rows, band], source[:, band], out=target[:, rows])
    return result
