"""From a brain to the model's slices, and from the model's answer back to the scan's grid."""

from collections.abc import Callable

import numpy as np

from ptrt.runtime.brain import Brain
from ptrt.runtime.bundle import Network
from ptrt.runtime.errors import InputError
from ptrt.runtime.geometry import axial_view, model_shape, resample, resample_inside
from ptrt.runtime.intensity import OUTPUT_SCALE, SOURCE_RANGE, standardise
from ptrt.runtime.scans import Scan
from ptrt.runtime.slices import MAX_SIDE, SIDE_MULTIPLE, drawn_with_context
from ptrt.runtime.threads import in_blocks

WHOLE_SLICE_SIDE = 192  # what networks that cannot be cropped are trained on
MIN_COVERAGE = 0.3
MAX_STRAY_SHARE = 0.001


class Prepared:
    """`slices` is ready for a back end, and `restore` undoes the preparation."""

    def __init__(self, scan: Scan, brain: Brain, network: Network, side: int = 0, threads: int = 1) -> None:
        """Slices are at least `side` pixels each way."""
        self._shape, self._affine, self._box, self._mask = scan.voxels.shape, scan.affine, brain.box, brain.mask
        shape = model_shape(brain.mask.shape, brain.spacing)
        mask = brain.mask if shape == brain.mask.shape else resample(brain.mask, shape) > MIN_COVERAGE
        self._model_mask, self._threads = mask, threads

        side = max(side, 0 if network.croppable else WHOLE_SLICE_SIDE)
        footprint = mask.view(np.uint8).sum(axis=0, dtype=np.uint16)
        rows, columns = (_place(footprint.sum(axis=axis), network.stride, side) for axis in (1, 0))
        self._on_grid, self._on_canvas = ((..., rows[part], columns[part]) for part in (0, 1))
        if footprint[self._on_grid].sum() < (1 - MAX_STRAY_SHARE) * footprint.sum():
            raise InputError(f"{scan.name}: has tissue far from the brain; give a brain mask with --mask")
        self._canvas_shape = (len(mask), rows[2], columns[2])

        self.slice_mm = brain.spacing[0] * len(brain.mask) / len(mask)
        tissue = np.zeros(self._canvas_shape, bool)
        tissue[self._on_canvas] = mask[self._on_grid]

        def draw(canvas: np.ndarray) -> None:
            def standardised(z: slice) -> np.ndarray:
                return standardise(brain.values(z), brain.levels.mean, brain.levels.deviation)

            self._draw(canvas, standardised, SOURCE_RANGE[0])

        self.slices = drawn_with_context(draw, tissue, network.context_slices, network.context_mm / self.slice_mm)

    def on_canvas(self, values: np.ndarray) -> np.ndarray:
        """Move float32 values from the brain's box to the model's slices, zero outside the brain."""
        self._draw(canvas := np.zeros(self._canvas_shape, np.float32), values.__getitem__, 0)
        return canvas

    def _draw(self, canvas: np.ndarray, values_of: Callable[[slice], np.ndarray], floor: float) -> None:
        if self._mask.shape != self._model_mask.shape:
            resampled = resample_inside(values_of(slice(None)) * self._mask, self._mask, self._model_mask.shape)[0]
            values_of = resampled.clip(min=floor).__getitem__

        def draw(z: slice) -> None:
            np.multiply(values_of(z)[self._on_grid], self._model_mask[z][self._on_grid], out=canvas[z][self._on_canvas])

        in_blocks(draw, len(canvas), self._threads)

    def restore(self, result: np.ndarray, floor: float) -> np.ndarray:
        """A float32 volume like the scan's: zero outside the brain and at least `floor` inside."""
        values = result[self._on_canvas]
        if values.shape != self._model_mask.shape:
            values = np.zeros(self._model_mask.shape, np.float32)
            values[self._on_grid] = result[self._on_canvas]
        if values.shape != self._mask.shape:
            values = values * self._model_mask
            highest, values = values.max(), resample_inside(values, self._model_mask, self._mask.shape)[0]
            np.minimum(values, highest, out=values)  # where coverage is slight, the quotient is wild
        voxels = np.zeros(self._shape, np.float32, order="F")
        box = axial_view(voxels, self._affine)[self._box]

        def write(z: slice) -> None:
            scaled = values[z] * np.float32(OUTPUT_SCALE)
            np.maximum(scaled, floor, out=scaled)
            scaled *= self._mask[z]
            box[z] = scaled

        in_blocks(write, len(box), self._threads)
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
