"""Which back end `auto` takes, and when it thinks again. The GPUs here are stand-ins that run on the CPU."""

import platform

import pytest
from phantoms import coarse

from ptrt.runtime import BackendUnavailable, PtrtError, Synthesizer, Task
from ptrt.runtime.backends import estimates, selection
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cpu.layout import AVX512
from ptrt.runtime.backends.cpu.onnx_cpu import OnnxCpuBackend
from ptrt.runtime.backends.cuda import driver
from ptrt.runtime.backends.registry import BACKENDS, open_backend
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core import onnx_sessions

pytestmark = pytest.mark.plain_install

TASK = Task(("t1",), "t2")


@pytest.fixture
def working(monkeypatch):
    """The names of the GPU back ends that start."""
    names = {"torch-cuda"}

    def opened(name, bundle, settings):
        if not BACKENDS[name].on_gpu:
            return open_backend(name, bundle, settings)
        if name not in names:
            raise BackendUnavailable(f"{name} is out of memory")
        return type("StandIn", (OnnxCpuBackend,), {"name": name})(bundle, Settings("fp16"))

    monkeypatch.setattr(selection, "open_backend", opened)
    monkeypatch.setattr(selection, "gpu_problem", lambda: None)
    monkeypatch.setattr(selection, "load_driver", object)
    monkeypatch.setattr(estimates, "host_targets", lambda: (AVX512,))
    return names


def selector(scans=None):
    return selection.Selector(Bundle(), "auto", None, 2, None, print, scans)


@pytest.mark.parametrize(
    ("scans", "samples", "taken"),
    [(1, None, "cpu"), (1, 200, "torch-cuda"), (100, None, "torch-cuda"), (None, None, "torch-cuda")],
)
def test_auto_takes_what_finishes_first(working, scans, samples, taken):
    choice = selector(scans).choose(TASK, samples)
    assert choice.backend.name == taken
    assert taken != "cpu" or choice.passed_over == ()


def test_a_passing_failure_is_tried_again_ever_less_often(working, monkeypatch):
    working.clear()
    clock, chooser = [1000.0], selector()
    monkeypatch.setattr(selection.time, "monotonic", lambda: clock[0])

    def after(seconds):
        clock[0] += seconds
        return chooser.choose(TASK)

    assert "out of memory" in after(0).passed_over[0]
    assert after(61).backend.name == "cpu"
    working.add("tensorrt")
    assert after(61).backend.name == "cpu"
    assert after(61)[:2] == (after(10**6).backend, ()) and after(0).backend.name == "tensorrt"


def test_a_back_end_that_fails_at_work_is_opened_anew():
    with Synthesizer(backend="cpu") as synthesizer:
        expected = synthesizer.run(coarse("t1"), source="t1").to_bytes()

        def fault(*_):
            raise PtrtError("the device fell off the bus")

        synthesizer._selector.choose(TASK).backend._compute = fault
        with pytest.raises(PtrtError, match="fell off"):
            synthesizer.run(coarse("t1"), source="t1")
        # Another thread's failure may also come between this one's choice and its turn.
        backend = synthesizer._selector.choose(TASK).backend
        backend.prove = lambda *_: synthesizer._selector.discard(backend)
        assert synthesizer.run(coarse("t1"), source="t1").to_bytes() == expected


@pytest.mark.parametrize(
    ("cuda", "is_jetson", "library", "command"),
    [
        ((12, 4), False, "tensorrt", "pip install tensorrt-cu12 'cuda-bindings<13'"),
        ((12, 4), False, "tensorrt-rtx", "pip install tensorrt-rtx-cu12 'cuda-bindings<13'"),
        (None, False, "tensorrt-rtx", "pip install tensorrt-rtx-cu13 'cuda-bindings<14'"),
        ((12, 6), True, "tensorrt", "sudo apt install nvidia-jetpack"),
        ((12, 6), True, None, "pip install 'cuda-bindings<13'"),
    ],
)
def test_an_install_hint_suits_the_driver(monkeypatch, tmp_path, cuda, is_jetson, library, command):
    monkeypatch.setattr(driver, "served_cuda", lambda: cuda)
    monkeypatch.setattr(driver, "JETSON_RELEASE", tmp_path if is_jetson else tmp_path / "absent")
    assert f"`{command}`" in driver.install_for_driver(library)


@pytest.mark.parametrize(
    ("online", "trial", "refused"), [("0-3", "import os; os.abort()", True), ("0-7", "1/0", False), ("0-3", "", False)]
)
def test_arm_cores_that_are_offline_are_refused_if_onnx_runtime_would_abort(
    monkeypatch, tmp_path, online, trial, refused
):
    (tmp_path / "present").write_text("0-7\n")
    (tmp_path / "online").write_text(f"{online}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(onnx_sessions, "CPUS", tmp_path)
    monkeypatch.setattr(onnx_sessions, "TRIAL", trial)
    if refused:
        with pytest.raises(BackendUnavailable, match="nvpmodel"):
            onnx_sessions.onnxruntime.__wrapped__()
    else:
        assert onnx_sessions.onnxruntime.__wrapped__().__name__ == "onnxruntime"
