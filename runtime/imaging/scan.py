"""A volume in space, and whether two share a grid."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ptrt.runtime.imaging.geometry import axial_spacing, axial_view


@dataclass(frozen=True)
class Scan:
    name: str
    """What messages call it."""
    voxels: np.ndarray
    """Three axes in the file's order, with slope and intercept applied."""
    affine: np.ndarray
    """Voxel indices to RAS millimetres."""
    image: Any
    """The nibabel image, for its header."""
    notes: tuple[str, ...] = ()


def same_grid(a: Scan, b: Scan) -> bool:
    """Whether their voxels coincide in the world, in whatever axis order each is stored."""
    if a.voxels.shape == b.voxels.shape and np.array_equal(a.affine, b.affine):
        return True
    same_shape = axial_view(a.voxels, a.affine).shape == axial_view(b.voxels, b.affine).shape
    return same_shape and np.allclose(_corners(a), _corners(b), atol=0.1 * axial_spacing(a.affine).min())


def _corners(scan: Scan) -> np.ndarray:
    """Where the corner voxels of the axial view lie in the world."""
    ends = np.meshgrid(*[(0, side - 1) for side in scan.voxels.shape], indexing="ij")
    world = np.stack(ends, axis=-1) @ scan.affine[:3, :3].T + scan.affine[:3, 3]
    return np.stack([axial_view(world[..., axis], scan.affine) for axis in range(3)])
