"""What earlier releases wrote still opens whole. Each archive is a tiny model that its release trained on phantoms."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from phantoms import phantom

from ptrt.runtime import Synthesizer
from ptrt.runtime.backends.cpu.compiler import host_targets
from ptrt.runtime.backends.cpu.layout import AVX2
from ptrt.runtime.bundle.manifest import FORMAT_VERSION, Bundle

pytestmark = pytest.mark.plain_install


@pytest.fixture(params=sorted((Path(__file__).parents[2] / "released").glob("format-*")), ids=lambda path: path.name)
def released(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


@pytest.mark.parametrize("path", [("cpu", "int8"), ("cpu", "fp32"), ("torch", "fp32")], ids="-".join)
def test_a_bundle_gives_the_answers_that_its_release_stored(released, path):
    if path[0] == "torch":
        pytest.importorskip("torch")
    if (
        path[1] == "int8"
        and host_targets() == (AVX2,)
        and "t1-t2.fused" not in Bundle(released / "bundle").manifest["graphs"]
    ):
        pytest.skip("without VNNI, ONNX Runtime's sums saturate on this graph, and its own release refuses it too")
    with Synthesizer(released / "bundle", backend=path[0], precision=path[1]) as synthesizer:
        for samples in (None, 2):
            result = synthesizer.run(phantom("t1", seed=9), source="t1", samples=samples)
            assert result.probe_db > (35 if path[1] == "int8" else 100)
            assert np.corrcoef(result.image.get_fdata().ravel(), phantom("t2", 9).get_fdata().ravel())[0, 1] > 0.9


def test_a_bundle_can_be_calibrated_again(released, phantom_cohort, monkeypatch):
    pytest.importorskip("torch")
    from ptrt.calibration import calibrator, examples

    monkeypatch.setattr(examples, "MOST_SLICES_EACH", 2)
    before = Bundle(released / "bundle").manifest["graphs"]
    after = calibrator.calibrate(released / "bundle", phantom_cohort).manifest
    assert after["format_version"] == FORMAT_VERSION
    assert after["graphs"].keys() >= {*before, "t1-t2.fused", "t1-t2.fused.noisy"}


def test_a_run_resumes(released, phantom_cohort, ptrt):
    pytest.importorskip("torch")
    from ptrt.runtime.backends.weights import load_weights

    before = load_weights(released / "run")[1]
    ptrt("train", phantom_cohort, "--out", released / "run", "--resume", "--steps", 2, "--threads", 1)
    after = load_weights(released / "run")[1]
    assert after["steps"] == before["steps"] + 2
    assert after["validation"]["t1-t2"]["ssim"] == pytest.approx(before["validation"]["t1-t2"]["ssim"], abs=1)
