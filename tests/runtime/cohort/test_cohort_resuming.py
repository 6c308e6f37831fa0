"""What a second run keeps, makes again, and refuses to replace."""

import json
import os
import shutil
import tarfile
import threading
from pathlib import Path

import nibabel as nib
import pytest
from cohorts import TASK, outputs, put

from ptrt.runtime import OutputError
from ptrt.runtime.bundle.manifest import BUNDLED, manifest_hash
from ptrt.runtime.cohort import Cohort, batch, store, summary, worker

RELEASED = Path(__file__).parents[2] / "released/cohort-2.tar.xz"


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
