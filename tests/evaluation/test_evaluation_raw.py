"""Real scans that have to be stripped or aligned before anything is scored against them."""

import nibabel as nib
import numpy as np
import pytest
from phantoms import coarse

from ptrt.evaluation.pictures import worst_cases
from ptrt.evaluation.study import evaluate_folders
from ptrt.runtime import InputError


def study(tmp_path, **images):
    for name, image in images.items():
        folder, _, kind = name.partition("_")
        (tmp_path / folder).mkdir(exist_ok=True)
        nib.save(image, tmp_path / folder / f"a_{kind}.nii.gz")
    return evaluate_folders(tmp_path / "real", [tmp_path / "gan"], threads=1)


def test_a_real_scan_on_another_grid_is_registered_onto_the_source(tmp_path):
    found = study(tmp_path, real_t1=coarse("t1"), real_t2=coarse("t2", shift_mm=7), gan_t2=coarse("t2"))
    [case] = found.cases
    assert case.scores["brain_psnr"] > 30
    assert case.notes[0].endswith("of the brain in real/a_t1.nii.gz") and "registered onto the T1" in case.notes[1]
    assert [panel.title for panel in worst_cases(found, 1, 1)["t2"][0].panels] == ["Real", "gan", "gan − real"]


def test_with_no_real_scan_on_its_grid_a_synthetic_one_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"not on the grid of real/a_t2\.nii\.gz"):
        study(tmp_path, real_t1=coarse("t1", shift_mm=3), real_t2=coarse("t2", shift_mm=7), gan_t2=coarse("t2"))


def test_what_lies_outside_the_source_s_brain_is_not_scored(tmp_path):
    t2 = coarse("t2")
    around = np.random.default_rng(0).integers(1, 900, t2.shape, np.int16)
    head = nib.Nifti1Image(np.where(t2.dataobj > 0, t2.dataobj, around), t2.affine)
    [case] = study(tmp_path, real_t1=coarse("t1"), real_t2=head, gan_t2=t2).cases
    assert case.scores["brain_psnr"] > 40
    assert case.notes[0].startswith("the real scan was raw")


def changed(image, change):
    return nib.Nifti1Image(change(image.get_fdata(dtype="f4").copy()), image.affine)


def shifted(image):
    """By 6 mm, on its own grid."""
    return changed(image, lambda voxels: np.roll(voxels, 3, 1))


def with_background(image):
    return changed(image, lambda v: np.where(v > 0, v, np.random.default_rng(0).integers(1, 40, v.shape)).astype("f4"))


@pytest.mark.parametrize(("name", "header"), [("flair", "ptrt synthetic FLAIR from T1; x"), ("flair_from_t1", "")])
def test_the_scan_that_a_result_was_made_from_guides_the_alignment(tmp_path, name, header):
    made = changed(coarse("flair"), lambda voxels: voxels + (voxels > 0))
    made.header["descrip"] = header
    real = {"real_t1": coarse("t1"), "real_t2": shifted(coarse("t2")), "real_flair": with_background(coarse("flair"))}
    [case] = study(tmp_path, **real, **{f"gan_{name}": made}).cases
    assert case.scores["brain_psnr"] > 40
    assert case.notes == ["the real scan was raw, and is scored on 100% of the brain in real/a_t1.nii.gz"]


def test_labels_that_could_follow_either_of_two_scans_are_not_used(tmp_path):
    real = {"real_t1": coarse("t1"), "real_t2": with_background(shifted(coarse("t2")))}
    [case] = study(tmp_path, **real, real_seg=shifted(coarse("seg")), gan_t2=coarse("t2")).cases
    assert case.scores["brain_psnr"] > 25 and np.isnan(case.scores["tumour_ssim"])
    assert "the labels could follow either" in case.notes[-1]


@pytest.mark.parametrize(
    ("real", "words"),
    [
        (shifted(coarse("t2")), "seems not to line up with the real scan"),
        (changed(coarse("t2"), lambda voxels: voxels * (np.arange(28) >= 14)), "the real scan is empty in 5"),
    ],
)
def test_a_stripped_real_scan_that_fits_badly_is_named(tmp_path, real, words):
    [case] = study(tmp_path, real_t2=real, gan_t2=coarse("t2")).cases
    assert any(words in note for note in case.notes)


@pytest.mark.parametrize("centre", [lambda v: (v - v[v > 0].mean()) * (v > 0), lambda v: v - v.mean()])
def test_a_z_scored_real_scan_is_refused(tmp_path, centre):
    centred = changed(coarse("t2"), centre)
    with pytest.raises(InputError, match=r"real/a_t2\.nii\.gz: is z-scored"):
        study(tmp_path, real_t1=coarse("t1"), real_t2=centred, gan_t2=coarse("t2"))


def test_a_real_scan_in_another_folder_than_the_source_is_named(tmp_path):
    for path, contrast in (("real/a_t1.nii", "t1"), ("real/later/a_t2.nii", "t2"), ("gan/a_t2.nii", "t2")):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        nib.save(coarse(contrast), tmp_path / path)
    assert "check that it is of the same visit" in study(tmp_path).cases[0].notes[0]
