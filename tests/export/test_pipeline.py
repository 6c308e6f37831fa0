"""Train, export, calibrate and synthesise through the command line, as a user with their own data would."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom

torch = pytest.importorskip("torch")

from ptrt.calibration import calibrator, sparing  # noqa: E402
from ptrt.export import exporter, graphs  # noqa: E402
from ptrt.model.checkpoint import load_model, pack_model  # noqa: E402
from ptrt.runtime import AccuracyError, BundleError, OutputError, Synthesizer  # noqa: E402
from ptrt.runtime.backends.cpu.compiler import host_targets  # noqa: E402
from ptrt.runtime.bundle.agreement import REQUIRED_DB  # noqa: E402
from ptrt.runtime.bundle.manifest import BUNDLED, WEIGHTS, Bundle  # noqa: E402


@pytest.fixture(scope="module")
def trained(tmp_path_factory, phantom_cohort, ptrt):
    folder = tmp_path_factory.mktemp("own-model")
    ptrt(
        "train",
        phantom_cohort,
        "--out",
        folder / "run",
        "--width",
        0.25,
        "--from",
        "t1",
        "--steps",
        120,
        "--threads",
        1,
    )
    assert "agrees with PyTorch" in ptrt("export", folder / "run", "--threads", 1, cwd=folder).stdout
    return folder


@pytest.fixture
def bundle(trained, tmp_path):
    return shutil.copytree(trained / "ptrt-model", tmp_path / "bundle")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_tiny_model_beats_copying_the_source(bundle, phantom_cohort, ptrt, tmp_path):
    assert "admitted" in ptrt("calibrate", bundle, phantom_cohort).stdout
    source, real = phantom("t1", seed=99), phantom("t2", seed=99).get_fdata()
    nib.save(source, tmp_path / "new_t1.nii.gz")
    options = ("--model", bundle, "--backend", "cpu", "--report", "r.json")
    ptrt("synth", "new_t1.nii.gz", "out.nii.gz", *options, cwd=tmp_path)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["precision"], report["graph"]) == ("int8", "t1-t2.fused" if host_targets() else "t1-t2.int8")

    def error(image):
        voxels = image.get_fdata()
        return np.abs(voxels * (voxels * real).sum() / (voxels**2).sum() - real).mean()

    assert error(nib.load(tmp_path / "out.nii.gz")) < error(source) / 3
    checked = ptrt("verify", tmp_path / "new_t1.nii.gz", "--model", bundle).stdout
    assert all(row in checked for row in ("torch       fp32", "cpu         int8", "cpu         fp32"))


def test_an_uncalibrated_bundle_runs_in_float_and_says_so(bundle):
    with Synthesizer(bundle, backend="cpu") as synthesizer:
        result = synthesizer.run(phantom("t1"), source="t1")
        assert (result.precision, "ptrt calibrate" in result.notes[-1]) == ("fp32", True)
        with pytest.raises(BundleError, match="has no T1->FLAIR model"):
            synthesizer.run(phantom("t1"), source="t1", target="flair")


def test_a_gate_that_nothing_passes_leaves_the_bundle_alone(bundle, phantom_cohort, monkeypatch):
    monkeypatch.setitem(REQUIRED_DB, "int8", 120)
    before = contents(bundle)
    with pytest.raises(AccuracyError, match="no INT8 graph"):
        calibrator.calibrate(bundle, phantom_cohort, threads=2, say=lambda line: None)
    assert contents(bundle) == before


def test_sensitive_layers_stay_in_float(bundle, phantom_cohort, monkeypatch):
    def calibrated(aim):
        monkeypatch.setattr(sparing, "AIM_DB", aim)
        done = calibrator.calibrate(bundle, phantom_cohort, threads=2, say=lambda line: None)
        return done.manifest["graphs"]["t1-t2.int8"]

    integer, mixed = calibrated(0), calibrated(99)
    assert integer["float_layers"] == [] != mixed["float_layers"]
    assert mixed["agreement_db"] > integer["agreement_db"] + 3


def test_export_refuses_weights_that_could_overflow_fp16(trained, tmp_path):
    model, provenance = load_model(str(trained / "run/checkpoint.safetensors"))
    assert 1 < provenance["activation_peak"] < 1000
    (tmp_path / "recorded").write_bytes(pack_model(model, {"activation_peak": 30_000}))
    model.encoder.body.down[0][0].weight *= 1e5
    (tmp_path / "unrecorded").write_bytes(pack_model(model, provenance))
    for name in ("recorded", "unrecorded"):
        with pytest.raises(AccuracyError, match="FP16 could overflow"):
            exporter.export(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_writes_nothing_if_a_graph_is_wrong(trained, tmp_path, monkeypatch):
    def swapping_a_sum(model, honest=graphs.to_fp16):
        model = honest(model)
        next(node for node in model.graph.node if node.op_type == "Add").op_type = "Sub"
        return model

    monkeypatch.setattr(exporter, "to_fp16", swapping_a_sum)
    with pytest.raises(AccuracyError, match=r"t1-t2\.fp16 agrees with PyTorch to"):
        exporter.export(trained / "run", tmp_path / "out", steps=1, say=lambda line: None)
    assert not list(tmp_path.iterdir())


def test_export_replaces_only_a_bare_bundle(trained, bundle):
    with pytest.raises(OutputError, match="--overwrite"):
        exporter.export(trained / "run", bundle)
    (bundle / "notes.txt").write_text("mine")
    for folder in (bundle, trained / "run"):
        with pytest.raises(OutputError):
            exporter.export(trained / "run", folder, overwrite=True)
    assert (bundle / "notes.txt").read_text() == "mine"


def test_the_bundled_model_opens_whole_and_holds_no_path():
    bundle = Bundle()
    assert {*bundle.manifest["files"], "manifest.json"} == set(contents(BUNDLED))
    assert not any(b"site-packages" in bundle.path(name).read_bytes() for name in bundle.manifest["files"])
    assert len(load_model(str(bundle.path(WEIGHTS)))[0].architecture.tasks) == 28
    assert len(bundle.manifest["graphs"]) == 280, "every task, in every kind, with and without noise"
    assert len([name for name in bundle.manifest["files"] if ".fp16." in name and name.endswith(".onnx")]) == 6
