"""Running cohorts in this process: results, records, resuming, failures and the summary."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import weakref
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from layouts import lay_out
from phantoms import phantom

from ptrt.runtime import BackendUnavailable, BundleError, OutputError, Synthesizer
from ptrt.runtime.bundle.identification import Classifier
from ptrt.runtime.bundle.manifest import BUNDLED, manifest_hash
from ptrt.runtime.cohort import Cohort, batch, store, summary, worker
from ptrt.runtime.core.errors import OutOfMemory

RELEASED = Path(__file__).parents[2] / "released/cohort-2.tar.xz"
TASK = {"source": "t1", "target": "t2"}


@cache
def small(contrast="t1", seed=0):
    image = phantom(contrast, seed, shape=(66, 78, 16), spacing=(2, 2, 7))
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = b"Jane Doe"
    return image


def put(path, contrast="t1", seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(small(contrast, seed), path)
    return path


def outputs(records):
    return [record.output for record in records]


def table(out):
    with (out / "summary.csv").open() as stream:
        return list(csv.DictReader(stream))


@pytest.fixture
def seen(monkeypatch):
    """What the classifier answers. The bundled one was trained on brains, not phantoms."""
    answer = dict.fromkeys(("t1", "t2", "flair"), 0.33)
    monkeypatch.setattr(Classifier, "probabilities", lambda self, slices: answer)
    return answer


@pytest.fixture
def root(tmp_path, seen):
    put(tmp_path / "in/a_t1.nii.gz")
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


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


def test_the_summary_tells_of_guesses_and_of_what_is_left_out_or_not_made(root, out):
    (root / "a_t2.mnc").touch()
    outcome = Cohort(root, out, fill="t1c,t2").run()
    assert [gap[:2] for gap in outcome.lacking] == [("a", "t2")]
    made, lacking = table(out)
    assert (made["output"], made["from"], lacking["status"], lacking["to"]) == ("a_t1ce.nii.gz", "t1", "lacking", "t2")
    page = (out / "summary.html").read_text()
    for column, text in ("notes", "is a guess"), ("left_out", "ptrt does not read MINC"):
        assert text in made[column] and text in page
    assert "<b>a</b>: T2; a_t2.mnc is one" in page
    assert list(json.loads((out / "ptrt-records/a_t1ce.json").read_text())["left_out"]) == ["a_t2.mnc"]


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


@pytest.mark.parametrize("place", ["prepare", "finish"])
@pytest.mark.parametrize("error", [MemoryError, OutOfMemory])
def test_running_out_of_memory_fails_one_case(root, out, monkeypatch, place, error):
    put(root / "b_t1.nii.gz")
    real, errors = getattr(Synthesizer, place), iter([error("no room")])

    def once(*arguments, **options):
        for raised in errors:
            raise raised
        return real(*arguments, **options)

    monkeypatch.setattr(Synthesizer, place, once)
    outcome = Cohort(root, out, **TASK).run()
    assert (len(outcome.made), [record.reason[:17] for record in outcome.failed]) == (1, ["ran out of memory"])


def test_another_study_is_refused_and_a_moved_one_resumes(tmp_path, out, seen):
    name = "sub-01/anat/sub-01_T1w.nii.gz"
    put(tmp_path / "a" / name), put(tmp_path / "b" / name, seed=1), put(tmp_path / "c" / name.replace("01", "02"))
    Cohort(tmp_path / "a", out, **TASK).run()
    for other, choices in ("b", {**TASK, "overwrite": True}), ("b", {"target": "flair"}), ("c", TASK):
        with pytest.raises(OutputError, match="holds another study's results"):
            Cohort(tmp_path / other, out, **choices)
    moved = shutil.copytree(tmp_path / "a", tmp_path / "moved")
    assert len(Cohort(moved, out, **TASK).run().kept) == 1
    put(moved / name, seed=1)
    assert len(Cohort(moved, out, **TASK).run().made) == 1


def test_a_folder_refilled_with_another_study_is_refused(tmp_path, out, seen):
    for seed in (0, 1):
        put(tmp_path / "in/a_t1.nii.gz", seed=seed), put(tmp_path / "in/b_t1.nii.gz", seed=seed)
        if not seed:
            Cohort(tmp_path / "in", out, **TASK).run()
    with pytest.raises(OutputError, match="every scan has changed"):
        Cohort(tmp_path / "in", out, **TASK)
    assert len(Cohort(tmp_path / "in", out, **TASK, overwrite=True).survey()[1]) == 0


def test_another_version_s_results_are_made_again_or_doubted(root, out, monkeypatch):
    Cohort(root, out).run()
    for module in (batch, summary, worker):
        monkeypatch.setattr(module, "code_hash", lambda: "fixed")
    outcome = Cohort(root, out, **TASK).run()
    assert outputs(outcome.made) == ["a_t2.nii.gz"]
    assert [record.output for record in outcome.records if summary.OUTDATED in record.doubts] == ["a_flair.nii.gz"]


def test_a_folder_of_release_0_2_0_resumes(tmp_path, seen):
    """That release made sub-01 a FLAIR, and sub-02 a T2 with `--samples 2`."""
    shutil.unpack_archive(RELEASED, tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    root, out = tmp_path / "study", tmp_path / "out"
    before = {path.name for path in out.rglob("*.nii.gz")}
    outcome = Cohort(root, out, target="t2").run()
    assert (len(outcome.made), outcome.failed) == (2, [])
    assert [record.output for record in outcome.records if summary.OUTDATED in record.doubts] == [
        "sub-01/anat/sub-01_desc-synth_FLAIR.nii.gz"
    ]
    assert {path.name for path in out.rglob("*.nii.gz")} ^ before == {
        "sub-01_desc-synth_T2w.nii.gz",
        "sub-02_desc-synthsd_T2w.nii.gz",
    }
    assert len(Cohort(root, out, target="t2").run().kept) == 2


def test_the_classifier_names_what_the_name_does_not(root, out, seen):
    (root / "a_t1.nii.gz").rename(root / "scan.nii.gz")
    assert "neither its name nor the image" in Cohort(root, out).run().failed[0].reason
    seen.update(t1=0.05, t2=0.9, flair=0.05)
    assert outputs(Cohort(root, out).run().made) == ["scan_flair.nii.gz", "scan_t1.nii.gz"]
    assert [(row["status"], row["reason"]) for row in table(out)][-1] == ("skipped", "the image is T2")
    assert Cohort(root, out).survey()[0] == []


def test_a_case_is_redone_only_when_something_changed(root, out, tmp_path):
    def redone(**choices):
        return bool(Cohort(root, out, **TASK, **choices).survey()[0])

    scan = put(root / "b_t1.nii")
    (root / "a_t1.nii.gz").unlink()
    Cohort(root, out, **TASK).run()
    os.utime(scan, (1, 1))
    os.utime(out / "b_t2.nii.gz", (1, 1))
    model = shutil.copytree(BUNDLED, tmp_path / "model")
    assert not redone(threads=1, seed=5, model=model)
    assert redone(overwrite=True) and redone(samples=2) and redone(precision="fp32") and redone(backend="cpu")
    manifest = {**json.loads((model / "manifest.json").read_text()), "retrained": True}
    (model / "manifest.json").write_text(json.dumps({**manifest, "hash": manifest_hash(manifest)}))
    assert redone(model=model)

    (out / "b_t2.nii.gz").unlink()
    assert Cohort(root, out, **TASK).run().made
    before = (out / "b_t2.nii.gz").read_bytes()
    os.utime(put(scan, seed=1), (1, 1))  # the same size and mtime
    assert Cohort(root, out, **TASK).run().made
    assert (out / "b_t2.nii.gz").read_bytes() != before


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


@pytest.mark.parametrize("moves", [0, 2, 3])
def test_a_change_of_settings_survives_a_stop_between_its_renames(root, out, monkeypatch, moves):
    Cohort(root, out, **TASK).run()
    plain, move, allowed = (out / "a_t2.nii.gz").read_bytes(), store._move, iter(range(moves))

    def move_or_stop(*paths):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        move(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "_move", move_or_stop)
        Cohort(root, out, **TASK, samples=2).run()
    assert outputs(Cohort(root, out, **TASK, samples=2).run().made) == ["a_t2.nii.gz"]
    assert nib.load(out / "a_t2_sd.nii.gz").get_fdata().max() > 0
    Cohort(root, out, **TASK).run()
    assert [path.read_bytes() for path in out.glob("*.nii.gz")] == [plain]


def test_files_that_batch_did_not_write_are_never_replaced(root, out):
    Cohort(root, out, **TASK).run()
    shutil.copy(out / "a_t2.nii.gz", out / "b_t2.nii.gz")  # as `ptrt synth` would leave it
    (out / "a_t2.nii.gz").write_bytes(b"edited")
    put(root / "b_t1.nii.gz", seed=1), put(root / "c_t1.nii.gz")
    before = {path: path.read_bytes() for path in out.glob("*.nii.gz")}
    outcome = Cohort(root, out, **TASK, overwrite=True).run()
    assert (outputs(outcome.failed), outputs(outcome.made)) == (["a_t2.nii.gz", "b_t2.nii.gz"], ["c_t2.nii.gz"])
    assert "is in the way" in outcome.failed[0].reason
    assert {path: path.read_bytes() for path in before} == before


def test_only_leftovers_are_cleared_from_staging(root, out):
    busy = store.Store(Cohort(root, out)._request)
    busy.open()
    (busy.work / "00-0.part").write_text("left by a kill")
    with busy._staging("another shard's") as stage:
        live = stage(store.bytes_writer(b"in use"))
        sweep = threading.Thread(target=busy.open)
        sweep.start()
        sweep.join(0.3)
        assert live.read_bytes() == b"in use"
    sweep.join()
    assert not list(busy.work.glob("*.part"))


@pytest.mark.parametrize(
    ("place", "raised", "expected"),
    [
        ("ptrt.runtime.backends.selection.Selector.choose", BackendUnavailable("no GPU"), BackendUnavailable),
        ("ptrt.runtime.backends.selection.Selector.choose", BundleError("damaged"), BundleError),
        ("ptrt.runtime.cohort.worker.write_nifti", OSError(28, "No space left on device"), OutputError),
    ],
)
def test_a_failure_of_the_machine_stops_the_run(root, out, monkeypatch, place, raised, expected):
    calls = []

    def broken(*arguments, **options):
        calls.append(1)
        raise raised

    for index in range(30):
        (root / f"b{index}_t1.nii.gz").symlink_to(root / "a_t1.nii.gz")
    monkeypatch.setattr(place, broken)
    with pytest.raises(expected):
        Cohort(root, out, **TASK, threads=2).run()
    assert len(calls) < 10
    assert not [path for path in out.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_the_model_loads_once_and_few_scans_are_held_at_a_time(root, out, monkeypatch):
    for index in range(7):
        (root / f"b{index}_t1.nii.gz").symlink_to(root / "a_t1.nii.gz")
    held, counts, models, prepare = weakref.WeakSet(), [], set(), Synthesizer.prepare

    def counting(self, *arguments, **options):
        job = prepare(self, *arguments, **options)
        held.add(job.grid), counts.append(len(held)), models.add(self)
        return job

    monkeypatch.setattr(Synthesizer, "prepare", counting)
    steps = []
    Cohort(root, out, **TASK, threads=2).run(progress=lambda finished, total, _: steps.append((finished, total)))
    assert 2 <= max(counts) <= 3 and len(models) == 1
    assert steps == [(finished, 8) for finished in range(9)]


def test_the_summary_puts_trouble_first_and_gives_nothing_away(root, out, tmp_path, seen):
    seen.update(t1=0.9, t2=0.05, flair=0.05)
    odd = nib.load(put(root / "z<script>_t1.nii.gz"))
    odd.set_qform(np.eye(4), 1)
    nib.save(odd, root / "z<script>_t1.nii.gz")
    (root / "=<i>bad_t1.nii.gz").write_text("not a scan")
    Cohort(root, out, **TASK).run()
    assert [(row["status"], row["source"], row["doubts"]) for row in table(out)] == [
        ("failed", "'=<i>bad_t1.nii.gz", ""),
        ("done", "z<script>_t1.nii.gz", "the qform and sform disagree; using the sform"),
        ("done", "a_t1.nii.gz", ""),
    ]
    page = (out / "summary.html").read_text()
    assert page.index("=&lt;i&gt;bad") < page.index("z&lt;script&gt;_t2") < page.index("<b>a_t2</b>")
    assert "<script" not in page and "<i>" not in page
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/jpeg"] * 2
    for path in (out / "summary.html", out / "summary.csv", *out.rglob("*.json")):
        assert "Jane" not in path.read_text() and str(tmp_path) not in path.read_text()

    (root / "=<i>bad_t1.nii.gz").unlink(), (root / "z<script>_t1.nii.gz").unlink()
    Cohort(root, out, source="t1", target="flair").run()
    assert [row["output"] for row in table(out)] == ["z<script>_t2.nii.gz", "a_flair.nii.gz", "a_t2.nii.gz"]


@pytest.fixture(scope="module")
def derivative(tmp_path_factory):
    root = tmp_path_factory.mktemp("bids")
    (root / "dataset_description.json").write_text('{"Name": "phantoms", "BIDSVersion": "1.10.0"}')
    for name in ("sub-01/ses-a/anat/sub-01_ses-a_run-1", "sub-02/ses-a/anat/sub-02_ses-a_acq-x_space-study_res-2"):
        put(root / f"{name}_T1w.nii.gz"), put(root / f"{name}_T2w.nii.gz", "t2")
    Cohort(root, root / "derivatives/ptrt", **TASK, samples=2, seed=4).run()
    Cohort(root, root / "derivatives/ptrt", fill="t1c").run()
    return root / "derivatives/ptrt"


def test_a_bids_sidecar_leads_back_to_its_source(derivative):
    folder = derivative / "sub-01/ses-a/anat"
    assert sorted(path.name.removeprefix("sub-01_ses-a_run-1_") for path in folder.glob("*T2w*")) == [
        f"desc-{kind}_T2w.{suffix}" for kind in ("synth", "synthsd") for suffix in ("json", "nii.gz")
    ]
    guess = json.loads((folder / "sub-01_ses-a_ce-synth_run-1_desc-synth_T1w.json").read_text())
    assert "is a guess" in guess["Description"] and [uri[-10:-7] for uri in guess["Sources"]] == ["T1w", "T2w"]
    sidecar = json.loads((folder / "sub-01_ses-a_run-1_desc-synth_T2w.json").read_text())
    assert sidecar["Sources"] == ["bids:source:sub-01/ses-a/anat/sub-01_ses-a_run-1_T1w.nii.gz"]
    assert (sidecar["Synthesis"]["Samples"], sidecar["Synthesis"]["Seed"]) == (2, 4)
    assert json.loads((derivative / "dataset_description.json").read_text())["DatasetLinks"] == {"source": "../.."}


def test_the_bids_validator_accepts_the_derivative(derivative, tmp_path):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    validator = shutil.which("bids-validator-deno", path=search)
    if validator is None:
        pytest.skip("needs bids-validator-deno")

    def validate(folder):
        environment = {**os.environ, "PATH": search, "DENO_NO_UPDATE_CHECK": "1"}
        done = subprocess.run([validator, folder, "--json"], capture_output=True, text=True, env=environment)
        found = json.loads(done.stdout)
        return {issue["code"] for issue in found["issues"]["issues"] if issue["severity"] == "error"}, found["summary"]

    errors, summary = validate(derivative)
    assert (errors, sorted(summary["subjects"])) == (set(), ["01", "02"])
    broken = shutil.copytree(derivative, tmp_path / "broken")  # to show that it applies the rules of derivatives
    next(broken.glob("sub-01/*/anat/*.json")).write_text("{}")
    assert "SIDECAR_KEY_REQUIRED" in validate(broken)[0]


def test_results_pair_in_eval(derivative):
    pytest.importorskip("skimage")
    from ptrt.evaluation.pairing import pair_folders

    pairing = pair_folders(derivative.parents[1], [derivative])
    assert ([pair.contrast for pair in pairing.pairs], pairing.failed) == (["t2", "t2"], [])
    assert all("ce-synth" in remark.file for remark in pairing.unpaired)


@pytest.mark.parametrize(
    ("names", "target"),
    [
        ("A_T1 A_T2_FLAIR", "flair"),
        ("P/5_t1_mprage P/7_t2_tse", "t2"),
        ("P/raw_bet/t1_bet_raw P/raw_bet/t2_bet_raw", "t2"),
        ("A/A_301_T1W_3D A/A_501_FLAIR", "flair"),
        ("P_T2 P_pre_T1", "t1"),
        ("A/T1/NIFTI/A_T1 A/T2/NIFTI/A_T2", "t2"),
        ("imagesTr/c_1_0000 imagesTr/c_1_0001", "t2"),
        ("sub-1/anat/sub-1_T1w sub-1/anat/sub-1_acq-gad_T1w", "t1c"),
    ],
)
def test_eval_finds_the_real_scan_of_each_planned_result(tmp_path, out, names, target):
    pytest.importorskip("skimage")
    from ptrt.evaluation.pairing import pair_folders

    root = lay_out(tmp_path / "in", names)
    (root / "dataset.json").write_text('{"channel_names": {"0": "T1", "1": "T2"}}')
    [case] = Cohort(root, out, target=target).cases
    [pair] = pair_folders(root, [lay_out(out, case.output(target))]).pairs
    assert (pair.real.shown, pair.contrast) == (f"in/{names.split()[1]}.nii.gz", target)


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_throughput_benchmark_runs(root, tmp_path):
    from ptrt.benchmarks.cohort_throughput import main

    with pytest.raises(SystemExit, match="0"):
        main([str(root), "--scans", "3", "--json", str(tmp_path / "found.json")])
    found = json.loads((tmp_path / "found.json").read_text())
    assert (found["scans"], list(found["stage_seconds"])) == (3, ["reading", "inference", "writing"])
    assert min(found["peak_mb_by_fifth"]) > 20
