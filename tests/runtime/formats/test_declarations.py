"""What names, folders, sidecars and DICOM tags are taken to say."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptrt.runtime import InputError
from ptrt.runtime.formats.declarations import declared
from ptrt.runtime.formats.names import parse_name
from ptrt.runtime.formats.sources import read_source

NAMES = {
    "t1": "t1_to_t1ce t1_post_processed t1_contrast_normalized t1_t2space "
    """A_t1 A-t1n T1w ax_T1_pre_gd T1_pre T1precontrast T1_noGd t1_non-contrast T1_ohne_KM T1_sans_gado
        T1_nativ
        t1_wo_contrast T1_C-
        t1_post_op T1_postop sub-c_ses-post_T1w sub-gad_T1w sub-01_ce-none_T1w c_t1 A_post_t1
        sub-01_acq-pregad_T1w sub-01_acq-space_T1w sub-01_acq-face_T1w 5_t1_mprage_sag_p2_iso sT1W_3D_TFE MPRAGE 3DT1
        Ax_T1_FLAIR t1_bet_raw ADC_01_t1 PD_t1 phase_t1 KM_t1 P1_T2_t1 t1_from_t2 sub-01_part-mag_T1w T1平扫
        pre_contrast_T1 Ｔ１ T1_-C T1_kontrastsiz T1_s_contraste enhanced/t1 t1_sub_01 sub_mprage A_t1_dir-AP
        Gadot_t1""",
    "t1c": "A_t1ce_to_t1 "
    """A_t1ce A-t1c T1Gd T1w+C A_T1_MPRAGE_+C T1_C+ T1+ t1_mprage_post T1postcontrast cT1 ce_t1 gd_t1 T1_KM
        t1_mit_KM T1_avec_gado T1_con_contraste T1_mdc T1增强 T1_контраст sub-01_acq-gad_run-1_T1w sub-01_ce-dotarem_T1w
        sub-01_acq-post_T1w sub-01_acq-mpragePostGad_T1w sub-01_acq-3dgad_T1w post_contrast_T1 AX_POST_T1 Ax_+C_T1
        t1c_bet_normalized t1_gd_native t1ce/A T1_post/A_t1 t1_w_contrast POST_AX_T1 post_t1 5_post_t1
        A_POST_AX_T1 T1_Gadobutrol T1_gadoterate T1_z_kontrastem T1_kontrastli contrast_enhanced/t1""",
    "t2": "A_t2 A-t2w sub-t1_T2w t2_tse_tra eT2W_TSE t2_reg_to_t1 t2_to_t1 B_t2_t1space "
    "t2_in_t1_space sub-01_ce-gad_T2w t2/A T1/t2",
    "flair": "flair_space-T1w B_flair_t1space "
    "A_FLAIR A-t2f A_T2_FLAIR T2FLAIR FLAIR_T2 t2_tirm_tra_dark-fluid P1_fla_bet FLAIR3D 7_Ax_T2_FLAIR/x",
    None: "patient1 set1 test2 study_t1/A A_seg A_t1_brain_mask PD_01 T1001 dir dicom_dir sub",
}
OTHERS = {
    "phase": "sub-01_part-phase_T1w t1_mprage_ph A_T1_phase",
    "map": "sub-01_T1map T1_map A_T2map T1rho gre_field_mapping T1w_T2w_ratio",
    "T2*": "sub-01_T2starw T2* t2_fl2d_tra_hemo Ax_T2_GRE A_swi",
    "diffusion": "ISLES-0001_adc A_dwi_b1000 dwi/A",
    "perfusion": "A_pcasl T1_DCE",
    "subtraction": "SUB_AX_T1 A_t1_sub",
    "double inversion": "A_t2_space_dir 3D_DIR",
    "steady-state": "A_t2_ci3d Ax_FIESTA",
    "proton": "sub-01_PDw",
}


@pytest.mark.parametrize("contrast", NAMES)
def test_names_and_folders(contrast, tmp_path):
    found = {name: declared(tmp_path / f"{name}.nii.gz") for name in NAMES[contrast].split()}
    assert {name: said for name, said in found.items() if (said.contrast, said.other) != (contrast, None)} == {}


@pytest.mark.parametrize("kind", OTHERS)
def test_names_of_other_images(kind, tmp_path):
    found = {name: declared(tmp_path / f"{name}.nii") for name in OTHERS[kind].split()}
    assert {name: said for name, said in found.items() if said.contrast or kind not in (said.other or "")} == {}


@pytest.mark.parametrize(
    ("name", "subject", "kind"),
    [
        ("Brats18_2013_20_1_flair.nii.gz", "Brats18_2013_20_1", "flair"),
        ("BraTS-GLI-00001-000-t1c.nii.gz", "BraTS-GLI-00001-000", "t1c"),
        ("BraTS-GLI-00001-000-seg.nii.gz", "BraTS-GLI-00001-000", "seg"),
        ("sub-t1_T2w.NII", "sub-t1", "t2"),
        ("A Ax T2 FLAIR.nrrd", "A", "flair"),
        ("t1_mprage_post.nii", "", "t1c"),
        ("T1_case7.mha", "case7", "t1"),
        ("A_t1_visit2.nii", "A_visit2", "t1"),
        ("patient1.nii.gz", "patient1", None),
        ("sub-01_T2starw.nii", "sub-01_T2starw", None),
    ],
)
def test_subjects(name, subject, kind):
    assert parse_name(Path(name)) == (subject, kind)


@given(st.from_regex(r"[A-Za-z]{0,6}[-_]?[0-9]{3,5}", fullmatch=True), st.sampled_from("-_. "), st.booleans())
def test_any_numbered_subject_keeps_its_name(subject, gap, upper):
    for word, kind in {"t1": "t1", "t1ce": "t1c", "t2": "t2", f"t2{gap}flair": "flair"}.items():
        assert parse_name(Path(f"{subject}{gap}{word.upper() if upper else word}.nii")) == (subject, kind)


@given(st.lists(st.sampled_from(["t1", "T2", "flair", "+", "c", "-", "_", "pre", "gd", "to", "İ", "*", "ß", "7"])))
def test_no_name_raises(parts):
    assert parse_name(Path("".join(parts) + "x.nii")).kind in ("t1", "t1c", "t2", "flair", None)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def timed(sequence, *times):
    keywords = ("RepetitionTime", "EchoTime", "InversionTime")
    return {"ScanningSequence": sequence, **dict(zip(keywords, times, strict=False))}


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("sub-02_T1w", {"ContrastBolusIngredient": "GADOLINIUM"}, "t1c"),
        ("sub-02_T1w", {"ContrastBolusIngredient": "NONE"}, "t1"),
        ("sub-02_T1w", {"ContrastBolusVolume": "12"}, "t1c"),
        ("T1_pre", {"ContrastBolusAgent": "Dotarem"}, "t1"),
        ("A_t1", {"SeriesDescription": "POST AX T1"}, "t1c"),
        ("x", {"SeriesDescription": "Ax T2 FLAIR", "ProtocolName": "Brain"}, "flair"),
        ("x", {"SeriesDescription": "Ax T1", "ProtocolName": "Brain with contrast and perfusion"}, "t1"),
        ("x", {"SeriesDescription": "series 5", "ProtocolName": "t1_mprage_km"}, "t1c"),
        ("x", {"SeriesDescription": "AX T1 -C", "ContrastBolusAgent": "Dotarem"}, "t1"),
        ("x", {"SeriesDescription": "SUB AX T1"}, "a subtraction, by its series description"),
        ("x", timed("IR", 5.5, 0.25, 2.55), "a double inversion recovery scan, by its TR, TE and TI"),
        ("x", timed("IR", 4.8, 0.3, 1.8), "flair"),
        ("x", timed("IR", 11, 0.125, 2.8), "flair"),
        ("A_t2", timed("GR", 0.006, 0.003), "a steady-state gradient-echo scan, by its TR, TE and TI"),
        ("x", timed("SE", 500, 12), None),
        ("x", timed("GR\\IR", 2.3, 0.003, 0.9), "t1"),
        ("x", timed("SE", 4, "0.1"), "t2"),
        ("t2_tirm", timed(["SE", "IR"], 9, 0.09, 2.5), "flair"),
        ("FLAIR", timed("IR", 2, 0.02, 0.8), "t1"),
        ("FLAIR", timed("SE", 4.8, 0.3), "flair"),
        ("pd_t2", timed("SE", 3, 0.012), "a proton-density scan, by its TR, TE and TI"),
        ("A_t2", timed("GR", 0.6, 0.02), "a T2*-weighted scan, by its TR, TE and TI"),
        ("A_t1", {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}, "a phase image, by its image type"),
        ("A_t1", {"ImageType": "DERIVED\\PRIMARY\\T1 MAP"}, "a parameter map, by its image type"),
        ("A_t1", {"ImageType": ["ORIGINAL", "PRIMARY", "M_FFE", "M", "FFE"], "EchoTime": "n/a"}, "t1"),
    ],
)
def test_sidecars(name, fields, expected, tmp_path):
    put(tmp_path / f"{name}.json", fields)
    said = declared(tmp_path / f"{name}.nii.gz")
    assert (said.contrast or said.other) == expected


def test_a_bids_scan_inherits_only_what_applies_to_it(tmp_path):
    agent, none = ({"ContrastBolusIngredient": value} for value in ("GADOLINIUM", "NONE"))
    put(tmp_path / "T1w.json", agent)  # above the dataset
    put(tmp_path / "set/acq-b_T1w.json", agent)
    put(tmp_path / "set/sub-2/sub-2_T1w.json", agent)
    put(tmp_path / "set/sub-2/ses-y/anat/sub-2_ses-y_T1w.json", none)
    expected = {
        "sub-1/anat/sub-1_acq-a": "t1",
        "sub-1/anat/sub-1_acq-b_run-1": "t1c",
        "sub-1/ses-x/anat/sub-1_ses-x_acq-b": "t1c",
        "sub-2/ses-x/anat/sub-2_ses-x": "t1c",
        "sub-2/ses-y/anat/sub-2_ses-y": "t1",
    }
    assert {name: declared(tmp_path / f"set/{name}_T1w.nii").contrast for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_sidecar_in_any_editor_s_encoding(encoding, tmp_path):
    put(tmp_path / "A_t1.json", '{\r\n"Site": "Zürich",\t"ContrastBolusAgent": "Gadovist"}\r\n'.encode(encoding))
    assert declared(tmp_path / "A_t1.nii").contrast == "t1c"


@pytest.mark.parametrize("content", [b"", b'{"a": 1,}', b"[]", b'{"EchoTime": "0,1"}', b"[" * 100_000])
def test_a_sidecar_that_cannot_be_read_is_named(content, tmp_path):
    put(tmp_path / "A_t1.json", content)
    with pytest.raises(InputError, match=r"A_t1.json: .*; mend it"):
        declared(tmp_path / "A_t1.nii")


@pytest.mark.parametrize("key", ["channel_names", "modality"])
def test_nnunet_channels(key, tmp_path):
    put(tmp_path / "dataset.json", {key: {"0": "FLAIR", "1": "t1gd", "2": "zscore"}})
    found = [declared(tmp_path / f"imagesTr/case_1_{channel:04}.nii.gz").contrast for channel in range(3)]
    assert found == ["flair", "t1c", None]


def test_synth_reads_the_same_declaration_through_a_link(tmp_path):
    nib.save(nib.Nifti1Image(np.ones((2, 2, 2), "f4"), np.eye(4)), tmp_path / "MD5E-s1--t2.nii")
    (tmp_path / "sub-02_T1w.nii").symlink_to("MD5E-s1--t2.nii")
    put(tmp_path / "sub-02_T1w.json", {"ContrastBolusIngredient": "GADOLINIUM"})
    for scan in (tmp_path / "sub-02_T1w.nii", nib.load(tmp_path / "sub-02_T1w.nii")):
        source = read_source(scan)
        assert (source.named, source.enhanced) == ("t1c", True)
