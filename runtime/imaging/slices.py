"""What a back end is given: normalised axial slices with their neighbours, and the windows worth computing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ptrt.runtime.imaging.geometry import span

SIDE_MULTIPLE = 32
MAX_SIDE = 320
SMALL_FOOTPRINT, SMALL_MARGIN = 2500, 16  # all of so few pixels lie near the crop's edge, which would move them by 2%


class Window(NamedTuple):
    """A batch of slices, cropped."""

    z: slice
    y: slice
    x: slice

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.z.stop - self.z.start, self.y.stop - self.y.start, self.x.stop - self.x.start

    def split(self, batch: int) -> list["Window"]:
        starts = range(self.z.start, self.z.stop, batch)
        return [self._replace(z=slice(start, min(start + batch, self.z.stop))) for start in starts]


@dataclass(frozen=True)
class Slices:
    """Neighbour k of slice i is planes[:, i * slice_step + k * context_step], so that shared planes are stored once."""

    planes: np.ndarray
    """[sources, P, H, W] float32, zero outside the brain. H and W are multiples of SIDE_MULTIPLE."""
    tissue: np.ndarray
    """[P, H, W]: where the planes are not zero."""
    mask: np.ndarray
    """[N, H, W]: where an answer is wanted, which is usually the whole brain."""
    context: int
    slice_step: int
    context_step: int

    @property
    def stacks(self) -> np.ndarray:
        """[N, sources, context, H, W], as a view."""
        source, plane, *within = self.planes.strides
        shape = (len(self.mask), len(self.planes), self.context, *self.planes.shape[2:])
        strides = (plane * self.slice_step, source, plane * self.context_step, *within)
        return as_strided(self.planes, shape, strides, writeable=False)

    def stack_of(self, window: Window) -> np.ndarray:
        """The network's input, as a fresh array."""
        count, height, width = window.shape
        return np.array(self.stacks[window.z, ..., window.y, window.x], order="C").reshape(count, -1, height, width)

    def centres(self, chosen: slice | np.ndarray = slice(None)) -> np.ndarray:
        """The first source's own slices, without their neighbours."""
        return self.stacks[chosen, 0, self.context // 2]

    def planes_of(self, window: Window) -> np.ndarray:
        """Every plane that the window's slices need, as a view."""
        return self.planes[:, self._plane_range(window.z), window.y, window.x]

    def footprint(self, z: slice) -> np.ndarray:
        """[H, W]: where these slices or their neighbours have tissue. At the brain's ends, the neighbours' is most."""
        step = max(1, self.context_step) if z.stop - z.start == 1 else 1
        return np.asarray(self.tissue[self._plane_range(z)][::step].any(axis=0))

    def _plane_range(self, z: slice) -> slice:
        last = (z.stop - 1) * self.slice_step + (self.context - 1) * self.context_step
        return slice(z.start * self.slice_step, last + 1)

    def select(self, chosen: slice | np.ndarray) -> "Slices":
        stacks = np.array(self.stacks[chosen].swapaxes(0, 1), order="C")
        planes = stacks.reshape(len(stacks), -1, *stacks.shape[3:])
        return Slices(planes, planes[0] != 0, np.ascontiguousarray(self.mask[chosen]), self.context, self.context, 1)


def joined(first: Slices, further: Sequence[Slices], mask: np.ndarray, filler: Slices | None = None) -> Slices:
    """Single sources of one grid as one input. Where a further source is missing, the first stands in for it.

    `filler` stands in for the first.
    """
    if filler is not None and filler is not first and not np.array_equal(filler.tissue, first.tissue):
        first = replace(filler, planes=np.where(first.tissue, first.planes, filler.planes))
    if not further:
        return replace(first, mask=mask)
    planes = np.concatenate([source.planes for source in (first, *further)])
    for own, source in zip(planes[1:], further, strict=True):
        np.copyto(own, planes[0], where=source.tissue != first.tissue)
    return replace(first, planes=planes, mask=mask)


def widest_slices(mask: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` slices, spread through the bulk of the brain."""
    areas = np.array([np.count_nonzero(plane) for plane in mask])
    wide = np.flatnonzero(areas >= 0.6 * areas.max())
    return np.unique(wide[np.linspace(0, len(wide) - 1, count).astype(int)])


def with_context(volume: np.ndarray, mask: np.ndarray, context: int, context_slices: float) -> Slices:
    """Give each slice neighbours that are `context_slices` slices apart. Past the ends, the last slice repeats."""
    return drawn_with_context(lambda blank: np.copyto(blank, volume), mask, context, context_slices)


def drawn_with_context(
    draw: Callable[[np.ndarray], None], mask: np.ndarray, context: int, context_slices: float
) -> Slices:
    """The same for a volume that `draw` writes into zeros, which saves copying it."""
    step, reach, last = round(context_slices), context // 2, len(mask) - 1
    whole_steps = reach == 0 or abs(step - context_slices) <= 0.25 * context_slices
    spare = reach * step * whole_steps
    padded = np.zeros((len(mask) + 2 * spare, *mask.shape[1:]), np.float32)
    draw(volume := padded[spare : spare + len(mask)])
    if whole_steps:
        padded[:spare], padded[spare + len(mask) :] = volume[0], volume[last]
        return Slices(padded[None], np.pad(mask, [(spare, spare), (0, 0), (0, 0)], "edge"), mask, context, 1, step)
    at = (np.arange(last + 1)[:, None] + np.arange(-reach, reach + 1) * context_slices).clip(0, last).ravel()
    planes = np.empty((len(at), *volume.shape[1:]), np.float32)
    for plane, position in zip(planes, at.tolist(), strict=True):
        below, share = int(position), position % 1
        plane[:] = between_slices(volume[below], volume[min(below + 1, last)], share)
    return Slices(planes[None], planes != 0, mask, context, context, 1)


def between_slices(below: np.ndarray, above: np.ndarray, share: float) -> np.ndarray:
    """A blend where both have tissue, and elsewhere the nearer one, so that tissue never fades to black."""
    blend = below + (above - below) * np.float32(share)
    return np.where((below != 0) & (above != 0), blend, below if share < 0.5 else above)


def plan_windows(slices: Slices, batch: int, stride: int | None, multiple: int = 1) -> list[Window]:
    """Cover the brain with batches, skipping empty slices.

    Each is cropped to its footprint, starting on the network's `stride` and with sides that are also multiples of
    `multiple`. With no stride, for networks that see the whole slice at once, nothing is cropped.
    """
    occupied = [plane.any() for plane in slices.mask]
    tissue, windows = span(occupied), []
    for start in range(tissue.start, tissue.stop, batch):
        z = slice(start, min(start + batch, tissue.stop))
        if any(occupied[z]):
            footprint = slices.footprint(z)
            margin = SMALL_MARGIN if np.count_nonzero(footprint) < SMALL_FOOTPRINT else 0
            sides = (_aligned(footprint.any(axis=axis), margin, stride, multiple) for axis in (1, 0))
            windows.append(Window(z, *sides))
    return windows


def _aligned(occupied: Any, margin: int, stride: int | None, multiple: int) -> slice:
    if stride is None:
        return slice(0, len(occupied))
    tissue, multiple = span(occupied), max(multiple, stride)
    start = max(0, tissue.start - margin) // stride * stride
    size = -(-(min(len(occupied), tissue.stop + margin) - start) // multiple) * multiple
    start = min(start, len(occupied) - size)
    return slice(start, start + size)
