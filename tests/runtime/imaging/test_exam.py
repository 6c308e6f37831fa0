"""Bringing a person's contrasts onto the first one's voxels."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from phantoms import AXIS_ORDERS, coarse, phantom
from scipy import ndimage
from scipy.spatial.transform import Rotation

from ptrt.runtime import InputError
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.exams import read_real_exam
from ptrt.runtime.catalogue.subjects import Subject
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


@pytest.mark.parametrize("scan", [FLAIR, FLAIR.slicer[3:, :-2].as_reoriented(AXIS_ORDERS[13])], ids=["whole", "crop"])
def test_an_aligned_scan_keeps_its_very_voxels(scan):
    member = (exam := exam_of(T1)).add(read_scan(scan))
    assert member.transform is None
    assert np.array_equal(member.brain.voxels, np.asarray(FLAIR.dataobj).T[exam.brain.box])


@pytest.mark.parametrize(("axis", "expected"), [(0, [3, 0, 0]), (2, [0, 0, 4])])
def test_a_scan_that_shares_the_grid_but_not_the_place_is_registered_and_that_repeats(axis, expected):
    shifted = read_scan(nib.Nifti1Image(np.roll(FLAIR.dataobj, 2, axis), FLAIR.affine))
    first, second = (Exam(read_scan(T1), Bundle().network, threads=threads).add(shifted) for threads in (1, 2))
    assert first.transform[:3, 3] == pytest.approx(expected, abs=0.3)
    assert np.array_equal(first.slices.planes, second.slices.planes)


@pytest.mark.parametrize("axis", range(3))
def test_a_patient_who_turned_by_three_degrees_on_one_grid_is_registered(axis):
    turn = from_matvec(Rotation.from_rotvec(np.radians(3) * np.eye(3)[axis]).as_matrix())
    to_voxels = np.linalg.inv(turn @ FLAIR.affine) @ FLAIR.affine
    turned = nib.Nifti1Image(ndimage.affine_transform(FLAIR.get_fdata(), to_voxels, order=1), FLAIR.affine)
    errors = apply_affine(exam_of(T1).add(read_scan(turned)).transform, CORTEX) - apply_affine(turn, CORTEX)
    assert np.linalg.norm(errors, axis=1).max() < 1


def test_rounding_in_a_header_does_not_change_the_registration():
    scans = (moved(coarse("flair"), motion(3) @ np.diag([1 + error, 1, 1 - error, 1])) for error in (0, 2e-7))
    assert np.array_equal(*(exam_of(coarse("t1")).add(read_scan(scan)).transform for scan in scans))


@pytest.mark.parametrize(
    ("scan", "cause"),
    [
        (coarse("flair", seed=1), "one person"),
        (nib.Nifti1Image(coarse("flair").dataobj[::-1], coarse("flair").affine), "only when mirrored"),
        (coarse("flair", shift_mm=5).slicer[:, :, 13:16], r"covers only 1\d% of the first scan's brain"),
    ],
    ids=["stranger", "mirrored", "sliver"],
)
def test_a_refusal_names_its_cause(scan, cause):
    with pytest.raises(InputError, match=cause):
        exam_of(coarse("t1")).add(read_scan(scan))


@pytest.mark.parametrize("shift_mm", [0, 5])
def test_two_slabs_make_a_whole_brain_where_the_grid_has_room(shift_mm):
    t1, upper = coarse("t1"), coarse("flair", shift_mm=shift_mm).slicer[:, :, 8:]
    exam = exam_of(nib.Nifti1Image(t1.get_fdata() * (np.arange(28) < 18), t1.affine))
    exam.add(read_scan(upper))
    assert exam.brain.millilitres == pytest.approx(exam_of(t1).brain.millilitres, rel=0.02)
    assert [member.coverage for member in exam.members] == pytest.approx([0.73, 0.82], abs=0.03)


def test_real_contrasts_lie_on_the_grid_that_holds_the_brain(tmp_path):
    subject = Subject("a", {contrast: tmp_path / f"{contrast}.nii" for contrast in ("t1", "t2")})
    nib.save(coarse("t1").slicer[:, :, :18], subject.scans["t1"])
    nib.save(coarse("t2"), subject.scans["t2"])
    exam = read_real_exam(subject, Bundle().network)
    assert np.array_equal(exam.stripped("t2").voxels, coarse("t2").dataobj)
    assert exam.members["t1"].coverage == pytest.approx(0.73, abs=0.03)
    assert list(read_real_exam(subject, Bundle().network, onto="t1").moves()) == [
        "the T1's grid holds only 75% of the brain in the T2"
    ]


def test_another_person_s_raw_head_is_refused(real_data):
    first, other = (real_data / f"heads/MS-long-patient{n}-study1/MS-long-patient{n}-study1" for n in ("01", "03"))
    with pytest.raises(InputError, match="one person"):
        exam_of(f"{first}_t1.nii.gz").add(read_scan(f"{other}_t2.nii.gz"))


@pytest.mark.parametrize("contrast", ["t2", "flair"])
def test_registration_never_leaves_real_scans_worse_aligned_than_it_found_them(contrast, real_data):
    for name in ("BraTS2021_00000", "BraTS2021_00011"):
        t1, other = (nib.load(real_data / f"val/{name}/{name}_{kind}.nii.gz") for kind in ("t1", contrast))
        exam = exam_of(t1)
        before = alignment(exam.members[0].slices, exam.grid.slices(brain_within(read_scan(other), exam.brain)), 1)
        assert exam.add(read_scan(moved(other, motion(2)))).fit.agreement > 0.9 * before.agreement


def test_motion_costs_a_real_scan_under_0_4_db(synthesizer, real_data):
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


def test_a_borrowed_mask_moves_with_the_scan_that_it_was_drawn_on():
    def head(image, shift):
        voxels = image.get_fdata()
        margin = np.random.default_rng(0).uniform(20, 60, voxels.shape) * ndimage.binary_dilation(voxels, iterations=4)
        return read_scan(nib.Nifti1Image(np.roll(np.where(voxels > 0, voxels, margin), shift, 0), image.affine))

    brain = T1.get_fdata() > 0
    mask = read_scan(nib.Nifti1Image(np.roll(brain, 2, 0).astype("u1"), T1.affine), "the FLAIR's mask")
    exam = Exam(head(T1, 0), Bundle().network, mask)
    assert exam.add(head(FLAIR, 2), mask).moved_mm == pytest.approx(3, abs=0.5)
    found = np.zeros(brain.shape[::-1], bool)
    found[exam.brain.box] = exam.brain.mask
    assert (found != brain.T).sum() < 0.01 * brain.sum()
