import socket
import sys
import warnings

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom

from ptrt.runtime.core.errors import BackendUnavailable, InputError
from ptrt.runtime.imaging import stripping
from ptrt.runtime.imaging.stripping import strip_skull

SHUFFLED = np.array([[2, -1], [0, 1], [1, -1]])


def strip(image):
    return strip_skull(np.asanyarray(image.dataobj), image.affine, threads=2)


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def in_ras(mask, image):
    return nib.apply_orientation(mask, nib.io_orientation(image.affine))


@pytest.fixture
def deepbet():
    return pytest.importorskip("deepbet")


@pytest.fixture
def shown(monkeypatch):
    """Put a threshold in the network's place, and collect the arrays it is shown."""
    arrays = []
    monkeypatch.setattr(stripping, "_run_deepbet", lambda head, threads: arrays.append(head) or head > 0.5)
    return arrays


@pytest.fixture(scope="module")
def head():
    """A phantom in a dark skull and a bright scalp, with its true brain."""
    brain = phantom("t1", shape=(84, 98, 78), spacing=(2, 2, 2))
    x, y, z = np.moveaxis(nib.affines.apply_affine(brain.affine, np.moveaxis(np.indices(brain.shape), 0, -1)), -1, 0)
    radius = np.sqrt((x / 58) ** 2 + (y / 72) ** 2 + (z / 52) ** 2)
    voxels = brain.get_fdata() + np.select([radius < 1, radius < 1.12, radius < 1.24], [0, 60, 1300], 0)
    return nib.Nifti1Image(voxels.astype(np.float32), brain.affine), radius < 1


def test_finds_the_brain_quietly_offline_and_leaves_no_trace(deepbet, head, capfd, monkeypatch):
    import torch

    image, brain = head
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("opened a socket"))
    voxels, threads, random = np.array(image.dataobj), torch.get_num_threads(), torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mask = strip_skull(voxels, image.affine, threads=2 if threads != 2 else 1)
    assert mask.dtype == bool
    assert dice(mask, brain) > 0.9
    assert not mask[voxels == 1300].any()
    assert np.array_equal(voxels, image.dataobj)
    assert (torch.get_num_threads(), torch.is_grad_enabled()) == (threads, True)
    assert torch.equal(torch.get_rng_state(), random)
    assert (caught, *capfd.readouterr()) == ([], "", "")


def test_a_blank_scan_is_refused(deepbet):
    with pytest.raises(InputError, match=r"found no brain.*--mask"):
        strip_skull(np.zeros((40, 40, 40)), np.diag([4, 4, 4, 1.0]), threads=2)


def test_names_the_extra_when_deepbet_is_missing(monkeypatch, head):
    monkeypatch.setitem(sys.modules, "deepbet", None)
    with pytest.raises(BackendUnavailable, match=r"\.\[strip\]"):
        strip(head[0])


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
def test_every_axis_order_shows_the_network_the_same_array(shown, order):
    ras = nib.Nifti1Image(np.random.default_rng(0).random((37, 50, 5), np.float32), np.diag([4, 3, 6, 1.0]))
    strip(ras)
    for flips in np.ndindex(2, 2, 2):
        stored = ras.as_reoriented(np.column_stack([order, 1 - 2 * np.array(flips)]))
        assert np.array_equal(strip(stored), stored.get_fdata() > 0.5)
        assert np.array_equal(shown[-1], shown[0])
    assert shown[0].shape == (37, 50, 23)  # the 30 mm slab was continued to 138 mm


def test_a_large_scan_is_averaged_down_and_its_mask_lands_in_place(shown, monkeypatch):
    monkeypatch.setattr(stripping, "_MOST_VOXELS", 50_000)
    voxels = np.zeros((71, 80, 30), ">i2")
    voxels[10:, 20:50, 3:17] = 900
    mask = strip_skull(voxels, np.diag([2, 2, 5, 1.0]), threads=1)
    assert (shown[0].shape, shown[0].max()) == ((35, 40, 30), 900)
    assert np.array_equal(mask, voxels > 0)


def test_nan_and_infinity_count_as_background(shown):
    voxels = np.ones((20, 20, 20))
    voxels[0, 0, :3] = np.nan, np.inf, -np.inf
    assert np.array_equal(strip_skull(voxels, np.diag([8, 8, 8, 1.0]), threads=1), np.isfinite(voxels))


@pytest.mark.parametrize(("contrast", "millilitres"), [("t1", 1586), ("t2", 1720), ("flair", 1637)])
def test_real_heads(deepbet, real_data, contrast, millilitres):
    image = nib.load(next(real_data.glob(f"head/*/*_{contrast}.nii.gz")))
    mask = strip(image)
    assert mask.sum() * np.prod(image.header.get_zooms()) / 1000 == pytest.approx(millilitres, rel=0.02)
    if contrast == "t1":
        assert dice(strip(image.slicer[:, :, 12:15]), mask[:, :, 12:15]) > 0.97


def test_mirrored_and_permuted_storage_give_the_same_mask(deepbet, format_samples):
    left = nib.load(format_samples / "nifti/avg152T1_LR_nifti.nii.gz")
    right = nib.load(format_samples / "nifti/avg152T1_RL_nifti.nii.gz").as_reoriented(SHUFFLED)
    mask = in_ras(strip(left), left)
    assert mask.sum() * 0.008 == pytest.approx(1933, rel=0.02)
    assert np.array_equal(in_ras(strip(right), right), mask)
