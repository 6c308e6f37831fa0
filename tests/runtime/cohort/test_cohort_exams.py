"""Raw exams in a cohort: preparing them, writing them for nnU-Net, and writing DICOM back."""

import csv
import gzip
import json

import nibabel as nib
import numpy as np
import pytest
import typer
from layouts import lay_out
from phantoms import coarse

from ptrt.cli.prepare import prepare
from ptrt.runtime import InputError, OutputError
from ptrt.runtime.bundle.identification import Classifier
from ptrt.runtime.catalogue.sessions import read_catalogue
from ptrt.runtime.catalogue.subjects import find_subjects
from ptrt.runtime.cohort import Cohort, prepare_cohort
from ptrt.runtime.imaging.exam import Exam, Mismatch


@pytest.fixture(autouse=True)
def undecided_classifier(monkeypatch):
    monkeypatch.setattr(Classifier, "probabilities", lambda *_: dict.fromkeys(("t1", "t2", "flair"), 0.33))


def put(folder, **images):
    folder.mkdir(parents=True, exist_ok=True)
    for name, image in images.items():
        nib.save(image, folder / f"{name}.nii.gz")


def voxels(image):
    return (image if isinstance(image, nib.Nifti1Image) else nib.load(image)).get_fdata()


def rows(path, *columns):
    with path.open() as stream:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(stream)]


def assert_is_aligned(path, contrast):
    expected = voxels(coarse(contrast))
    assert np.corrcoef(voxels(path)[expected > 0], expected[expected > 0])[0, 1] > 0.95


def test_prepare_aligns_on_the_labels_grid_and_a_bad_subject_fails_alone(tmp_path, capsys):
    root, out = tmp_path / "in", tmp_path / "out"
    put(root / "train", A_t1=coarse("t1", shift_mm=7), A_flair=coarse("flair"), A_seg=coarse("seg"))
    lay_out(root, "val/B_t1.nii val/B_t1.nii.gz")
    with pytest.raises(typer.Exit) as stopped:
        prepare(root, out, threads=1)
    assert stopped.value.exit_code == 3 and "Prepared 1, kept 0, failed 1" in capsys.readouterr().out
    assert rows(out / "prepared.csv", "status", "folder") == [("done", "train/A"), ("failed", "val/B")]
    [subject] = find_subjects(out)
    assert (subject.name, sorted(subject.scans)) == ("A", ["flair", "seg", "t1"])
    for kind in ("flair", "seg"):
        assert np.array_equal(voxels(subject.scans[kind]), voxels(coarse(kind)))
    assert np.array_equal(nib.load(subject.scans["t1"]).affine, coarse("flair").affine)
    assert_is_aligned(subject.scans["t1"], "t1")
    assert np.array_equal(voxels(out / "train/A/A_brain_mask.nii.gz"), voxels(coarse("flair")) > 0)
    transform = json.loads((out / "train/A/prepared.json").read_text())["contrasts"]["t1"]["transform"]
    assert np.array(transform)[:3, 3] == pytest.approx([7, 0, 0], abs=0.7)
    [case] = Cohort(out, tmp_path / "made").cases
    assert (case.output("t2"), case.mask.name) == ("train/A/A_t2.nii.gz", "A_brain_mask.nii.gz")


def test_prepare_replaces_only_its_own_folders_and_only_when_told(tmp_path):
    def run(**options):
        [subject] = prepare_cohort(tmp_path / "in", tmp_path / "out", threads=1, **options)
        return subject.status, subject.reason

    put(tmp_path / "in/P", t1=coarse("t1"))
    assert [run()[0], run()[0]] == ["done", "kept"]
    put(tmp_path / "in/P", t1=coarse("t1", 1))
    status, reason = run()
    assert status == "failed" and reason.startswith("P: was prepared from other files")
    assert np.array_equal(voxels(tmp_path / "out/P/t1.nii.gz"), voxels(coarse("t1")))
    assert run(overwrite=True)[0] == "done"
    assert np.array_equal(voxels(tmp_path / "out/P/t1.nii.gz"), voxels(coarse("t1", 1)))
    (tmp_path / "in/P/t1.json").write_text('{"ContrastBolusIngredient": "GADOLINIUM"}')
    assert "other files or contrasts" in run()[1]
    (tmp_path / "out/P/notes.txt").write_text("mine")
    assert "is in the way" in run(overwrite=True)[1] and (tmp_path / "out/P/notes.txt").exists()
    with pytest.raises(OutputError, match="holds the input"):
        prepare_cohort(tmp_path / "in", tmp_path)


def test_the_grid_stays_with_the_scan_that_has_the_mask(tmp_path):
    slab = coarse("t1").slicer[:, :, 8:]
    put(tmp_path / "in", A_t1=slab, A_t2=coarse("t2"))
    put(tmp_path / "masks", A_t1_mask=nib.Nifti1Image((voxels(slab) > 0).astype("u1"), slab.affine))
    prepare_cohort(tmp_path / "in", tmp_path / "out", mask=tmp_path / "masks", threads=1)
    assert np.array_equal(voxels(tmp_path / "out/A/A_brain_mask.nii.gz"), voxels(slab) > 0)


def test_a_scan_that_does_not_fit_fails_its_subject(tmp_path, monkeypatch):
    def add(self, scan, mask=None):
        raise Mismatch(f"{scan.name}: does not line up")

    monkeypatch.setattr(Exam, "add", add)
    put(tmp_path / "in", A_t1=coarse("t1"), A_t2=coarse("t2"))
    failed = prepare_cohort(tmp_path / "in", tmp_path / "ready")
    failed += Cohort(tmp_path / "in", tmp_path / "cases", layout="nnunet").run().failed
    assert [one.reason for one in failed] == ["A_t2.nii.gz: does not line up"] * 4
    assert not [path for out in ("ready", "cases") for path in (tmp_path / out).rglob("*.nii.gz")]


def test_nnunet_gets_every_channel_on_one_grid_and_resumes(tmp_path):
    root, out = tmp_path / "in", tmp_path / "out"
    put(root / "site/A", t1=coarse("t1"), flair=coarse("flair", shift_mm=7))
    assert len(Cohort(root, out, layout="nnunet", threads=1).run().made) == 3
    paths = sorted(out.glob("*.nii.gz"))
    assert [path.name for path in paths] == [f"site_A_000{at}.nii.gz" for at in range(3)]
    assert all(np.array_equal(nib.load(path).affine, coarse("t1").affine) for path in paths)
    assert np.array_equal(voxels(paths[0]), voxels(coarse("t1")))
    assert np.array_equal(voxels(paths[1]) > 0, voxels(coarse("t1")) > 0)
    assert_is_aligned(paths[2], "flair")
    assert rows(out / "channels.csv", "channel", "contrast", "synthetic", "sources") == [
        ("0000", "t1", "no", "site/A/t1.nii.gz"),
        ("0001", "t2", "yes", "site/A/t1.nii.gz; site/A/flair.nii.gz"),
        ("0002", "flair", "no", "site/A/flair.nii.gz"),
    ]
    assert "the real site/A/flair.nii.gz" in (out / "summary.html").read_text()
    read_back = read_catalogue(out)
    assert [scan.contrast for scan in read_back.sessions[0].scans] == ["t1", "flair"]
    assert [reason for _, reason in read_back.unused] == ["synthetic"]

    paths[2].unlink()
    [case], kept = Cohort(root, out, layout="nnunet").survey()
    assert (case.targets, len(kept)) == (("flair",), 2)
    with pytest.raises(OutputError, match="as one of the channels T1, T1c, T2, FLAIR"):
        Cohort(root, out, layout="nnunet", fill="t1c,t2")
    with pytest.raises(OutputError, match="kept apart from real ones"):
        Cohort(root, out)


@pytest.mark.parametrize(
    ("names", "fill", "count", "problems"),
    [
        ("a_t1 b_t2", None, 3, {}),
        ("a_t1 b_t2", "t1,t1c,t2,flair", 4, {}),
        ("a_t1ce b_t1ce", "t1,t2,flair", 4, {}),
        ("a_t1ce b_t2", "t1,t2,flair", 3, {}),
        ("a_t1ce b_t2", None, 4, {"b": "has no T1c, which is a channel"}),
        ("a_t1 a_t2 b_t2", "flair", 3, {"b": "has no T1, which is a channel"}),
        ("a_t1 a_series7 b_t1", None, 3, {"a": "may be one"}),
        ("a_t1 a_t2.mnc b_t1.nii b_t1.nii.gz c", None, 3, {"a": "MINC", "b": "ptrt-ignore.txt", "c": "declares no"}),
    ],
)
def test_no_channel_is_silently_missing(tmp_path, names, fill, count, problems):
    cases = Cohort(lay_out(tmp_path / "in", names), tmp_path / "out", layout="nnunet", fill=fill).cases
    assert {len(case.targets) for case in cases} == {count}
    found = {case.output("t1")[0]: case.problem for case in cases if case.problem}
    assert found.keys() == problems.keys() and all(problems[name] in found[name] for name in found)


@pytest.mark.parametrize("choices", [{"layout": "bids"}, {"target": "t2"}, {"dicom": True}])
def test_what_nnunet_does_not_take_is_refused(tmp_path, choices):
    with pytest.raises(InputError, match="layout"):
        Cohort(lay_out(tmp_path / "in", "a_t1"), tmp_path / "out", **{"layout": "nnunet", **choices})


def test_dicom_goes_back_into_its_study_and_nothing_else_names_the_patient(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    from dicom_series import T1_TAGS, T2_TAGS, assert_same_in_world, write_exam

    from ptrt.runtime.formats.dicom.reading import read_series

    root, out = tmp_path / "in", tmp_path / "out"
    series = {"a": (coarse("t1"), T1_TAGS), "b": (coarse("t2"), T2_TAGS)}
    named = {"PatientName": "Quixote^Alonso", "SeriesDescription": "Quixote 19610203"}
    write_exam(root / "P1", series, flat=True, StudyInstanceUID="1.2.3", **named)
    (write_exam(root / "P2", series, **named) / "b/IM0005.dcm").unlink()
    lay_out(root, "P3/t1 P3/t2")

    outcome = Cohort(root, out / "batch", dicom=True, threads=1).run()
    assert [record.output for record in outcome.made] == ["P1/flair.nii.gz"]
    assert [record.reason[:12] for record in outcome.failed] == ["1 slice is m", "is not DICOM"]
    written = read_series(out / "batch/P1/flair_dicom/synthetic")
    assert_same_in_world(written.image, nib.load(out / "batch/P1/flair.nii.gz"), tolerance=0.5)
    header = pydicom.dcmread(written.files[0])
    assert (header.StudyInstanceUID, header.PatientName, header.SyntheticData) == ("1.2.3", "Quixote^Alonso", "YES")
    assert len(Cohort(root, out / "batch", dicom=True).survey()[1]) == 1
    assert len(Cohort(root, out / "batch").survey()[1]) == 1
    written.files[3].unlink()
    assert not Cohort(root, out / "batch", dicom=True).survey()[1]
    assert not list((out / "batch/.ptrt").glob("*.part"))

    assert [one.status for one in prepare_cohort(root, out / "ready", threads=1)] == ["done", "failed", "failed"]
    assert len(Cohort(root, out / "cases", layout="nnunet", threads=1).run().made) == 3
    for path in (path for path in out.rglob("*") if path.is_file()):
        content = b"" if path.suffix == ".dcm" else path.read_bytes()
        content = str(path.relative_to(out)).encode() + (gzip.decompress(content) if path.suffix == ".gz" else content)
        assert not [secret for secret in (b"Quixote", b"Alonso", b"19610203", b"MRN4711") if secret in content], path
