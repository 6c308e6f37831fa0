"""Whose scans are whose."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import TINY, lay_out

from ptrt.runtime import InputError
from ptrt.runtime.catalogue.patients import patient_of
from ptrt.runtime.catalogue.sessions import read_catalogue
from ptrt.runtime.catalogue.subjects import find_subjects
from ptrt.runtime.formats.nifti_writing import image_like
from ptrt.runtime.formats.volumes import read_scan

ALL = "flair t1 t2"


def sessions(root):
    found = read_catalogue(root).sessions
    return {str(session): " ".join(sorted(scan.contrast or "?" for scan in session.scans)) for session in found}


def unused(root):
    return {entry.path.as_posix().removesuffix(".nii.gz"): why for entry, why in read_catalogue(root).unused}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("A_T1 A_T2 A_T2_FLAIR B_T2_FLAIR", {"A": ALL, "B": "flair"}),
        ("P1/raw_bet/t1_bet_raw P1/raw_bet/t2_bet_raw P1/raw_bet/fla_bet_raw", {"P1/raw_bet": ALL}),
        ("A/A_t1c_bet_normalized A/A_t1_bet_normalized", {"A": "t1 t1c"}),
        ("P/5_t1_mprage_sag_p2_iso P/7_t2_tse_tra_512 P/9_t2_tirm_tra_dark-fluid P/11_ep2d_adc", {"P": ALL}),
        ("A_Sag_MPRAGE_20200101120000_5 A_Ax_T2_FLAIR_20200101120000_7 A_Ax_T2_20210101120000_7",
         {"A_20200101120000": "flair t1", "A_20210101120000": "t2"}),
        ("P/5_t1_mprage/x1 P/7_t2_tse/x2", {"P": "t1 t2"}),
        ("A_t1_5 A_t2_7 B_t1_5", {"A": "t1 t2", "B_5": "t1"}),
        ("01_t1_mprage_foo 01_t2_tse_bar 02_t1_mprage_foo 02_flair", {"01": "t1 t2", "02": "flair t1"}),
        ("01_t1 02_t2", {"01": "t1", "02": "t2"}),
        ("t1_ann t2_ann t1_bob flair_eve", {"ann": "t1 t2", "bob": "t1", "eve": "flair"}),
        ("t1_ann t2_bob", {"ann": "t1", "bob": "t2"}),
        ("A_t1_visit1 A_t2_visit2", {"A_visit1": "t1", "A_visit2": "t2"}),
        ("P_T1_t1 P_T1_t2 P_T1_flair P_T2_t1 P_T2_flair", {"P_T1": ALL, "P_T2": "flair t1"}),
        ("P/T1/t1 P/T1/flair P/T2/t2 P/T2/flair", {"P/T1": "flair t1", "P/T2": "flair t2"}),
        ("t1/A t2/A t1ce/A t2/B", {"A": "t1 t1c t2", "B": "t2"}),
        ("x/A_t1 y/A_t2", {"x/A": "t1", "y/A": "t2"}),
        ("sub-1_acq-x_T1w sub-1_ce-gad_T1w sub-1_T2w sub-1_ses-2_T2w", {"sub-1": "t1 t1c t2", "sub-1_ses-2": "t2"}),
        ("A/A_301_T1W_3D A/A_401_T2W_TSE A/A_501_FLAIR A/A_601_T1W_3D", {"A": "flair t1 t1 t2"}),
        ("A_301_T1W_3D A_401_T2W_TSE B_301_T1W_3D B_501_FLAIR", {"A": "t1 t2", "B": "flair t1"}),
        ("c_001_t1_se c_002_t2_tse", {"c_001": "t1", "c_002": "t2"}),
        ("c/c_101_t1_se c/c_101_t2_tse c/c_201_flair", {"c/c_101": "t1 t2", "c/c_201": "flair"}),
        ("A/Ax_PD_T2_FSE_5 A/Sag_T1_SE_2 A/Ax_FLAIR_4", {"A": ALL}),
        ("A/Brain_T2W_TSE A/Brain_3D_FLAIR_SHC A/Head_sT1W_3D", {"A": ALL}),
        ("P_pre_T1 P_post_T1 P_T2 P_FLAIR", {"P": "flair t1 t1c t2"}),
        ("P/pre_t1 P/post_t1", {"P": "t1 t1c"}),
        ("P/pre_t1 P/pre_t2 P/post_t1 P/post_t2", {"P/pre": "t1 t2", "P/post": "t1 t2"}),
        ("A_20200506_101112_t1 A_20200506_101803_t2 A_20210506_101803_t2",
         {"A_20200506": "t1 t2", "A_20210506_101803": "t2"}),
        ("A_20200506_1011_t1 A_20200506_1011_t2 A_20200506_1500_flair",
         {"A_20200506_1011": "t1 t2", "A_20200506_1500": "flair"}),
        ("A/A_MR_T1/image A/A_MR_T2/image A/A_MR_Flair/image B/B_MR_T2/image", {"A/A_MR": ALL, "B/B_MR": "t2"}),
        ("A/T1/NIFTI/A_T1 A/T2/NIFTI/A_T2", {"A": "t1 t2"}),
        ("A/scans/5-t1_se/resources/NIFTI/files/x A/scans/6-t2_tse/resources/NIFTI/files/y", {"A/scans": "t1 t2"}),
        ("A/t1_se/2020-05-06_10_11_12.0/I1/A_t1 A/t2_tse/2020-05-06_10_21_12.0/I2/A_t2 "
         "A/t2_tse/2021-05-06_10_11_12.0/I3/A_t2",
         {"A/A_2020-05-06": "t1 t2", "A/A_2021-05-06": "t2"}),
        ("t1/A/image t2/A/image t2/B/image", {"image_A": "t1 t2", "image_B": "t2"}),
        ("scan_0000 scan_0001 pair_t1.hdr", {"scan_0000": "?", "scan_0001": "?", "pair": "t1"}),
    ],
)  # fmt: skip
def test_layouts(tmp_path, names, expected):
    assert sessions(lay_out(tmp_path, names)) == expected


SPELLINGS = [
    ("{0}/{0}_t1", "{0}/{0}_t2", "{0}/{0}_flair"),
    ("{0}_T1_MPRAGE", "{0}_Ax_T2", "{0}_T2_FLAIR"),
    ("{0}/3_t1_mprage", "{0}/4_t2_tse", "{0}/8_flair"),
    ("t1/{0}", "t2/{0}", "flair/{0}"),
    ("{0}-t1n", "{0}-t2w", "{0}-t2f"),
    ("{0}_t1_bet", "{0}_t2_bet", "{0}_fla_bet"),
]


@given(
    st.sampled_from(SPELLINGS),
    st.dictionaries(st.from_regex(r"(case|P-)[0-9]{1,3}", fullmatch=True), st.sets(st.integers(0, 2), min_size=1)),
)
def test_no_subject_is_split_or_joined_with_another(tmp_path_factory, spelling, cohort):
    names = " ".join(spelling[kind].format(name) for name, kinds in cohort.items() for kind in kinds)
    found = read_catalogue(lay_out(tmp_path_factory.mktemp("cohort"), names)).sessions
    expected = [sorted(f"{spelling[kind].format(name)}.nii.gz" for kind in kinds) for name, kinds in cohort.items()]
    assert sorted(sorted(scan.path.as_posix() for scan in session.scans) for session in found) == sorted(expected)


def test_nnunet(tmp_path):
    lay_out(tmp_path, "imagesTr/c_1_0000 imagesTr/c_1_0001 imagesTr/c_2_0000 imagesTr/c_2_0001 labelsTr/c_1")
    assert sessions(tmp_path) == sessions(tmp_path / "imagesTr") == {}
    assert "no dataset.json" in unused(tmp_path)["imagesTr/c_1_0000"]
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T1", "1": "FLAIR"}}))
    assert sessions(tmp_path / "imagesTr") == {"c_1": "flair t1", "c_2": "flair t1"}
    assert [(one.name, sorted(one.scans)) for one in find_subjects(tmp_path)] == [
        ("c_1", ["flair", "seg", "t1"]),
        ("c_2", ["flair", "t1"]),
    ]


def test_every_other_image_is_named_with_its_reason(tmp_path):
    lay_out(tmp_path, "A/A_t2", image_like(TINY, TINY.get_fdata(), "T2 from T1"))
    lay_out(
        tmp_path,
        "A/A_t1 A/A_t1_bet A/A_seg A/A_adc A/A_x A/._A_flair A/A_flair_synth A/W39_Segm A/A_flair.mnc A/notes.txt "
        "B_t2+orig.HEAD B_t2+orig.BRIK synthetic/E_t1 derivatives/F_t1 .trash/G_t1 masks/H",
    )
    assert sessions(tmp_path) == {"A": "t1", "B": ""}
    assert unused(tmp_path) == {
        **dict.fromkeys(["A/A_t2", "A/A_flair_synth", "synthetic/E_t1"], "synthetic"),
        **dict.fromkeys(["A/A_seg", "A/W39_Segm", "masks/H"], "a mask or label map"),
        "A/A_adc": "a diffusion scan, by its name",
        "A/A_t1_bet": "its subject has a T1 with a plainer name",
        "A/A_x": "nothing says which contrast it is, and its subject's other scans are named",
        "A/A_flair.mnc": "ptrt does not read MINC; convert it to .nii.gz",
        "B_t2+orig.HEAD": "ptrt does not read AFNI; convert it to .nii.gz",
    }


@pytest.mark.parametrize(
    ("places", "patient"),
    [
        ("sub-01_ses-a sub-01_ses-b_space-MNI sub-01/ses-c/anat/", "sub-01"),
        ("BraTS-GLI-00001-000 BraTS-GLI-00001-001", "BraTS-GLI-00001"),
        ("Brats18_2013_11_1 BraTS19_2013_11_1", "BraTS_2013_11"),
        ("MS-long-patient01-study1 MS-long-patient01-study2", "MS-long-patient01"),
        ("P7_baseline P7_followup P7_2020-03-01 P7/visit2/ P7/visit3 P7/raw_bet/", "P7"),
        ("BraTS2021_00005", "BraTS2021_00005"),
        ("our_study_001", "our_study_001"),
    ],
)
def test_the_sessions_of_one_person_share_a_patient(places, patient):
    split = (place.rpartition("/") for place in places.split())
    assert {patient_of(Path(folder), name) for folder, _, name in split} == {patient}


def test_subjects_for_training(tmp_path):
    lay_out(
        tmp_path, "x/A_t1 x/A_t1ce x/A_t1_brain_mask labels/A_seg B/t2 C/v1/t1 D/v1/t1 sub-1_run-1_T1w sub-1_run-2_T1w"
    )
    assert [(one.name, one.patient, sorted(one.scans)) for one in find_subjects(tmp_path)] == [
        ("A", "A", ["seg", "t1", "t1c"]),
        ("B", "B", ["t2"]),
        ("C/v1", "C", ["t1"]),
        ("D/v1", "D", ["t1"]),
        ("sub-1_run-1", "sub-1", ["t1"]),
        ("sub-1_run-2", "sub-1", ["t1"]),
    ]
    with pytest.raises(InputError, match="is also the t1 of subject A"):
        find_subjects(lay_out(tmp_path, "y/A_t1"))


@pytest.fixture
def exams(tmp_path):
    pytest.importorskip("pydicom")
    from dicom_series import classic_slices, oblique_noise, save_slices

    for folder, name, study, description in [
        ("a/s1", "{}.dcm", "1.1", "t1_mprage"),
        ("a/s2", "{}.dcm", "1.1", "Ax T2 FLAIR"),
        ("a/s3", "{}.dcm", "1.1", "localizer"),
        ("b", "A{}", "1.2", "T1 +C"),
        ("b", "B{}", "1.2", "t2_tse"),
    ]:
        slices = classic_slices(
            oblique_noise(shape=(4, 5, 3)), StudyInstanceUID=study, SeriesDescription=description, EchoTime=None
        )
        save_slices(slices, tmp_path / folder, name)
    return tmp_path


def test_dicom_series_are_grouped_by_study_and_patient(exams):
    assert sessions(exams) == {"a": "flair t1", "b": "t1c t2"}
    assert unused(exams) == {"a/s3": "a localiser, by its series description"}
    first, second = find_subjects(exams)
    assert (first.patient, second.patient) == ("a", "a")
    assert read_scan(first.scans["flair"]).voxels.shape == (4, 5, 3)
    (exams / "b/B3").write_bytes(b"")
    with pytest.raises(InputError, match=r"B3: .*truncated"):
        read_catalogue(exams).sessions[1].scans[1].grid(exams)


def test_dicom_is_named_when_it_cannot_be_read(exams, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert list(unused(exams)) == ["a/s1", "a/s2", "a/s3", "b"]
    assert ".[dicom]" in unused(exams)["b"]
