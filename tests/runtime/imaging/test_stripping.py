"""Heads are stripped, dirty brains are cleaned, clean ones are left alone, and the rest is refused."""

import shutil
import subprocess
import sys
import zlib

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from phantoms import AXIS_ORDERS, phantom
from scipy import ndimage

from ptrt.benchmarks.demo import demo_brain
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.core.errors import AccuracyError, BundleError, InputError
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging import cells
from ptrt.runtime.imaging.brain import brain_within, find_brain
from ptrt.runtime.imaging.extractor import networks
from ptrt.runtime.imaging.extractor.inputs import POSES
from ptrt.runtime.imaging.geometry import axial_view
from ptrt.runtime.imaging.wrapping import check_not_wrapped

AFFINE = np.diag([2, 2, 2, 1.0])


def scan(voxels, affine=AFFINE):
    return read_scan(nib.Nifti1Image(voxels, affine, dtype=voxels.dtype))


def found(given, mask=None):
    """The brain's mask as a RAS array, and whether the extractor drew it."""
    brain = find_brain(given, mask)
    whole = np.zeros(axial_view(given.voxels, given.affine).shape, bool)
    whole[brain.box] = brain.mask
    return whole.T, brain.stripped


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture(scope="module")
def brain():
    """The demo's template at 2 mm, with room around it."""
    pytest.importorskip("nilearn")
    voxels = np.pad(np.asarray(nib.load(demo_brain()).dataobj)[::2, ::2, ::2], 6).astype(np.float32)
    return np.maximum(voxels / np.median(voxels[voxels > 0]), 0.01) * ndimage.binary_fill_holes(voxels > 0)


@pytest.fixture(scope="module")
def outside_mm(brain):
    return ndimage.distance_transform_edt(brain == 0, 2)


def noise(brain, level):
    return (level * np.hypot(*np.random.default_rng(0).standard_normal((2, *brain.shape)))).astype(np.float32)


def rim(brain, outside_mm):
    bright = np.random.default_rng(0).normal(1.8, 0.2, brain.shape).astype(np.float32)
    return np.where((outside_mm > 0) & (outside_mm <= 4), bright, brain)


@pytest.fixture(scope="module")
def head(brain, outside_mm):
    layers = np.select([outside_mm <= mm for mm in (0, 4, 6, 8, 14)], [0, 0.08, 0.6, 0.08, 1.5])
    return (brain + layers + noise(brain, 0.02)).astype(np.float32)


def test_a_head_is_stripped(head, brain, outside_mm):
    mask, stripped = found(scan(head))
    assert stripped
    assert dice(mask, brain > 0) > 0.97
    assert not mask[outside_mm > 8].any()


@settings(max_examples=4)
@given(st.sampled_from(AXIS_ORDERS), st.sampled_from([1e-6, 1, 1e5]), st.sampled_from([0, -3, 10]))
def test_storage_gain_and_offset_do_not_move_the_outline(head, order, gain, offset):
    stored = nib.Nifti1Image((head + offset) * np.float32(gain), AFFINE).as_reoriented(order)
    assert dice(found(read_scan(stored))[0], found(scan(head))[0]) > 0.999


@settings(max_examples=12)
@given(st.integers(0, 2), st.floats(0.35, 0.55), st.integers(7, 25))
def test_a_slab_of_a_head_is_stripped_and_one_of_a_brain_is_kept(head, brain, axis, place, slices):
    first = int(place * head.shape[axis])
    slab = (*[slice(None)] * axis, slice(first, first + slices + 10 * (axis < 2)))
    mask, stripped = found(scan(head[slab]))
    assert stripped
    assert dice(mask, brain[slab] > 0) > 0.95
    mask, stripped = found(scan(brain[slab]))
    assert not stripped
    assert np.array_equal(mask, brain[slab] > 0)


@settings(max_examples=16)
@given(st.sampled_from(["t1", "t1c", "t2", "flair"]), st.integers(0, 99), st.sampled_from([2, 4, 6]))
def test_a_clean_phantom_keeps_its_own_mask(contrast, seed, slice_mm):
    image = phantom(contrast, seed, (66, 78, 120 // slice_mm), (2, 2, slice_mm))
    mask, stripped = found(read_scan(image))
    assert not stripped
    assert np.array_equal(mask, image.get_fdata() > 0)


@pytest.mark.parametrize("dirt", [0.02, 0.05, 0.1, "rim"])
def test_a_dirty_brain_gives_the_clean_one_s_image(dirt, brain, outside_mm, synthesizer):
    dirty = rim(brain, outside_mm) if dirt == "rim" else np.where(brain > 0, brain, noise(brain, dirt))
    expected, made = (synthesizer.run(nib.Nifti1Image(voxels, AFFINE), source="t1") for voxels in (brain, dirty))
    expected, made = expected.image.get_fdata(), made.image.get_fdata()
    assert dice(made > 0, expected > 0) > 0.99
    assert compare(expected, made, (made > 0) & (expected > 0)).decibels > (32 if dirt == "rim" else 35)


@pytest.mark.parametrize(("mm", "from_x"), [(2, 0), (8, 65)], ids=["thin rim", "piece"])
def test_a_little_bright_skull_is_taken_off(mm, from_x, brain, outside_mm):
    skull = (outside_mm > 0) & (outside_mm <= mm) & (np.arange(len(brain)) >= from_x)[:, None, None]
    mask, stripped = found(scan(np.where(skull, np.random.default_rng(0).normal(1.8, 0.15, brain.shape), brain)))
    assert stripped
    assert mask[skull].mean() < 0.1
    assert mask[brain > 0].mean() > 0.99


def test_a_loosely_stripped_head_is_stripped_again(real_data):
    stem = real_data / "heads/MS-long-patient01-study1/MS-long-patient01-study1_t1"
    head, label = nib.load(f"{stem}.nii.gz"), nib.load(f"{stem}_brain_mask.nii.gz").get_fdata() > 0
    loose = head.get_fdata() * (ndimage.distance_transform_edt(~label, head.header.get_zooms()) <= 4)
    assert found(scan(loose, head.affine))[0].sum() == pytest.approx(label.sum(), rel=0.03)


def test_a_nan_or_an_extreme_voxel_does_not_move_the_outline(head):
    broken = head.copy()
    broken[50, 60, 50:54] = np.nan, np.inf, -np.inf, 1e30
    assert dice(found(scan(broken))[0], found(scan(head))[0]) > 0.999


@pytest.mark.parametrize("pose", POSES[1:], ids=str)
def test_a_header_that_contradicts_the_anatomy_is_refused(pose, brain, head):
    axes, up, front = pose
    for voxels in (brain, head) if axes == (0, 1, 2) else (brain,):
        with pytest.raises(InputError, match="the anatomy contradicts the header"):
            find_brain(scan(voxels.T[::up, ::front].transpose(axes).T))


@pytest.mark.parametrize("contrast", ["t1", "t2", "flair"])
def test_a_flipped_head_from_another_scanner_is_refused(contrast, real_data):
    head = nib.load(real_data / f"head/TCGA-FG-6692/TCGA-FG-6692_{contrast}.nii.gz")
    for flip in (np.s_[:, ::-1], np.s_[..., ::-1]):
        with pytest.raises(InputError, match="the anatomy contradicts the header"):
            find_brain(scan(head.get_fdata(dtype="f4")[flip], head.affine))


def test_the_refusal_says_which_way_the_head_lies(brain):
    with pytest.raises(InputError, match="top of the head points down and the face forward"):
        find_brain(scan(brain[..., ::-1]))


@pytest.mark.parametrize(("axes", "degrees"), [((1, 2), 30), ((1, 2), -30), ((0, 1), 25), ((0, 2), 25)])
def test_a_tilted_or_mirrored_brain_passes(axes, degrees, brain):
    tilted = ndimage.rotate(brain[::-1], degrees, axes, order=0)
    assert not found(scan(tilted))[1]


@pytest.mark.parametrize("percentile", [50, 97, 99.95])
def test_unsigned_values_stored_as_signed_are_refused(percentile):
    clean = phantom("flair")
    voxels = clean.get_fdata()
    wrapped = (voxels * 32768 / np.percentile(voxels[voxels > 0], percentile)).astype(np.int32).astype(np.int16)
    for stored in (wrapped, wrapped * np.float32(0.013)):
        with pytest.raises(InputError, match="wrap round, as when unsigned values were stored as signed"):
            find_brain(scan(stored, clean.affine))
    with pytest.raises(InputError, match="wrap round"):
        brain_within(scan(wrapped, clean.affine), find_brain(read_scan(clean)))


@pytest.mark.parametrize(("gain", "offset"), [(1, -300), (80, 0)])
def test_values_outside_the_unsigned_range_are_refused(gain, offset):
    voxels = np.asarray(phantom("t1").dataobj).astype(np.int32)
    with pytest.raises(InputError, match="wrap round"):
        check_not_wrapped(scan(((voxels * gain + offset) * (voxels > 0)).astype(np.uint16)))


@pytest.mark.parametrize(("bits", "slope"), [(8, 1), (12, 1), (12, 0.37), (16, 0.013)])
def test_too_few_bits_are_refused_and_clipping_is_not(bits, slope):
    voxels = phantom("t1", 0, (66, 78, 20), (2, 2, 6)).get_fdata()
    stored = (voxels * 2**bits / np.percentile(voxels[voxels > 0], 97)).astype(int)
    with pytest.raises(InputError, match="wrap round"):
        check_not_wrapped(scan((stored % 2**bits * slope).astype("f4")))
    check_not_wrapped(scan((stored.clip(max=2**bits - 1) * slope).astype("f4")))


@settings(max_examples=10)
@given(st.sampled_from(["t1", "t2", "flair"]), st.integers(0, 9), st.sampled_from([0, -32768]), st.booleans())
def test_using_all_sixteen_bits_is_no_fault(contrast, seed, lowest, noisy):
    voxels = phantom(contrast, seed, (66, 78, 20), (2, 2, 6)).get_fdata()
    voxels += noise(voxels, 20 * noisy)
    check_not_wrapped(scan((voxels / voxels.max() * 65535 + lowest).astype("i2" if lowest else "u2")))


def test_another_person_s_mask_is_refused(brain, head):
    own = brain > 0
    centre, stretch = np.array(own.shape) / 2, np.array([1.08, 0.92, 1])
    other = ndimage.affine_transform(own.astype("u1"), np.diag(stretch), centre * (1 - stretch) + [0, 2, 2], order=0)
    for voxels in (brain, head):
        with pytest.raises(InputError, match=r"does not fit .* leaves out [\d.]+% of the brain and adds"):
            find_brain(scan(voxels), scan(other))


def test_a_tight_loose_or_partial_mask_is_used_as_given(brain, head):
    own = brain > 0
    half = own & (np.arange(len(own)) < len(own) // 2)[:, None, None]
    for mask in (own, ndimage.binary_erosion(own, iterations=2), ndimage.binary_dilation(own, iterations=2), half):
        assert np.array_equal(found(scan(head), scan(mask.astype("u1")))[0], mask)
        assert np.array_equal(found(scan(brain), scan(mask.astype("u1")))[0], mask & own)


def test_noise_and_a_tiny_head_in_a_body_show_no_brain(head):
    random = np.random.default_rng(0)
    organs = ndimage.gaussian_filter(random.standard_normal(head.shape), 4)
    body = np.take([0.2, 1.4, 0.6, 0.1, 1.0], np.digitize(organs / organs.std(), [-1, -0.3, 0.3, 1])) + noise(
        head, 0.05
    )
    small = head[::2, ::2, ::2]
    place = tuple(slice(20, 20 + side) for side in small.shape)
    body[place] = np.where(small > 0.07, small, body[place])
    for voxels in (noise(head, 1), body):
        with pytest.raises(InputError, match=r"shows no adult brain.*--mask"):
            find_brain(scan(voxels))


@pytest.mark.parametrize("name", ["surveyor", "outliner", "compass"])
def test_a_damaged_or_miscomputed_network_is_never_used(name, head, tmp_path, monkeypatch):
    folder = shutil.copytree(networks.SHIPPED, tmp_path / "extractor")
    monkeypatch.setattr(networks, "SHIPPED", folder)
    graph = (folder / f"{name}.onnx").read_bytes()
    (folder / f"{name}.onnx").write_bytes(graph[:-9] + bytes(9))
    with pytest.raises(BundleError, match=rf"{name}.onnx: the brain extractor is damaged"):
        find_brain(scan(head))
    (folder / f"{name}.onnx").write_bytes(graph)
    with np.load(folder / f"{name}.npz") as probe:
        answers = probe["answers"]
    np.savez(folder / f"{name}.npz", answers=answers + 0.1, crc32=zlib.crc32(graph))
    with pytest.raises(AccuracyError, match="probe wrong"):
        find_brain(scan(head))


def test_stripping_needs_neither_pytorch_nor_scipy(head, tmp_path):
    nib.save(nib.Nifti1Image(head, AFFINE), tmp_path / "head.nii")
    code = (
        "import sys; sys.modules.update(torch=None, scipy=None, deepbet=None, onnx=None)\n"
        "from ptrt.runtime.formats.volumes import read_scan\n"
        "from ptrt.runtime.imaging.brain import find_brain\n"
        "print(find_brain(read_scan('head.nii')).stripped)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("True\n", "")


@given(arrays(bool, (5, 6, 7)), st.floats(0.01, 1))
def test_large_parts_agree_with_scipy(mask, share):
    labels = ndimage.label(mask)[0]
    sizes = np.bincount(labels[mask], minlength=1)
    assert np.array_equal(cells.large_parts(mask, share), mask & (sizes >= share * sizes.max())[labels])


@pytest.mark.parametrize("contrast", ["t1", "t2", "flair"])
def test_a_held_out_patient(contrast, real_data):
    stem = real_data / f"heads/MS-long-patient04-study1/MS-long-patient04-study1_{contrast}"
    head, label = read_scan(f"{stem}.nii.gz"), read_scan(f"{stem}_brain_mask.nii.gz")
    assert dice(found(head)[0], axial_view(label.voxels, label.affine).T > 0) >= 0.96
    assert not found(head, label)[1]


@pytest.mark.parametrize("contrast", ["t1", "t2", "flair"])
def test_slabs_of_a_head_from_another_scanner(contrast, real_data):
    head = nib.load(real_data / f"head/TCGA-FG-6692/TCGA-FG-6692_{contrast}.nii.gz")
    whole = found(read_scan(head))[0][::-1]
    for slab in (np.s_[..., 4:8], np.s_[..., 12:15], np.s_[..., 17:21], np.s_[:, 70:160], np.s_[80:125]):
        mask, stripped = found(read_scan(head.slicer[slab]))
        assert stripped
        assert dice(mask[::-1], whole[slab]) > 0.88


@pytest.mark.parametrize("name", ["fetal_T2w", "spine_T2w"])
def test_other_anatomy_is_refused(name, real_data):
    with pytest.raises(InputError, match="shows no adult brain"):
        find_brain(read_scan(real_data / f"other/{name}.nii.gz"))


def test_mirrored_storage_gives_the_same_mask(format_samples):
    left, right = (read_scan(format_samples / f"nifti/avg152T1_{way}_nifti.nii.gz") for way in ("LR", "RL"))
    assert np.array_equal(found(left)[0], found(right)[0])


@pytest.mark.parametrize("name", ["BraTS-SSA-00096-000_t2", "Brats18_2013_20_1_flair", "BraTS-SSA-00068-000_t1"])
def test_hydrocephalus_half_a_brain_and_a_steep_tilt_keep_their_masks(name, real_data):
    assert not find_brain(read_scan(next(real_data.glob(f"train/*/{name}.nii.gz")))).stripped
