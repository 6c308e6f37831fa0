"""Seeded properties of the way from a scan to the model's slices and back."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from phantoms import AXIS_ORDERS
from scipy import ndimage

from ptrt.runtime.core.network import Network
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.brain import find_brain
from ptrt.runtime.imaging.foreground import fill_holes
from ptrt.runtime.imaging.geometry import axial_spacing, axial_view, bounding_box, resample
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.intensity import OUTPUT_SCALE, standardise
from ptrt.runtime.imaging.slices import plan_windows, with_context

pytestmark = pytest.mark.plain_install

NETWORK = Network((), steps=4, stride=8, context_slices=5, context_mm=2.0, croppable=True)


@given(st.sampled_from(AXIS_ORDERS))
def test_the_axial_view_is_ras_in_any_stored_order(order):
    voxels = np.arange(24.0).reshape(2, 3, 4)
    stored = nib.Nifti1Image(voxels, np.diag([1.0, 2, 3, 1])).as_reoriented(order)
    assert np.array_equal(axial_view(np.asarray(stored.dataobj), stored.affine), voxels.T)
    assert axial_spacing(stored.affine).tolist() == [3, 2, 1]


@given(
    st.lists(st.sampled_from([0.6, 0.9, 1, 1.3, 2, 3.5, 6]), min_size=3, max_size=3),
    st.sampled_from(AXIS_ORDERS),
    st.floats(-0.4, 0.4),
    st.integers(0, 9),
)
def test_an_identity_network_returns_the_scan(spacing, order, tilt, margin):
    shape = [int(extent / mm) + margin for extent, mm in zip((104, 124, 48), spacing, strict=True)]
    x, y, z = np.meshgrid(*[(np.arange(n) - n / 2) * mm for n, mm in zip(shape, spacing, strict=True)], indexing="ij")
    brain = (x / 50) ** 2 + (y / 60) ** 2 + (z / 30) ** 2 < 1
    voxels = ((500 + 100 * np.sin(x / 14) + 80 * np.cos(y / 11) + 3 * z) * brain).astype(np.float32)
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(tilt / 2, 0, tilt) * spacing, [5, -7, 9])
    scan = read_scan(nib.Nifti1Image(voxels, affine).as_reoriented(order))

    found = find_brain(scan)
    prepared = Grid(scan, found, NETWORK)
    restored = prepared.restore(prepared.slices(found).centres(), floor=1) / OUTPUT_SCALE
    tissue = scan.voxels > 0
    assert np.array_equal(restored > 0, tissue)
    error = np.abs(restored - standardise(scan.voxels.copy(), *found.levels[1:]))[tissue]
    assert error.mean() < 0.004
    assert error.max() < 0.15


@given(st.lists(st.integers(8, 70), min_size=6, max_size=6))
def test_resampling_keeps_a_ramp_in_place(sides):
    def ramp(shape):
        return sum(np.meshgrid(*[(np.arange(n) + 0.5) / n for n in shape], indexing="ij")).astype(np.float32)

    before, after = tuple(sides[:3]), tuple(sides[3:])
    inner = tuple(slice(n // 3, n - n // 3) for n in after)
    assert np.abs(resample(ramp(before), after) - ramp(after))[inner].max() < 0.005


@given(st.integers(0, 999), st.floats(0.4, 0.9), st.sampled_from([8, 63, 64, 70]))
def test_holes_are_filled_as_scipy_fills_them(seed, density, width):
    mask = np.random.default_rng(seed).random((7, 9, width)) < density
    assert np.array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))


@given(arrays(bool, (9, 4, 3)), st.integers(1, 5), st.sampled_from([1, 32]), st.integers(0, 23))
def test_windows_cover_each_brain_voxel_once(coarse, batch, multiple, offset):
    mask = np.zeros((9, 96, 96), bool)
    mask[:, offset::24, offset::32] = coarse
    covered = np.zeros(mask.shape, int)
    slices = with_context(mask.astype(np.float32), mask, 3, 2)
    for window in plan_windows(slices, batch, 8, multiple):
        assert slices.stacks[window.z, ..., window.y, window.x].sum() == slices.stacks[window.z].sum()
        covered[window] += 1
        assert covered[window].shape == window.shape
        assert mask[window].any()
        assert all(side.start % 8 == 0 and (side.stop - side.start) % max(8, multiple) == 0 for side in window[1:])
    assert (covered[mask] == 1).all()


@pytest.mark.parametrize("slice_mm", [0.8, 1, 1.4, 2, 3, 6])
def test_neighbours_are_two_and_four_millimetres_away(slice_mm):
    height = np.arange(20, dtype=np.float32)[:, None, None] * np.ones((32, 32), np.float32) * slice_mm
    stacks = with_context(height, height > 0, 5, 2 / slice_mm).stacks[:, 0, :, 0, 0]
    assert stacks[10] - stacks[10, 2] == pytest.approx([-4, -2, 0, 2, 4], rel=0.25)
    assert stacks[0, :3].tolist() == [0, 0, 0]


@given(st.integers(0, 999), st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3), st.integers(0, 3))
def test_a_bounding_box_is_the_same_through_any_view(seed, axes, steps, margin):
    mask = (np.random.default_rng(seed).random((5, 9, 14)) < 0.005).transpose(axes)
    mask = mask[tuple(slice(None, None, step) for step in steps)]
    expected = tuple(
        slice(max(at.min() - margin, 0), min(at.max() + 1 + margin, side)) if at.size else slice(0, 0)
        for at, side in zip(mask.nonzero(), mask.shape, strict=True)
    )
    assert bounding_box(mask, margin) == expected
