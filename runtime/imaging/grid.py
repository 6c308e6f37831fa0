"""The model's grid for one scan: from a brain to its slices, and from the model's answer back to the scan's voxels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.threads import in_blocks
from ptrt.runtime.imaging.brain import Brain
from ptrt.runtime.imaging.geometry import axial_view, box_affine, model_shape, resample, resample_inside
from ptrt.runtime.imaging.intensity import OUTPUT_SCALE, SOURCE_RANGE, standardise
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.imaging.slices import MAX_SIDE, SIDE_MULTIPLE, Slices, drawn_with_context

WHOLE_SLICE_SIDE = 192  # what networks that cannot be cropped are trained on
MIN_COVERAGE = 0.3
MAX_STRAY_SHARE = 0.001


class Grid:
    """A canvas of about 1 mm around the brain. Any scan that shares the first one's voxels can be placed on it."""

    def __init__(self, scan: Scan, brain: Brain, network: Network, threads: int = 1) -> None:
        self._shape, self._affine, self._box, self._mask = scan.voxels.shape, scan.affine, brain.box, brain.mask
        self._network, self._threads = network, threads
        shape = model_shape(brain.mask.shape, brain.spacing)
        self._model_mask = mask = _mask_at(brain.mask, shape)

        side = 0 if network.croppable else WHOLE_SLICE_SIDE
        footprint = mask.view(np.uint8).sum(axis=0, dtype=np.uint16)
        rows, columns = (_place(footprint.sum(axis=axis), network.stride, side) for axis in (1, 0))
        self._on_grid: tuple[Any, ...]
        self._on_canvas: tuple[Any, ...]
        self._on_grid, self._on_canvas = ((..., rows[part], columns[part]) for part in (0, 1))
        if footprint[self._on_grid].sum() < (1 - MAX_STRAY_SHARE) * footprint.sum():
            raise InputError(f"{scan.name}: has tissue far from the brain; give a brain mask with --mask")
        self._canvas_shape = (len(mask), rows[2], columns[2])
        self.slice_mm = brain.spacing[0] * len(brain.mask) / len(mask)

    def slices(self, brain: Brain) -> Slices:
        """Ready for a back end. `brain` is the grid's own, or another contrast's within it."""
        mask, tissue = self._at_model_resolution(brain.mask), np.zeros(self._canvas_shape, bool)
        tissue[self._on_canvas] = mask[self._on_grid]

        def standardised(z: slice) -> np.ndarray:
            return standardise(brain.values(z), brain.levels.mean, brain.levels.deviation)

        def draw(canvas: np.ndarray) -> None:
            self._draw(canvas, standardised, (brain.mask, mask), SOURCE_RANGE[0])

        return drawn_with_context(draw, tissue, self._network.context_slices, self._network.context_mm / self.slice_mm)

    def on_canvas(self, values: np.ndarray, mask: np.ndarray | None = None, floor: float = 0) -> np.ndarray:
        """Move float32 values from the brain's box to the model's slices: zero outside `mask`, by default the brain."""
        mask, canvas = self._mask if mask is None else mask, np.zeros(self._canvas_shape, np.float32)
        self._draw(canvas, values.__getitem__, (mask, self._at_model_resolution(mask)), floor)
        return canvas

    def from_scan(self, voxels: np.ndarray) -> np.ndarray:
        """The model's slices of a volume that is stored as the scan is, and is zero where it shows no brain."""
        values = np.array(axial_view(voxels, self._affine)[self._box], np.float32, order="C")
        return self.on_canvas(values, (values != 0) & self._mask)

    def in_the_world(self, place: tuple[float, float, float]) -> list[float]:
        """From [z, y, x] on the canvas to RAS millimetres."""
        shifts = [0, *(self._on_grid[axis].start - self._on_canvas[axis].start for axis in (1, 2))]
        in_box = (np.add(place, shifts) + 0.5) * self._mask.shape / self._model_mask.shape - 0.5
        return apply_affine(box_affine(self._affine, self._shape, self._box), in_box[::-1]).round(1).tolist()

    def _at_model_resolution(self, mask: np.ndarray) -> np.ndarray:
        return self._model_mask if mask is self._mask else _mask_at(mask, self._model_mask.shape) & self._model_mask

    def _draw(
        self, canvas: np.ndarray, values_of: Callable[[slice], np.ndarray], masks: tuple[np.ndarray, ...], floor: float
    ) -> None:
        own, model = masks
        if own.shape != model.shape:
            values_of = resample_inside(values_of(slice(None)) * own, own, model.shape)[0].clip(min=floor).__getitem__

        def draw(z: slice) -> None:
            np.multiply(values_of(z)[self._on_grid], model[z][self._on_grid], out=canvas[z][self._on_canvas])

        in_blocks(draw, len(canvas), self._threads)

    def restore(self, result: np.ndarray, floor: float) -> np.ndarray:
        """A float32 volume like the scan's: zero outside the brain and at least `floor` inside."""
        values = result[self._on_canvas]
        if values.shape != self._model_mask.shape:
            values = np.zeros(self._model_mask.shape, np.float32)
            values[self._on_grid] = result[self._on_canvas]
        values_of = values.__getitem__ if values.shape == self._mask.shape else self._resampled_blocks(values)
        voxels = np.zeros(self._shape, np.float32, order="F")
        box = axial_view(voxels, self._affine)[self._box]

        def write(z: slice) -> None:
            scaled, inside = values_of(z) * np.float32(OUTPUT_SCALE), self._mask[z].view(np.uint8)
            box[z] = np.multiply(scaled.clip(floor, np.inf, out=scaled), inside, out=scaled)

        in_blocks(write, len(box), self._threads)
        return voxels

    def _resampled_blocks(self, values: np.ndarray) -> Callable[[slice], np.ndarray]:
        """At the scan's resolution, a few slices at a time, since a fine scan's volumes are large."""
        values, (depth, *plane) = values * self._model_mask, self._mask.shape
        stack, coverage = (resample(volume, (depth, *values.shape[1:])) for volume in (values, self._model_mask))
        highest = values.max()  # where coverage is slight, the quotient is wild
        return lambda z: np.minimum(resample_inside(stack[z], coverage[z], (len(stack[z]), *plane))[0], highest)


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


def _mask_at(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return mask if shape == mask.shape else resample(mask, shape) > MIN_COVERAGE
