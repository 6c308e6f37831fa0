"""Bringing a person's contrasts onto the first one's voxels."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from phantoms import AXIS_ORDERS, phantom
from scipy.spatial.transform import Rotation

from ptrt.runtime import InputError
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.alignment import alignment
from ptrt.runtime.imaging.brain import brain_within
from ptrt.runtime.imaging.exam import Exam

pytestmark = pytest.mark.plain_install

GEOMETRY = (88, 104, 54), (1.5, 1.5, 2)
T1, FLAIR = (phantom(contrast, 0, *GEOMETRY) for contrast in ("t1", "flair"))
CORTEX = np.concatenate([np.diag([55, 68, 48]), -np.diag([55, 68, 48])])


def exam_of(first):
    return Exam(read_scan(first), Bundle().network)


def motion(seed):
    """15 degrees about some axis, and 20 mm."""
    axis, shift = (way / np.linalg.norm(way) for way in np.random.default_rng(seed).normal(size=(2, 3)))
    return from_matvec(Rotation.from_rotvec(np.radians(15) * axis).as_matrix(), 20 * shift)


def moved(image, by):
    return nib.Nifti1Image(np.asarray(image.dataobj), by @ image.affine)


@settings(max_examples=4)
@given(seed=st.integers(0, 999), order=st.sampled_from(AXIS_ORDERS), slab=st.booleans())
def test_a_moved_scan_on_another_grid_is_put_back_within_a_millimetre(seed, order, slab):
    scan = moved(FLAIR.slicer[:, :, 14:44] if slab else FLAIR, motion(seed)).as_reoriented(order)
    member = exam_of(T1).add(read_scan(scan))
    errors = apply_affine(member.transform, CORTEX) - apply_affine(motion(seed), CORTEX)
    assert np.linalg.norm(errors, axis=1).max() < 1
    assert member.coverage == pytest.approx(0.78 if slab else 1, abs=0.05)


def test_an_aligned_scan_keeps_its_very_voxels():
    member = (exam := exam_of(T1)).add(read_scan(FLAIR))
    assert member.transform is None
    assert np.array_equal(member.brain.voxels, np.asarray(FLAIR.dataobj).T[exam.brain.box])


@pytest.mark.parametrize(("axis", "expected"), [(0, [3, 0, 0]), (2, [0, 0, 4])])
def test_a_scan_that_shares_the_grid_but_not_the_place_is_registered_and_that_repeats(axis, expected):
    shifted = read_scan(nib.Nifti1Image(np.roll(FLAIR.dataobj, 2, axis), FLAIR.affine))
    first, second = (Exam(read_scan(T1), Bundle().network, threads=threads).add(shifted) for threads in (1, 2))
    assert first.transform[:3, 3] == pytest.approx(expected, abs=0.3)
    assert np.array_equal(first.slices.planes, second.slices.planes)


@pytest.mark.parametrize("contrast", ["t2", "flair"])
def test_registration_never_leaves_real_scans_worse_aligned_than_it_found_them(contrast, real_data):
    for name in ("BraTS2021_00000", "BraTS2021_00011"):
        t1, other = (nib.load(real_data / f"val/{name}/{name}_{kind}.nii.gz") for kind in ("t1", contrast))
        exam = exam_of(t1)
        before = alignment(exam.members[0].slices, exam.grid.slices(brain_within(read_scan(other), exam.brain)), 1)
        assert exam.add(read_scan(moved(other, motion(2)))).fit.agreement > 0.9 * before.agreement


def test_another_person_is_refused_on_one_grid_and_on_two(real_data):
    first, other = (real_data / f"val/{name}/{name}" for name in ("BraTS2021_00000", "BraTS2021_00002"))
    exam, stranger = exam_of(f"{first}_t1.nii.gz"), nib.load(f"{other}_t2.nii.gz")
    for scan in (stranger, moved(stranger.slicer[:, :, ::2], motion(0))):
        with pytest.raises(InputError, match="one person"):
            exam.add(read_scan(scan))


def test_motion_costs_a_real_scan_under_0_4_db(synthesizer, real_data):
    from scipy import ndimage

    t1, t2, flair = (
        nib.load(real_data / f"val/BraTS2021_00000/BraTS2021_00000_{k}.nii.gz") for k in ("t1", "t2", "flair")
    )
    centre = from_matvec(np.eye(3), apply_affine(t1.affine, [120, 125, 75]))
    grid = centre @ from_matvec(np.diag([0.9, 0.9, 1.2]), [-105, -120, -100])
    to_voxels = np.linalg.inv(centre @ motion(1) @ np.linalg.inv(centre) @ flair.affine) @ grid
    values, inside = (
        ndimage.affine_transform(volume, to_voxels, output_shape=(234, 266, 166), order=order)
        for volume, order in ((flair.get_fdata(dtype="f4"), 2), (flair.get_fdata(dtype="f4"), 0))
    )
    real = t2.get_fdata()

    def decibels(other):
        made = synthesizer.run(t1, others={"flair": other}, target="t2").image.get_fdata()
        return compare(real, made * (made * real).sum() / (made**2).sum(), real > 0).decibels

    assert decibels(nib.Nifti1Image(values.clip(min=1) * (inside > 0), grid)) > decibels(flair) - 0.4
