"""Scans that show different parts of one brain: what each shares with the first, and what it adds.

A `transform` takes a place in the first scan to the same anatomy in the other. None means that it lies right.
"""

from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine

from ptrt.runtime.imaging.brain import Brain
from ptrt.runtime.imaging.foreground import background_value, fill_holes, find_foreground, sample_step, sparse_sample
from ptrt.runtime.imaging.geometry import Box, axial_spacing, axial_view, bounding_box, box_affine
from ptrt.runtime.imaging.scan import Scan, same_grid

RIM_MM = 3
MASKS_DIFFER_MM = 4
NEGLIGIBLE_PART = 0.01  # of a brain
_CORNER = (slice(0, 0),) * 3


def on_grid_of(first: Scan, scan: Scan) -> Scan | None:
    """The scan, cut or padded to the first one's grid. None unless its voxels coincide with that grid's."""
    if same_grid(scan, first):
        return scan
    volume, shape = axial_view(scan.voxels, scan.affine), axial_view(first.voxels, first.affine).shape
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * volume.shape
    shifts = apply_affine(_index_map(scan, _CORNER, first), corners) - corners
    start = shifts[0].round().astype(int)
    low, high = start.clip(min=0), np.minimum(start + volume.shape, shape)
    if np.abs(shifts - start).max() > 0.1 or (high <= low).any():
        return None
    laid = np.full(shape, background_value(scan.voxels), volume.dtype)
    laid[tuple(map(slice, low, high))] = volume[tuple(map(slice, low - start, high - start))]
    return replace(scan, voxels=laid.T, affine=box_affine(first.affine, first.voxels.shape, _CORNER))


def share_a_mask(a: Scan, b: Scan) -> bool:
    """Whether both are empty in just the same places, but for a few dark voxels."""
    if not same_grid(a, b):
        return False
    one, other = (axial_view(find_foreground(scan.voxels), scan.affine) for scan in (a, b))
    return bool(np.count_nonzero(one != other) < 0.002 * np.count_nonzero(one))


def has_more_tissue(scan: Scan, used: Brain) -> bool:
    """Whether it holds more than the part that is used. A sample tells, so that most scans cost next to nothing."""
    tissue = np.count_nonzero(find_foreground(np.ascontiguousarray(sparse_sample(scan.voxels))))
    millilitres = tissue * sample_step(scan.voxels) ** 3 * axial_spacing(scan.affine).prod() / 1000
    return bool(millilitres > (1 + NEGLIGIBLE_PART) * used.millilitres)


def shares_beyond(
    first: Scan, brain: Brain, scan: Scan, own: Brain, transform: np.ndarray | None
) -> tuple[float, float]:
    """The shares of the scan's own brain that lie where the first scan is empty, and outside its grid."""
    volume = axial_view(first.voxels, first.affine)
    places = apply_affine(_index_map(scan, own.box, first, transform), own.places()).round().astype(int)
    on_grid = ((places >= 0) & (places < volume.shape)).all(axis=1)
    values = volume[tuple(places[on_grid].T)]
    # Where the first scan shows anything, its own mask has decided.
    empty = places[on_grid][(values == background_value(first.voxels)) | (values == 0) | ~np.isfinite(values)]
    reach = np.diag(np.ceil(MASKS_DIFFER_MM / brain.spacing)).astype(int)
    around = empty[:, None] + np.concatenate([0 * reach[:1], reach, -reach]) - [side.start for side in brain.box]
    lacking = ~_looked_up(brain.mask, around).any(axis=1)
    return float(lacking.sum() / len(places)), float(1 - on_grid.mean())


def _carried(first: Scan, scan: Scan, own: Brain, transform: np.ndarray | None) -> np.ndarray:
    """The scan's own brain, as axial slices of the first scan's whole grid."""
    mask = np.zeros(axial_view(first.voxels, first.affine).shape, bool)
    to_own = np.linalg.inv(_index_map(scan, own.box, first, transform))
    in_plane = apply_affine(to_own, np.moveaxis(np.indices((1, *mask.shape[1:]))[:, 0], 0, -1))
    for z, plane in enumerate(mask):
        plane[:] = _looked_up(own.mask, (in_plane + z * to_own[:3, 0]).round().astype(int))
    return mask


def mask_for(first: Scan, scan: Scan, own: Brain, transform: np.ndarray | None) -> Scan:
    """The scan's own brain, as a mask of the first scan."""
    voxels, affine = _carried(first, scan, own, transform).T, box_affine(first.affine, first.voxels.shape, _CORNER)
    return replace(first, name=f"the mask of {scan.name}", voxels=voxels.view(np.uint8), affine=affine)


def widened(first: Scan, brain: Brain, scan: Scan, own: Brain, transform: np.ndarray | None) -> Brain:
    """The brain on the first scan's grid, with the scan's own brain added."""
    volume, mask = axial_view(first.voxels, first.affine), _carried(first, scan, own, transform)
    mask[brain.box] |= brain.mask
    box = bounding_box(mask)
    return replace(brain, voxels=volume[box], mask=fill_holes(mask[box]), box=box)


def reboxed(brain: Brain, wider: Brain) -> Brain:
    """The first scan's own brain, in the box of the widened one."""
    margins = [(own.start - box.start, box.stop - own.stop) for own, box in zip(brain.box, wider.box, strict=True)]
    return replace(brain, voxels=wider.voxels, mask=np.pad(brain.mask, margins), box=wider.box)


def with_rim(brain: Brain, wanted: np.ndarray) -> Brain:
    """Two masks of one brain differ by a thin rim. Within each slice, the nearest tissue is continued into it."""
    if brain.mask is wanted:
        return brain
    values, mask, lacking = brain.values(), brain.mask.copy(), wanted > brain.mask
    lacking[~np.asarray(mask.any(axis=(1, 2)))] = False
    missing = np.transpose(np.unravel_index(np.flatnonzero(lacking), mask.shape))
    steps = np.array([[0, 0, 1], [0, 0, -1], [0, 1, 0], [0, -1, 0]])
    for _ in range(max(1, round(RIM_MM / brain.spacing[1:].max()))):
        around = tuple(np.moveaxis((missing[:, None] + steps).clip(0, np.subtract(mask.shape, 1)), -1, 0))
        known = mask[around]
        reached = known.any(axis=1)
        at = tuple(missing[reached].T)
        values[at], mask[at] = (values[around] * known)[reached].sum(axis=1) / known[reached].sum(axis=1), True
        missing = missing[~reached]
    return replace(brain, voxels=values, mask=wanted if np.array_equal(mask, wanted) else mask)


def _index_map(scan: Scan, box: Box, first: Scan, transform: np.ndarray | None = None) -> np.ndarray:
    """From [z, y, x] in a box of the scan to [z, y, x] on the first scan's grid."""
    to_world = box_affine(first.affine, first.voxels.shape, _CORNER)
    to_world = to_world if transform is None else transform @ to_world
    return np.linalg.solve(to_world, box_affine(scan.affine, scan.voxels.shape, box))[[2, 1, 0, 3]][:, [2, 1, 0, 3]]


def _looked_up(mask: np.ndarray, places: np.ndarray) -> np.ndarray:
    """False outside the array."""
    within = places.clip(0, np.subtract(mask.shape, 1))
    return mask[tuple(np.moveaxis(within, -1, 0))] & (within == places).all(axis=-1)
