"""Bright lesions that a synthetic scan keeps or invents. docs/evaluation.md gives the definitions in words."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from nibabel.affines import voxel_sizes
from scipy import ndimage

from ptrt.runtime.imaging.comparison import Scores, check_shapes, labelled
from ptrt.runtime.imaging.filters import dilated, eroded
from ptrt.runtime.imaging.foreground import fill_holes
from ptrt.runtime.imaging.geometry import Box, bounding_box

SMALLEST_MM3 = 10
VISIBLE_CONTRAST = 0.1
KEPT_SHARE = 0.5
AROUND_VOXELS = 4
BRIGHT_OVER_MEDIAN = 1.5

EXCESS = 1.2  # of the synthetic scan over the real one, for a voxel to be a suspect
EDGE_VOXELS = 4  # here each contrast shows its own share of dura, vessels and fluid
SHADING_MM = 15
SHADING_STEP_MM = 4
BLUR_VOXELS = 2  # a region's own soft edge is not its surroundings
AROUND_PERCENTILE = 90  # cortex and sulci run on into their surroundings, and a lesion does not
INVENTED_CONTRAST = 0.2


class Region(NamedTuple):
    box: Box
    inside: np.ndarray
    around: np.ndarray

    def contrast(self, volume: np.ndarray, percentile: float = 50) -> float:
        """By what share its mean exceeds that percentile of its surroundings."""
        values = volume[self.box]
        level = np.percentile(values[self.around].astype(float), percentile)
        return float(values[self.inside].mean(dtype=float) / max(level, 1e-9) - 1)


def lesion_scores(synthetic: np.ndarray, real: np.ndarray, labels: np.ndarray | None, affine: np.ndarray) -> Scores:
    """`lesions`, `lesions_kept`, `lesions_invented` and `bright_ml`. Without labels, the first two are NaN."""
    return Lesions(real, labels, affine).scores(synthetic)


def bright_ml(volume: np.ndarray, affine: np.ndarray) -> float:
    """The largest connected region above 1.5 times the median of the non-zero voxels."""
    volume = volume.T[bounding_box(volume.T != 0)]
    if not volume.size:
        return 0.0
    # Not a NumPy scalar, whose type would decide the comparison's precision differently in NumPy 1 and 2.
    bright = volume > BRIGHT_OVER_MEDIAN * float(np.median(volume[volume != 0].astype(float)))
    return float(np.bincount(ndimage.label(bright)[0][bright]).max(initial=0) * _voxel_mm3(affine) / 1000)


class Lesions:
    """A real scan and its labels, measured once for any number of synthetic scans on its grid."""

    def __init__(self, real: np.ndarray, labels: np.ndarray | None, affine: np.ndarray) -> None:
        check_shapes(real, labels)
        self._whole, self._affine, self._box = real, affine, bounding_box(real.T != 0)
        self._real = self._cropped(real)
        self._brain = self._real != 0
        marked = np.zeros_like(self._brain) if labels is None else labelled(labels.T[self._box]) & self._brain
        self._normal = self._brain & ~dilated(marked)
        measured = ((region, region.contrast(self._real)) for region in self._regions(marked, self._normal))
        self._visible = None if labels is None else [pair for pair in measured if pair[1] >= VISIBLE_CONTRAST]
        self._searched = self._normal & eroded(fill_holes(self._brain), EDGE_VOXELS)
        # An edge that lies one voxel off is no invention.
        self._ceiling = EXCESS * dilated(self._real)

    def __len__(self) -> int:
        """The labelled lesions that the real scan shows."""
        return len(self._visible or ())

    def scores(self, synthetic: np.ndarray) -> Scores:
        check_shapes(synthetic, self._whole)
        made, visible, kept = self._cropped(synthetic), math.nan, math.nan
        if self._visible is not None:
            visible = len(self._visible)
            kept = sum(region.contrast(made) >= KEPT_SHARE * true for region, true in self._visible)
        return {
            "lesions": visible,
            "lesions_kept": kept,
            "lesions_invented": len(self._invented(made)),
            "bright_ml": bright_ml(synthetic, self._affine),
        }

    def _invented(self, made: np.ndarray) -> list[Region]:
        suspects = (made > self._ceiling * self._shading(made)) & self._searched
        return [
            region
            for region in self._regions(suspects, self._brain, BLUR_VOXELS)
            if region.contrast(made, AROUND_PERCENTILE) >= INVENTED_CONTRAST
            and region.contrast(self._real) < VISIBLE_CONTRAST
        ]

    def _shading(self, made: np.ndarray) -> np.ndarray:
        """The smooth ratio of synthetic to real: their units, and the bias fields that either has."""
        spacing = voxel_sizes(self._affine)[::-1]
        steps = np.maximum(SHADING_STEP_MM // spacing, 1).astype(int)
        lattice, sigma = tuple(slice(None, None, step) for step in steps), SHADING_MM / (steps * spacing)
        shared = self._normal[lattice] & (made[lattice] != 0)
        above, below = (ndimage.gaussian_filter(v[lattice] * shared, sigma) for v in (made, self._real))
        ratio = np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)
        for axis in (2, 1, 0):
            ratio = ratio.take(np.arange(made.shape[axis]) // steps[axis], axis)
        return ratio

    def _regions(self, mask: np.ndarray, tissue: np.ndarray, gap: int = 0) -> Iterator[Region]:
        """The mask's connected parts that are large enough, each with the `tissue` around it, beyond a `gap`."""
        numbered, voxel_mm3 = ndimage.label(mask)[0], _voxel_mm3(self._affine)
        sizes = np.bincount(numbered[mask])
        for number, tight in enumerate(ndimage.find_objects(numbered), 1):
            if sizes[number] * voxel_mm3 < SMALLEST_MM3:
                continue
            box = tuple(slice(max(0, side.start - AROUND_VOXELS), side.stop + AROUND_VOXELS) for side in tight)
            near = dilated(inside := numbered[box] == number, gap)
            around = dilated(near, AROUND_VOXELS - gap) & ~near & tissue[box]
            if around.any():
                yield Region(box, inside, around)

    def _cropped(self, volume: np.ndarray) -> np.ndarray:
        """As (z, y, x), which is how a NIfTI lies in memory."""
        return np.ascontiguousarray(volume.T[self._box], np.float32)


def _voxel_mm3(affine: np.ndarray) -> float:
    return abs(float(np.linalg.det(affine)))
