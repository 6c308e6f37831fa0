"""Which file is paired with which, and what is said about the rest."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from ptrt.evaluation.pairing import method_names, pair_folders
from ptrt.runtime.core.errors import InputError

T2_HEADER = "ptrt synthetic T2 from T1; not for diagnosis"


def put(root, *names, descrip="", value=100):
    for name in names:
        path = root / f"{name}.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = nib.Nifti1Image(np.full((2, 2, 2), value, np.int16), np.eye(4))
        image.header["descrip"] = descrip
        nib.save(image, path)


def paired(root, *methods, **options):
    pairing = pair_folders(root / "real", [root / method for method in methods or ["gan"]], **options)
    pairs = {pair.synthetic.shown[:-7]: pair.real.shown[:-7] for pair in pairing.pairs}
    return pairs, [str(remark) for remark in pairing.unpaired], [str(remark) for remark in pairing.failed]


@pytest.mark.parametrize(
    ("real", "synthetic"),
    [
        ("HGG/Brats18_X_1/Brats18_X_1_t2", "Brats18_X_1_t2"),
        ("BraTS-GLI-00001-000/BraTS-GLI-00001-000-t2f", "BraTS-GLI-00001-000/BraTS-GLI-00001-000-t2f"),
        ("BraTS-GLI-00001-000/BraTS-GLI-00001-000-t1c", "BraTS-GLI-00001-000-t1c-synth"),
        ("sub-01/anat/sub-01_T2w", "sub-01/anat/sub-01_desc-synth_T2w"),
        ("sub-01/anat/sub-01_desc-brain_FLAIR", "sub-01_flair"),
        ("sub-01/ses-2/anat/sub-01_ses-2_T2w", "sub-01/ses-2/anat/sub-01_ses-2_desc-synth_T2w"),
        ("sub-01/ses-2/anat/sub-01_ses-2_T2w", "sub-01/ses-2/anat/T2w"),
        *[("A/A_t2", name) for name in ("A_t2_synth", "A_fake_T2", "A/t2", "A/t2_pred", "A/synth_t2", "A_synth/t2")],
        *[
            ("A/A_t2", name)
            for name in ("t2/A", "t1_to_t2/A", "A_t1_to_t2", "A_t2_from_flair", "A_t2_gan", "pred_A_t2")
        ],
        *[("A/A_t2", name) for name in ("A_t2_from_t1c", "A_t2_from_t1+flair", "A_t1+t1c+flair_to_t2")],
        *[("A/A_t1ce", name) for name in ("A_fake_t1ce", "A_t1c", "t1c/A", "A_t1c_from_t1+t2", "A_t1_to_t1ce")],
        ("site/A/t2", "A_t2"),
        ("site/A/visit1/t2", "A/visit1/t2"),
        ("gen_01_t2", "gen_01_t2"),
    ],
)
def test_natural_names_pair(tmp_path, real, synthetic):
    put(tmp_path / "real", real, "A/A_t1", "sub-01/ses-1/anat/sub-01_ses-1_T1w")
    put(tmp_path / "gan", synthetic)
    assert paired(tmp_path) == ({f"gan/{synthetic}": f"real/{real}"}, [], [])


@pytest.mark.parametrize(
    ("real", "synthetic"),
    [
        ("sub-01_ses-1_T2w", "sub-01_ses-2_desc-synth_T2w"),
        ("sub-01_T2w", "sub-01_ses-2_desc-synth_T2w"),
        ("case_1_t2", "case_10_t2"),
        ("A_t2", "A_followup_t2"),
        ("A/visit1/t2", "B/visit1/t2"),
        ("A_t1", "A_t1ce"),
    ],
)
def test_near_misses_are_named_and_not_paired(tmp_path, real, synthetic):
    put(tmp_path / "real", real)
    put(tmp_path / "gan", synthetic)
    pairs, (unpaired,), _ = paired(tmp_path)
    assert not pairs
    assert unpaired.startswith(f"gan/{synthetic}.nii.gz: ")


def test_a_bare_name_takes_its_contrast_from_header_option_folder_or_voxels(tmp_path):
    put(tmp_path / "real", "A_t1", "A_t2", "A_flair", "A_seg")
    put(tmp_path, "gan/A", "flair/A")
    put(tmp_path, "ours/A", "renamed/A_t1_synth", "masks/A_seg", descrip=T2_HEADER)
    put(tmp_path, "nnunet/A", value=3)
    pairs, (unpaired,), _ = paired(tmp_path, "gan", "flair", "ours", "renamed", "masks", "nnunet")
    assert list(pairs.values()) == ["real/A_flair", "real/A_t2", "real/A_t2", "real/A_seg", "real/A_seg"]
    assert "pass --contrast" in unpaired
    assert paired(tmp_path, "gan", "ours", contrast="t1")[0] == {"gan/A": "real/A_t1", "ours/A": "real/A_t2"}


@pytest.mark.parametrize(
    ("made", "real"),
    [("T2 from T1+FLAIR", "t2"), ("T1 from T1c", "t1"), ("T1c from T1+T2+FLAIR; enhancement is a guess", "t1ce")],
)
def test_the_header_names_the_target_whatever_the_sources(tmp_path, made, real):
    put(tmp_path / "real", "A_t1", "A_t1ce", "A_t2", "A_flair")
    put(tmp_path, "gan/A", descrip=f"ptrt synthetic {made}")
    assert paired(tmp_path) == ({"gan/A": f"real/A_{real}"}, [], [])


def test_nnunet_labels_pair_on_both_sides(tmp_path):
    put(tmp_path, "real/BraTS2021_00001", "gan/BraTS2021_00001", value=1)
    (pair,) = pair_folders(tmp_path / "real", [tmp_path / "gan"]).pairs
    assert (pair.subject, pair.contrast) == ("BraTS2021_00001", "seg")


def test_deviation_maps_are_passed_over(tmp_path):
    put(tmp_path / "real", "sub-01_T2w")
    names = "sub-01_desc-synth_T2w", "sub-01_desc-synth_T2w_sd", "sub-01_desc-synthsd_T2w"
    put(tmp_path / "gan", *names, descrip=T2_HEADER)
    assert paired(tmp_path) == ({"gan/sub-01_desc-synth_T2w": "real/sub-01_T2w"}, [], [])


def test_a_synthetic_scan_is_never_real(tmp_path):
    put(tmp_path / "real", "A_t2", descrip=T2_HEADER)
    put(tmp_path / "real", "derivatives/other/B_t2", "C_desc-synth_T2w", "synthetic/D_t2", "gan/E_t2")
    put(tmp_path / "real/gan", "A_t2", "B_t2", "C_t2", "D_t2")
    pairs, unpaired, _ = paired(tmp_path, "real/gan")
    assert not pairs
    assert sum("not taken as a real scan" in line for line in unpaired) == 3
    assert sum("no real scan of subject" in line for line in unpaired) == 5


def test_folders_may_coincide_or_nest(tmp_path):
    put(tmp_path / "real", "A_t1", "A_t2")
    put(tmp_path / "real", "A_t2_synth")
    assert paired(tmp_path, "real") == ({"real/A_t2_synth": "real/A_t2"}, [], [])
    put(tmp_path, "A_t1")
    assert paired(tmp_path, ".")[0] == {f"{tmp_path.name}/A_t1": "real/A_t1"}


def test_gaps_links_and_duplicates_are_named(tmp_path):
    put(tmp_path / "real", "A_t2", "B_t2", "C_t2", "new/D_t2", "old/D_t2", "E_t2", "A_t1", "B_flair")
    put(tmp_path / "gan", "A_t2", "C_t2_from_t1", "C_t2_from_flair", "D_t2", "A_flair")
    (tmp_path / "gan/A_t1.nii.gz").symlink_to(tmp_path / "real/A_t1.nii.gz")
    pairs, unpaired, failed = paired(tmp_path)
    assert pairs == {"gan/A_t2": "real/A_t2"}
    assert unpaired == [
        "gan/A_flair.nii.gz: subject A has no real flair",
        "gan/A_t1.nii.gz: is a link to the real file",
        "real/B_t2.nii.gz: gan has no t2 for this subject",
        "real/E_t2.nii.gz: gan has no t2 for this subject",
    ]
    assert [line.split(".")[0] for line in failed] == ["gan/D_t2", "gan/C_t2_from_flair", "gan/C_t2_from_t1"]


def test_method_names_are_distinct():
    assert method_names([Path("a/out"), Path("b/out"), Path("c/gan")]) == ["a/out", "b/out", "gan"]
    with pytest.raises(InputError, match="given twice"):
        method_names([Path("a"), Path("b/../a")])


@pytest.mark.parametrize("homes", [("siteA", "siteB"), ("P/baseline", "P/followup"), (".", "later"), ("a", "b/a")])
@pytest.mark.parametrize("first_has", [("t1",), ("flair",), ("t1", "t2")])
def test_namesakes_in_two_folders_are_kept_apart(tmp_path, homes, first_has):
    first, second = (Path(home, "001").as_posix() for home in homes)
    put(tmp_path / "real", *(f"{first}_{kind}" for kind in first_has), f"{second}_t1", f"{second}_t2", f"{second}_seg")
    put(tmp_path / "real", Path(homes[0], "002_t1"))
    put(tmp_path / "gan", f"{first}_t2", f"{second}_t2")
    pairs, unpaired, failed = paired(tmp_path)
    expected = [first, second] if "t2" in first_has else [second]
    assert (pairs, len(unpaired), failed) == ({f"gan/{n}_t2": f"real/{n}_t2" for n in expected}, 2 - len(expected), [])
    found = pair_folders(tmp_path / "real", [tmp_path / "gan"]).pairs
    assert {pair.subject.removeprefix("./"): len(pair.companions) for pair in found} == {
        name: name == second for name in expected
    }


def test_a_file_that_could_be_of_either_namesake_fails(tmp_path):
    put(tmp_path / "real", "siteA/001_t1", "siteB/001_t1", "siteB/001_t2")
    put(tmp_path / "gan", "001_t2")
    put(tmp_path / "deep", "run1/siteB/001_t2")
    pairs, _, failed = paired(tmp_path, "gan", "deep")
    assert pairs == {"deep/run1/siteB/001_t2": "real/siteB/001_t2"}
    assert failed == ["gan/001_t2.nii.gz: could be of siteA/001 or siteB/001; put it in subfolders like that subject's"]


@pytest.mark.parametrize(
    ("real", "synthetic"),
    [
        (["inputs/A_t1", "targets/A_t2", "labels/A_seg", "inputs/B_t2", "targets/B_t1"], "A_t2"),
        (["T1_images/A_t1", "T2_images/A_t2", "labels/A_seg"], "T1_images/A_t2"),
        (["A/MPRAGE/A_t1", "A/TSE/A_t2", "A/A_seg"], "A/A_t2"),
        (["A/A_t1", "A/A_t2", "A/orig/A_t1", "A/A_seg"], "A_t2"),
        (["s1/images/A_t1", "s1/images/A_t2", "s1/labels/A_seg", "s2/images/A_t1", "s2/labels/A_seg"], "s1/A_t2"),
    ],
)
def test_one_subject_s_scans_may_lie_in_several_folders(tmp_path, real, synthetic):
    put(tmp_path / "real", *real)
    put(tmp_path / "gan", synthetic)
    [pair] = pair_folders(tmp_path / "real", [tmp_path / "gan"]).pairs
    assert (pair.real.shown, len(pair.siblings), len(pair.companions)) == (f"real/{real[1]}.nii.gz", 1, 1)


def test_labels_that_could_be_of_either_namesake_are_named(tmp_path):
    put(tmp_path / "real", "siteA/001_t2", "siteB/001_t2", "labels/001_seg")
    put(tmp_path / "gan", "siteA/001_t2", "siteB/001_t2")
    [remark] = paired(tmp_path)[1]
    assert remark.startswith("real/labels/001_seg.nii.gz: could be of several subjects")
