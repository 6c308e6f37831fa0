"""The onnx-cuda back end on a fake GPU, with a session that keeps the rules of ONNX Runtime's graph capture."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from fake_gpu import FakeGpu, assert_mixed, mixing_network, onnx_network, random_slices

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda import onnx_cuda
from ptrt.runtime.backends.cuda.onnx_cuda import PROVIDER, OnnxCudaBackend
from ptrt.runtime.backends.cuda.replay import Bucket
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BackendUnavailable
from ptrt.runtime.core.onnx_sessions import loadable, onnxruntime
from ptrt.runtime.core.tasks import Task

TASK = Task(("t1",), "t2")
SLICES = random_slices(Bundle().network.context_slices, 10)


class Binding(dict):
    def bind_input(self, name, device, index, dtype, shape, address):
        assert (device, index, dtype) == ("cuda", 0, np.float32)
        self[name] = address, shape

    bind_output = bind_input


class Session:
    def __init__(self, library, content, provider):
        self.library, self.network = library, library.network_of(content)
        self.stream, self.captured = int(provider["user_compute_stream"]), None

    def get_providers(self):
        return ["CPUExecutionProvider"] if self.library.fail == "provider" else [PROVIDER, "CPUExecutionProvider"]

    def io_binding(self):
        return Binding()

    def run_with_iobinding(self, binding):
        if self.library.fail == "run":
            raise RuntimeError("CUDNN failure\nin Conv")
        self.library.threads.add(threading.get_ident())
        self.captured = self.captured or dict(binding)  # a replay ignores later bindings
        self.library.gpu.enqueue_network(self.stream, self.network, self.captured)


class FakeRuntime:
    preloaded = False

    def __init__(self):
        self.gpu, self.fail, self.network_of = FakeGpu(), None, lambda content: mixing_network
        self.opened, self.threads, self.alive = [], set(), weakref.WeakSet()

    def get_available_providers(self):
        return ["CPUExecutionProvider", *[PROVIDER] * (self.preloaded and self.fail != "build")]

    def preload_dlls(self):
        self.preloaded = True
        print("Failed to load libcufft")

    def InferenceSession(self, model, options, providers, enable_fallback):
        ((name, provider),) = providers
        assert (name, provider["enable_cuda_graph"], enable_fallback) == (PROVIDER, "1", 0)
        assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
        if self.fail == "session":
            raise Exception("nodes are assigned to the default CPU EP")
        self.opened.append(SimpleNamespace(model=model, options=options, provider=provider))
        self.alive.add(session := Session(self, (model, self.tensors), provider))
        return session

    def open(self, precision="fp16", batch=4, bundle=None):
        return OnnxCudaBackend(Bundle(bundle), Settings(precision, batch=batch), self.gpu)


@pytest.fixture
def library(monkeypatch):
    fake = FakeRuntime()
    monkeypatch.setattr(onnx_cuda, "onnxruntime", lambda: fake)
    monkeypatch.setattr(OnnxCudaBackend, "best_batch", 4)

    def remembering(model, tensors, options):
        fake.tensors = tensors
        return nullcontext(model)

    monkeypatch.setattr(onnx_cuda, "loadable", remembering)
    return fake


@pytest.mark.parametrize(("precision", "noisy", "required"), [("fp16", True, 50), ("fp32", False, 70)])
def test_it_answers_the_probe_quietly(library, capsys, precision, noisy, required):
    library.network_of = onnx_network
    with library.open(precision, batch=2) as backend:
        assert min(backend.prove(task, noisy) for task in (TASK, Task(("t2", "t1"), "flair"))) > required
    assert len(library.opened) == 2
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("precision", "use_tf32"), [("fp16", "1"), ("fp32", "0")])
def test_only_fp32_goes_without_tensor_cores(library, precision, use_tf32):
    with library.open(precision) as backend:
        backend.run_unproven(SLICES, TASK)
    assert {opened.provider["use_tf32"] for opened in library.opened} == {use_tf32}


def test_each_bucket_has_one_session_and_one_thread_calls_them_all(library):
    other = random_slices(SLICES.context, 10, seed=1, spacing=0.4)
    with library.open() as backend, ThreadPoolExecutor(1) as pool:
        assert_mixed(backend.run_unproven(SLICES, TASK), SLICES)
        assert_mixed(pool.submit(backend.run_unproven, other, TASK).result(), other)
    assert (len(library.opened), len(library.threads), library.gpu.counts["capture"]) == (2, 1, 0)
    assert (len(library.alive), library.gpu.closed) == (0, True)


def test_the_session_unused_for_longest_makes_room(library, monkeypatch):
    monkeypatch.setattr(onnx_cuda, "MAX_SESSIONS", 2)
    opened = []
    with library.open() as backend:
        for side in (32, 64, 32, 96, 32, 64):
            slices = random_slices(SLICES.context, 1, sides=(side, side))
            assert_mixed(backend.run_unproven(slices, TASK), slices)
            opened.append(len(library.opened))
        assert (opened, len(library.alive)) == ([1, 2, 2, 3, 3, 4], 2)


def test_fixed_shapes_leave_no_shape_arithmetic_for_the_cpu(library, request, tmp_path):
    onnx = pytest.importorskip("onnx")  # before asking for the bundle, which a plain install cannot make
    with library.open(bundle=request.getfixturevalue("paper_bundle")) as backend:
        backend.launch_for(backend.lanes[0], Bucket(backend.graph(backend.network.tasks[0]), 2, 64, 96))()
    model, options = library.opened[0].model, library.opened[0].options
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded := tmp_path / "folded.onnx")
    with loadable(model, library.tensors, options) as source:
        session = onnxruntime().InferenceSession(source, options, providers=["CPUExecutionProvider"])
    assert session.get_outputs()[0].shape == [2, 1, 64, 96]
    assert "Shape" not in {node.op_type for node in onnx.load(folded, load_external_data=False).graph.node}


@pytest.mark.parametrize(
    ("fail", "cause"),
    [("session", "default CPU EP"), ("provider", "provider did not load"), ("run", "CUDNN failure in Conv")],
)
def test_it_never_falls_back(library, fail, cause):
    with library.open() as backend:
        library.fail = fail
        with pytest.raises(BackendUnavailable, match=rf"^onnx-cuda cannot run t1-t2.fp16 on the GPU \(.*{cause}\)"):
            backend.run_unproven(SLICES, TASK)
        library.fail = None
        assert_mixed(backend.run_unproven(SLICES, TASK), SLICES)


def test_the_cpu_build_is_refused_with_the_swap(library):
    library.fail = "build"
    with pytest.raises(BackendUnavailable, match=r"no CUDA provider; run `pip uninstall .*onnxruntime-gpu"):
        library.open()
    assert library.gpu.closed
