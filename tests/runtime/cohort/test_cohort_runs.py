"""Running cohorts in this process: which sources and masks make each result."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from cohorts import TASK, outputs, put, small, table
from layouts import lay_out

from ptrt.runtime import Synthesizer
from ptrt.runtime.cohort import Cohort


def test_results_are_those_of_synth_and_are_not_taken_for_real_ones(root, tmp_path):
    out = root / "made"
    outcome = Cohort(root, out).run()
    assert outputs(outcome.made) == ["a_flair.nii.gz", "a_t2.nii.gz"]
    with Synthesizer() as synthesizer:
        synthesizer.run(root / "a_t1.nii.gz", target="flair").save(tmp_path / "alone.nii.gz")
    assert (out / "a_flair.nii.gz").read_bytes() == (tmp_path / "alone.nii.gz").read_bytes()
    record = json.loads((out / "ptrt-records/a_flair.json").read_text())
    assert (record["source"], record["report"]["source"], record["report"]["target"]) == ("a_t1.nii.gz", "t1", "flair")
    again = Cohort(root, out).run()
    assert (len(again.made), len(again.kept), len(again.records)) == (0, 2, 2)
    assert [case.scan.path.name for case in Cohort(root, tmp_path / "other").cases] == ["a_t1.nii.gz"]


def test_several_sources_give_what_synth_gives_and_all_count_as_input(root, out, tmp_path):
    put(root / "a_flair.nii.gz", "flair")
    [record] = Cohort(root, out, sd=True).run().made
    with Synthesizer() as synthesizer:
        alone = synthesizer.run(root / "a_t1.nii.gz", others=[root / "a_flair.nii.gz"], sd=True)
    for path in alone.save(tmp_path / "a_t2.nii.gz"):
        assert (out / path.name).read_bytes() == path.read_bytes()
    assert record.doubts == list(alone.doubts)
    assert [(row["from"], row["other_sources"]) for row in table(out)] == [("t1+flair", "a_flair.nii.gz")]
    assert not Cohort(root, out, sd=True).survey()[0] and Cohort(root, out).survey()[0]
    put(root / "a_flair.nii.gz", "flair", seed=1)
    assert Cohort(root, out, sd=True).survey()[0]


def test_a_source_on_another_grid_is_registered(root, out):
    nib.save(small("flair").slicer[2:, 1:], root / "a_flair.nii.gz")
    [record] = Cohort(root, out).run().made
    assert (record.report["sources"], record.left_out) == (("t1", "flair"), {})
    assert np.array_equal(nib.load(out / record.output).affine, small().affine)


def test_a_damaged_source_is_not_passed_over(root, out):
    (root / "a_flair.nii.gz").write_text("not a scan")
    [record] = Cohort(root, out).run().failed
    assert record.reason.startswith("a_flair.nii.gz: ")


def test_a_further_source_is_registered_by_its_own_mask(tmp_path, out, seen, monkeypatch):
    from ptrt.runtime.imaging.exam import Exam, Mismatch

    def add(self, scan, mask=None):
        raise Mismatch(f"{scan.name}: does not line up, with {Path(mask.name).name}")

    monkeypatch.setattr(Exam, "add", add)
    flair = nib.Nifti1Image(small("flair").dataobj, np.diag([2, 2, 7, 1]))
    lay_out(put(tmp_path / "in/a_t1.nii.gz").parent, "a_flair a_flair_brain_mask", flair)
    [record] = Cohort(tmp_path / "in", out).run().failed
    assert record.reason == "a_flair.nii.gz: does not line up, with a_flair_brain_mask.nii.gz"
    assert not list(out.glob("*.nii.gz"))


def test_a_dicom_exam(tmp_path, out, seen):
    pytest.importorskip("pydicom")
    from dicom_series import classic_slices, save_slices

    for contrast in ("t1", "flair"):
        tags = {"StudyInstanceUID": "1.2", "SeriesDescription": f"Ax {contrast}", "EchoTime": None}
        save_slices(classic_slices(small(contrast), **tags), tmp_path / "in/P1", contrast[0] + "{:02}")
    [record] = Cohort(tmp_path / "in", out).run().made
    assert (record.output, record.source, record.others) == ("P1/t2.nii.gz", "P1/t01", ["P1/f01"])
    assert np.allclose(nib.load(out / record.output).affine, small().affine)
    assert not Cohort(tmp_path / "in", out).survey()[0]
    assert not any(b"MRN4711" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_the_classifier_names_what_the_name_does_not(root, out, seen):
    (root / "a_t1.nii.gz").rename(root / "scan.nii.gz")
    assert "neither its name nor the image" in Cohort(root, out).run().failed[0].reason
    seen.update(t1=0.05, t2=0.9, flair=0.05)
    assert outputs(Cohort(root, out).run().made) == ["scan_flair.nii.gz", "scan_t1.nii.gz"]
    assert [(row["status"], row["reason"]) for row in table(out)][-1] == ("skipped", "the image is T2")
    assert Cohort(root, out).survey()[0] == []


def test_the_subjects_mask_is_applied_and_counts_as_input(root, out):
    nib.save(small(), root / "pair_t1.hdr")
    Cohort(root, out, **TASK).run()
    mask = np.asarray(small().dataobj) > 0
    mask[:12] = False
    nib.save(nib.Nifti1Image(mask.astype(np.uint8), small().affine), root / "a_brain_mask.nii.gz")
    assert outputs(Cohort(root, out, **TASK).run().made) == ["a_t2.nii.gz"]
    assert np.array_equal(nib.load(out / "a_t2.nii.gz").get_fdata() > 0, mask)
    nib.save(small("t1", 1), root / "pair_t1.hdr")
    assert outputs(Cohort(root, out, **TASK).run().made) == ["pair_t2.nii.gz"]


def test_a_real_scan_without_a_name_is_recognised(real_data, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/scan.nii.gz").symlink_to(min((real_data / "val").glob("*/*_t2.nii.gz")))
    [record] = Cohort(tmp_path / "in", tmp_path / "out", target="flair").run().made
    assert (record.output, record.report["source"]) == ("scan_flair.nii.gz", "t2")


def test_a_gzipped_pair_counts_once(format_samples, tmp_path):
    (tmp_path / "in").mkdir()
    for half in ("air.hdr.gz", "air.img.gz"):
        shutil.copy(format_samples / "nifti" / half, tmp_path / "in")
    [case] = Cohort(tmp_path / "in", tmp_path / "out", **TASK).cases
    assert case.output("t2") == "air_t2.nii.gz"
