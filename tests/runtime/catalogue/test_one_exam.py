"""A folder with one exam as the input of synthesis."""

import json
import shutil
import subprocess
from contextlib import nullcontext

import nibabel as nib
import numpy as np
import pytest
from layouts import TINY, WHOLE, lay_out
from phantoms import coarse

from ptrt.runtime import InputError, OutputError
from ptrt.runtime.bundle.identification import Classifier
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.one_exam import open_exam
from ptrt.runtime.catalogue.sessions import read_catalogue
from ptrt.runtime.cohort import Cohort

pytest.importorskip("pydicom")
from dicom_series import T1_TAGS, T2_TAGS, assert_same_in_world, classic_slices, save_slices, write_exam

T1, T2 = (TINY, T1_TAGS), (TINY, T2_TAGS)
SILENT = (TINY, {"ScanningSequence": "RM"})


@pytest.fixture(autouse=True)
def undecided_classifier(monkeypatch):
    monkeypatch.setattr(Classifier, "probabilities", lambda *_: dict.fromkeys(("t1", "t2", "flair"), 0.33))


def choose(folder, target=None, source=None, others=(), looks=None):
    """The sources' paths in the folder, the target and the notes."""

    def recognise(given):
        if (name := given.scan.name.rpartition("/")[2]) not in (looks or {}):
            raise InputError(f"{given.scan.name}: is unclear; say which it is")
        return looks[name]

    sources, target = open_exam(folder, Bundle().network, recognise).read(others, source, target, None)
    return [given.scan.name.removeprefix(f"{folder}/") for _, given in sources], target, sources[0][1].notes


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="needs dcm2niix")
def test_an_exam_gives_what_its_two_series_give_after_dcm2niix(tmp_path, synthesizer):
    diffusion = TINY, {"ImageType": ["ORIGINAL", "PRIMARY", "DIFFUSION"], **T2_TAGS}
    series = {"s1": (coarse("t1", shift_mm=5), T1_TAGS), "s2": (coarse("t2"), T2_TAGS), "s3": diffusion}
    exam = write_exam(tmp_path / "exam", series, StudyInstanceUID="1.2.3")
    localiser = classic_slices(TINY, StudyInstanceUID="1.2.3", SeriesNumber=4)
    localiser[1].ImageOrientationPatient = [0, 1, 0, 0, 0, -1]
    save_slices(localiser, exam / "s4")
    report = classic_slices(TINY, StudyInstanceUID="1.2.3", SOPClassUID="1.2.840.10008.5.1.4.1.1.88.11", Modality="SR")[
        0
    ]
    del report.PixelData
    save_slices([report], exam / "s5")
    for name, contrast in ("s1", "t1"), ("s2", "t2"):
        subprocess.run(["dcm2niix", "-o", tmp_path, "-f", contrast, exam / name], check=True, capture_output=True)

    result = synthesizer.run(exam, target="flair")
    expected = synthesizer.run(tmp_path / "t2.nii", others=[tmp_path / "t1.nii"], target="flair")
    assert_same_in_world(result.image, expected.image, tolerance=1e-3)
    assert [note for note in result.report()["notes"] if note.startswith(("used", "passed"))] == [
        "used s2 (series 2) as the T2; the result lies on its grid",
        "used s1 (series 1) as the T1",
        "passed over s3 (series 3): a diffusion scan, by its image type",
        "passed over s4 (series 4): a localiser, by the planes of its slices",
    ]


def test_the_command_makes_what_is_lacking_and_spares_the_exam(tmp_path, capsys):
    from ptrt.cli.synth import synth

    for contrast in ("t1", "t2"):
        nib.save(coarse(contrast), tmp_path / f"{contrast}.nii.gz")
    lay_out(tmp_path, "adc")
    synth(tmp_path, tmp_path / "flair.nii.gz", report=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["sources"], report["target"]) == (["t2", "t1"], "flair")
    assert "passed over adc.nii.gz: a diffusion scan" in capsys.readouterr().err
    with pytest.raises(OutputError, match="also an input"):
        synth(tmp_path, tmp_path / "adc.nii.gz", overwrite=True)


def test_a_folder_of_one_series_is_no_exam(tmp_path):
    lay_out(write_exam(tmp_path, {"a": T1}, flat=True), "t1 converted mask")
    assert open_exam(tmp_path, Bundle().network, None) is None


@pytest.mark.parametrize("flat", [False, True])
def test_files_beside_a_series_are_of_its_exam(tmp_path, flat):
    lay_out(write_exam(tmp_path, {"a": T1}, flat), "t2")
    assert choose(tmp_path)[:2] == (["t2.nii.gz", "a" + "IM0001.dcm" * flat], "flair")


@pytest.mark.parametrize(
    ("tags", "image", "reason"),
    [
        ({"BodyPartExamined": "CSPINE", "SeriesDescription": "t2_tse"}, WHOLE, "another part of the body"),
        ({"SeriesDescription": "t2_tse_sag_cspine"}, WHOLE, "another part of the body"),
        ({"SeriesDescription": "t2_tse_ND"}, WHOLE, "corrected for distortion"),
        ({}, WHOLE.slicer[:, :, :2], "a slab"),
    ],
)
def test_a_lesser_twin_gives_way(tmp_path, tags, image, reason):
    write_exam(tmp_path, {"a": (image, {**T2_TAGS, **tags}), "b": (WHOLE, T2_TAGS)})
    sources, _, notes = choose(tmp_path)
    assert sources == ["b"] and reason in notes[1]


def test_a_body_part_that_the_whole_exam_bears_says_nothing(tmp_path):
    assert choose(write_exam(tmp_path, {"a": T1, "b": T2}, BodyPartExamined="NECK", SeriesDescription="tra"))[0] == [
        "b",
        "a",
    ]


def test_a_slab_does_not_give_the_grid(tmp_path):
    write_exam(tmp_path, {"a": (WHOLE, T1_TAGS), "b": (WHOLE.slicer[:, :, :3], T2_TAGS)})
    assert choose(tmp_path)[0] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "cut", "is_refused"),
    [
        (lambda series, at: f"{'abc'[series]}{at}", (2, 3), False),
        (lambda series, at: f"IM{4 * series + at}", (2, 1), False),
        (lambda series, at: f"IM{series + 3 * at}", (2, 1), False),
        (lambda series, at: f"IM{4 * series + at}", (1, 3), True),
        (lambda series, at: f"IM{series + 3 * at}", (0, 3), True),
    ],
)
def test_a_damaged_slice_costs_only_the_series_that_it_may_be_of(tmp_path, name, cut, is_refused):
    for series, tags in enumerate([T1_TAGS, T2_TAGS, {"SeriesDescription": "DWI"}]):
        for at, one in enumerate(classic_slices(WHOLE, StudyInstanceUID="1.2", **tags)):
            save_slices([one], tmp_path, name(series, at))
    (tmp_path / name(*cut)).write_bytes((tmp_path / name(*cut)).read_bytes()[:300])
    with pytest.raises(InputError, match="truncated") if is_refused else nullcontext():
        assert len(choose(tmp_path)[0]) == 2


def test_a_folder_with_nothing_to_read_is_refused_with_the_cause(tmp_path, synthesizer):
    with pytest.raises(InputError, match=r"no usable T1, T1c, T2 or FLAIR \(passed over: a diffusion scan"):
        synthesizer.run(lay_out(tmp_path / "maps", "adc"))
    for file in write_exam(tmp_path / "cut", {"a": T1}, flat=True).iterdir():
        file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match=r"aIM0001\.dcm: cannot be read"):
        synthesizer.run(tmp_path / "cut")


@pytest.mark.parametrize("flat", [False, True])
def test_a_tie_is_refused_and_its_remedy_works(tmp_path, flat):
    write_exam(tmp_path, {"a": T1, "b": T2, "c": T2}, flat)
    with pytest.raises(InputError, match=r"series 2\) and .*series 3\) are each a T2; pick one") as refusal:
        choose(tmp_path, "flair")
    said, _, path = str(refusal.value).rpartition("--with ")[2].partition("=")
    ending = "IM0001.dcm" * flat
    assert choose(tmp_path, "flair", others=[(said, path)])[0] == [f"b{ending}", f"a{ending}"]
    assert choose(tmp_path, "t2")[0] == [f"a{ending}"]  # a tie among scans that are not needed


def test_a_reformat_gives_way_to_its_original(tmp_path):
    write_exam(tmp_path, {"a": (TINY, {"ImageType": ["DERIVED", "SECONDARY", "MPR"]}), "b": T1})
    sources, target, notes = choose(tmp_path)
    assert (sources, target) == (["b"], "t2")
    assert notes[1] == "passed over a (series 1): derived, and its subject has an original T1"


@pytest.mark.parametrize("other", [{"PatientID": "MRN1", "StudyInstanceUID": "1.2"}, {"StudyInstanceUID": "1.3"}])
@pytest.mark.parametrize("second", [T2, SILENT])
def test_patients_and_studies_are_never_mixed(tmp_path, other, second):
    write_exam(tmp_path, {"a": T1}, StudyInstanceUID="1.2")
    write_exam(tmp_path, {"b": second}, **other)
    with pytest.raises(InputError, match="a and b are not of one patient and study"):
        choose(tmp_path)


@pytest.mark.parametrize("other", [{"PatientName": "Two^B"}, {"PatientBirthDate": "19800101"}])
def test_patients_without_an_id_are_told_apart(tmp_path, other):
    write_exam(tmp_path / "two", {"a": T1, "b": (TINY, {**T2_TAGS, **other})}, PatientID="")
    with pytest.raises(InputError, match="not of one patient and study"):
        choose(tmp_path / "two")
    write_exam(tmp_path / "one", {"a": T1, "b": (TINY, {**T2_TAGS, **dict.fromkeys(other, "")})}, PatientID="")
    assert choose(tmp_path / "one")[0] == ["b", "a"]


def test_files_of_two_subjects_are_mixed_only_if_picked(tmp_path):
    with pytest.raises(InputError, match=r"not of one patient.*pick each scan with --with"):
        choose(lay_out(tmp_path, "A_t1 B_t2"))
    picks = [(None, tmp_path / name) for name in ("A_t1.nii.gz", "B_t2.nii.gz")]
    assert choose(tmp_path, others=picks)[:2] == (["B_t2.nii.gz", "A_t1.nii.gz"], "flair")
    assert choose(tmp_path, others=picks[:1])[:2] == (["A_t1.nii.gz"], "flair")


def test_studies_sorted_by_contrast_stay_apart(tmp_path):
    for name in "AB":
        write_exam(tmp_path, {f"t1/{name}": T1, f"t2/{name}": T2}, PatientID=name)
    sessions = read_catalogue(tmp_path).sessions
    assert [[scan.path.as_posix() for scan in one.scans] for one in sessions] == [["t1/A", "t2/A"], ["t1/B", "t2/B"]]


def test_the_image_names_only_what_nothing_declares(tmp_path):
    write_exam(tmp_path, {"a": T1, "b": SILENT, "c": SILENT, "d": SILENT})
    sources, target, notes = choose(tmp_path, looks={"b": "t1", "c": "t2"})
    assert (sources, target) == (["c", "a"], "flair")
    assert notes[0] == "used c (series 3) as the T2, by the look of its image; the result lies on its grid"
    assert [note.partition(": ")[2] for note in notes[2:]] == [
        "it looks like T1, which another scan declares",
        "is unclear",
    ]
    with pytest.raises(InputError, match="are each a T2"):
        choose(tmp_path, looks={"b": "t2", "c": "t2"})


def test_an_exam_that_has_the_target_and_the_choice_of_grid(tmp_path):
    lay_out(tmp_path, "t1_5 t2_7 flair_9")
    with pytest.raises(InputError, match="already; say what to make with --to"):
        choose(tmp_path)
    sources, _, notes = choose(tmp_path, "flair")
    assert sources == ["t2_7.nii.gz", "t1_5.nii.gz"]
    assert notes[2] == "passed over flair_9.nii.gz: a real FLAIR; the result is made without it"
    assert choose(tmp_path, "flair", "t1")[0] == ["t1_5.nii.gz"]
    assert choose(tmp_path, "flair", "t1", [(None, tmp_path / "t2_7.nii.gz")])[0] == ["t1_5.nii.gz", "t2_7.nii.gz"]
    with pytest.raises(InputError, match="no usable T1c"):
        choose(tmp_path, source="t1c")


def test_a_damaged_series_is_not_passed_over(tmp_path):
    write_exam(tmp_path, {"a": T1, "b": (nib.Nifti1Image(np.ones((2, 2, 5)), np.eye(4)), T2_TAGS)})
    (tmp_path / "b/IM0003.dcm").unlink()
    with pytest.raises(InputError, match="1 slice is missing"):
        choose(tmp_path)


def test_nor_is_one_whose_every_file_is_damaged(tmp_path):
    write_exam(exam := tmp_path / "in/A", {"t1": T1, "t2": T2})
    for path in (exam / "t1").iterdir():
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="t1: its DICOM files are damaged"):
        choose(exam)
    assert choose(exam, source="t2", target="flair")[0] == ["t2"]
    [case] = Cohort(tmp_path / "in", tmp_path / "out").plan.cases
    assert case.problem.startswith("A/t1: its DICOM files are damaged")


def test_the_sidecar_of_a_scan_that_is_not_used_is_an_input_too(tmp_path):
    (sidecar := lay_out(tmp_path, "A_t1 A_t2") / "A_t2.json").write_text("{}")
    [(_, given)], _ = open_exam(tmp_path, Bundle().network, None).read((), None, "t2", None)
    assert sidecar in given.files
