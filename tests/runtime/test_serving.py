"""The served model, on the real Triton server where `make test` has installed it."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from phantoms import coarse

import ptrt.runtime as runtime
from ptrt.benchmarks.triton_server import infer, serving
from ptrt.runtime import InputError, OutputError
from ptrt.runtime.serving import requests
from ptrt.runtime.serving.repository import write_repository

WHEEL = Path(sys.prefix, "triton-server")
T1, FLAIR, T2 = (gzip.compress(coarse(contrast).to_bytes()) for contrast in ("t1", "flair", "t2"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    (folder / "t1.nii.gz").write_bytes(T1)
    (folder / "flair.nii.gz").write_bytes(FLAIR)
    return folder


@pytest.fixture(scope="module")
def server(folder, ptrt):
    if not WHEEL.is_dir():
        pytest.skip("the Triton server is not installed")
    assert "--http-address=127.0.0.1" in ptrt("build", "--triton", "models", "--instances", 1, cwd=folder).stdout
    with serving(WHEEL, folder / "models") as running:
        yield running


@pytest.fixture(scope="module")
def expected(folder, ptrt):
    """What `ptrt synth` writes from one source, and from two."""
    ptrt("synth", "t1.nii.gz", "one.nii.gz", "--backend", "cpu", cwd=folder)
    ptrt("synth", "flair.nii.gz", "two.nii.gz", "--with", "t1.nii.gz", "--to", "t2", "--backend", "cpu", cwd=folder)
    return [(folder / name).read_bytes() for name in ("one.nii.gz", "two.nii.gz")]


@pytest.fixture(params=["http", "grpc"])
def ask(request, server):
    protocol = pytest.importorskip(f"tritonclient.{request.param}")
    with protocol.InferenceServerClient(getattr(server, request.param)) as client:
        yield lambda scans, **parameters: infer(protocol, client, scans, **parameters)


def test_one_source_and_several_give_the_command_s_files(ask, expected):
    assert ask({"T1": T1})[0] == ask({"T1": gzip.decompress(T1)}, target="T2")[0] == expected[0]
    image, report = ask({"T1": T1, "FLAIR": FLAIR}, target="t2", grid="flair")
    assert (image, json.loads(report)["sources"]) == (expected[1], ["flair", "t1"])


def test_bad_requests_fail_alone(ask, expected, folder):
    from tritonclient.utils import InferenceServerException

    header = coarse("t1").header.copy()
    header.set_data_shape((2000, 2000, 2000))
    for scans, parameters, cause in (
        ({"T1": T1[: len(T1) // 2]}, {}, "T1: cannot be read; it may be truncated"),
        ({"T1": b""}, {}, "T1: not a readable .nii or .nii.gz"),
        ({"T1": header.binaryblock + bytes(1000)}, {}, "T1: 2000x2000x2000 is over the limit"),
        ({"T1": str(folder / "t1.nii.gz").encode()}, {}, "has no NIfTI header"),
        ({"T1": T1}, {"model": "/etc"}, "there is no parameter 'model'"),
        ({"T1": T1}, {"target": "t1"}, "is already T1"),
        ({"T1": T1}, {"grid": "t2"}, "that of T2, which the request lacks"),
    ):
        with pytest.raises(InferenceServerException, match=cause) as failure:
            ask(scans, **parameters)
        assert failure.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    assert ask({"T1": T1})[0] == expected[0]


def test_a_wrong_sequence_fails_alone(ask, expected, real_data):
    from tritonclient.utils import InferenceServerException

    for scan in ("val/BraTS2021_00000/BraTS2021_00000_t1.nii.gz", "other/ISLES-0001_adc.nii.gz"):
        with pytest.raises(InferenceServerException, match="T2: its name says T2, but the image looks like"):
            ask({"T2": (real_data / scan).read_bytes()})
    assert ask({"T1": T1})[0] == expected[0]


def test_the_manual_s_client_runs(server, folder):
    pytest.importorskip("tritonclient.http")
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    command = [sys.executable, "-c", code.replace("127.0.0.1:8000", server.http)]
    assert json.loads(subprocess.check_output(command, cwd=folder))["target"] == "t2"
    assert nib.load(folder / "t2.nii.gz").shape == coarse("t1").shape


def test_the_model_was_loaded_once_and_logs_no_traceback(server, folder):
    log = (folder / "models.log").read_text()
    assert (log.count("loading: ptrt"), log.count("Traceback")) == (1, 0)


def test_the_server_recovers_when_its_python_process_is_killed(server, expected):
    protocol = pytest.importorskip("tritonclient.grpc")
    for pid in server.python_processes():
        os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + 120
    with protocol.InferenceServerClient(server.grpc) as client:
        while True:
            try:
                assert infer(protocol, client, {"T1": T1})[0] == expected[0]
                return
            except protocol.InferenceServerException:
                assert time.monotonic() < deadline
                time.sleep(0.5)


@pytest.mark.plain_install
def test_a_request_s_size_and_inputs_are_checked_before_it_is_read(synthesizer, monkeypatch):
    monkeypatch.setattr(requests, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match=r"T1: .* bytes are over the limit of 1,000"):
        requests.answer(synthesizer, {"T1": np.zeros(1001, np.uint8)}, {})
    for scans in ({}, dict.fromkeys(requests.INPUTS, b"")):
        with pytest.raises(InputError, match="give one, two or three"):
            requests.answer(synthesizer, scans, {})


@pytest.mark.plain_install
def test_a_synthesizer_takes_and_gives_bytes(synthesizer, tmp_path):
    result = synthesizer.run(T1, others={"flair": bytearray(gzip.decompress(FLAIR))}, source="t1", sd=True)
    same = synthesizer.run(coarse("t1"), others={"flair": coarse("flair")}, source="t1", sd=True)
    written = [path.read_bytes() for path in same.save(tmp_path / "t2.nii.gz")]
    assert [result.to_bytes(), result.to_bytes(deviation=True)] == written


@pytest.mark.plain_install
def test_a_repository_replaces_only_its_own_files(tmp_path):
    (tmp_path / "other-model").mkdir()
    written = write_repository(tmp_path, backend="cpu")
    assert "KIND_CPU" in (written / "config.pbtxt").read_text()
    with pytest.raises(OutputError, match="--overwrite"):
        write_repository(tmp_path)
    assert "KIND_AUTO" in (write_repository(tmp_path, overwrite=True) / "config.pbtxt").read_text()
    (written / "1/notes.txt").write_text("mine")
    with pytest.raises(OutputError, match=r"also holds 1.notes\.txt"):
        write_repository(tmp_path, overwrite=True)
    assert (tmp_path / "other-model").is_dir()


@pytest.mark.plain_install
def test_the_version(ptrt):
    assert ptrt("--version").stdout == f"ptrt {runtime.__version__}\n"
    assert f"## {runtime.__version__}\n" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
