"""From a brain to the model's slices, and from the model's answer back to the scan's grid."""

import numpy as np

from ptrt.runtime.brain import Brain
from ptrt.runtime.bundle import Network
from ptrt.runtime.errors import InputError
from ptrt.runtime.geometry import axial_view, model_shape, resample, resample_inside
from ptrt.runtime.intensity import OUTPUT_SCALE, SOURCE_RANGE, standardise
from ptrt.runtime.scans import Scan
from ptrt.runtime.slices import MAX_SIDE, SIDE_MULTIPLE, with_context

WHOLE_SLICE_SIDE = 192  # what networks that cannot be cropped are trained on
MIN_COVERAGE = 0.3
MAX_STRAY_SHARE = 0.001


class Prepared:
    """`slices` is ready for a back end, and `restore` undoes the preparation."""

    def __init__(self, scan: Scan, brain: Brain, network: Network, side: int = 0) -> None:
        """Slices are at least `side` pixels each way."""
        self._shape, self._affine, self._box, self._mask = scan.voxels.shape, scan.affine, brain.box, brain.mask
        shape = model_shape(brain.mask.shape, brain.spacing)
        mask = brain.mask if shape == brain.mask.shape else resample(brain.mask, shape) > MIN_COVERAGE
        self._model_mask = mask

        side = max(side, 0 if network.croppable else WHOLE_SLICE_SIDE)
        footprint = mask.sum(axis=0, dtype=np.uint16)
        rows, columns = (_place(footprint.sum(axis=axis), network.stride, side) for axis in (1, 0))
        self._on_grid, self._on_canvas = ((..., rows[part], columns[part]) for part in (0, 1))
        if footprint[self._on_grid].sum() < (1 - MAX_STRAY_SHARE) * footprint.sum():
            raise InputError(f"{scan.name}: has tissue far from the brain; give a brain mask with --mask")
        self._canvas_shape = (len(mask), rows[2], columns[2])

        canvas = self.on_canvas(standardise(brain.values(), brain.levels.mean, brain.levels.deviation), SOURCE_RANGE[0])
        self.slice_mm = brain.spacing[0] * len(brain.mask) / len(mask)
        self.slices = with_context(canvas, canvas > 0, network.context_slices, network.context_mm / self.slice_mm)

    def on_canvas(self, values: np.ndarray, floor: float = 0) -> np.ndarray:
        """Move float32 values from the brain's box to the model's slices, zero outside the brain."""
        if values.shape != self._model_mask.shape:
            values = resample_inside(values * self._mask, self._mask, self._model_mask.shape)[0].clip(min=floor)
        canvas = np.zeros(self._canvas_shape, np.float32)
        np.multiply(values[self._on_grid], self._model_mask[self._on_grid], out=canvas[self._on_canvas])
        return canvas

    def restore(self, result: np.ndarray, floor: float) -> np.ndarray:
        """A float32 volume like the scan's: zero outside the brain and at least `floor` inside."""
        values = result[self._on_canvas]
        if values.shape != self._model_mask.shape:
            values = np.zeros(self._model_mask.shape, np.float32)
            values[self._on_grid] = result[self._on_canvas]
        if values.shape != self._mask.shape:
            values = resample_inside(values * self._model_mask, self._model_mask, self._mask.shape)[0]
            values = np.minimum(values, result.max(), out=values)  # where coverage is slight, the quotient is wild
        values = values * np.float32(OUTPUT_SCALE)
        np.maximum(values, floor, out=values)
        values *= self._mask
        voxels = np.zeros(self._shape, np.float32, order="F")
        axial_view(voxels, self._affine)[self._box] = values
        return voxels


def _place(tissue: np.ndarray, stride: int, least: int) -> tuple[slice, slice, int]:
    """Along one axis: the part of the grid that is kept, where it lies on the canvas, and the canvas's size.

    The network answers a little differently when shifted by less than its stride. So the tissue's median is put on
    a multiple of the stride, where neither padding nor a stray voxel moves it.
    """
    anchor, reach = int(np.searchsorted(tissue.cumsum(), tissue.sum() / 2)), MAX_SIDE // 2
    kept = slice(max(0, anchor - reach), min(len(tissue), anchor + reach))
    before, length = (kept.start - anchor) % stride, kept.stop - kept.start
    size = max(least, -(-(before + length) // SIDE_MULTIPLE) * SIDE_MULTIPLE)
    before += (size - before - length) // 2 // stride * stride
    return kept, slice(before, before + length), size
