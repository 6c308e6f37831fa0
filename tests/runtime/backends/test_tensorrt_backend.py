"""The tensorrt back end and `ptrt build`, on a fake GPU with a fake TensorRT."""

import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from fake_gpu import FakeGpu, assert_mixed, onnx_network, random_slices
from fake_tensorrt import FakeTensorRT

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda import prebuild, replay, starting, tensorrt
from ptrt.runtime.backends.cuda.driver import gpu_problem
from ptrt.runtime.backends.cuda.engines import library, store
from ptrt.runtime.backends.cuda.engines.execution import Engine
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import AccuracyError, BackendUnavailable, InputError, OutputError
from ptrt.runtime.core.onnx_sessions import onnxruntime
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import MAX_SIDE

pytestmark = pytest.mark.plain_install

TASK, OTHER_TASK = Task(("t1",), "t2"), Task(("t2",), "flair")
CONTEXT = Bundle().network.context_slices
SLICES = random_slices(CONTEXT, 22)
either_library = pytest.mark.parametrize("rtx", [False, True], ids=["tensorrt", "rtx"])


class Machine:
    """Each back end that it opens stands for a new process, which shares only the cache with the last."""

    def __init__(self, monkeypatch, engines):
        self.engines, self.notices, self.monkeypatch = engines, [], monkeypatch

    def install(self, **options):
        self.trt = FakeTensorRT(None, **options)
        for module in (tensorrt, prebuild):
            self.monkeypatch.setattr(module, "load_library", lambda **_: self.trt.library)
        self.monkeypatch.setattr(starting, "Gpu", self.new_gpu)
        self.monkeypatch.setattr(prebuild, "gpu_problem", lambda: None)
        return self.trt

    def new_gpu(self, index=0, **options):
        self.trt.gpu = FakeGpu(**options)
        return self.trt.gpu

    def open(self, precision="fp16", batch=4, **gpu):
        settings = Settings(precision, batch=batch, engines=self.engines, notify=self.notices.append)
        return tensorrt.TensorRTBackend(Bundle(), settings, self.new_gpu(**gpu))

    def run(self, task=TASK, **options):
        self.notices.clear()
        with self.open(**options) as backend:
            assert_mixed(backend.run_unproven(SLICES, task), SLICES)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path / "engines")


@pytest.mark.parametrize(("precision", "kind", "required"), [("fp16", "fp16", 50), ("int8", "qdq", 30)])
def test_it_answers_the_probe_with_the_graph_of_its_precision(machine, precision, kind, required):
    if kind == "qdq" and onnxruntime().__version__ < "1.30":
        pytest.skip("ONNX Runtime stands in for TensorRT here, and 1.23 runs FP16 Q/DQ graphs wrongly")
    trt = machine.install(network_of=onnx_network)
    with machine.open(precision, batch=2) as backend:
        assert backend.prove(TASK) > required
        assert backend.device == "Fake A100"
    assert [build.file for build in trt.builds] == [f"t1-t2.{kind}.onnx"]


def test_six_engines_serve_every_task_by_refitting(machine):
    trt = machine.install()
    with machine.open() as backend:
        for task, noisy in product(backend.network.tasks, (False, True)):
            backend.store.engine(backend.graph(task, noisy))
    assert (len(trt.builds), len(trt.refits), len(list(machine.engines.glob("*.engine")))) == (6, 50, 6)


def test_a_refitted_engine_answers_its_own_task_and_leaves_the_others_theirs(machine):
    trt, tasks = machine.install(network_of=onnx_network), [OTHER_TASK, TASK, Task(("t2", "t1", "t1c"), "flair")]
    with machine.open(batch=2) as backend:
        assert min(backend.answer_probe(task, False) for task in tasks * 2) > 50
    assert (len(trt.builds), trt.refits) == (2, ["t2-flair.fp16.onnx", "t2+t1+t1c-flair.fp16.onnx"])


def test_a_refit_that_fails_or_does_nothing_gives_no_image(machine, monkeypatch):
    trt = machine.install(network_of=onnx_network)
    trt.failing = {"refit"}
    with machine.open(batch=2) as backend:
        with pytest.raises(BackendUnavailable, match="cannot refit"):
            backend.prove(OTHER_TASK)
        monkeypatch.setattr(Engine, "refit", lambda engine, file: None)
        with pytest.raises(AccuracyError, match="fails the bundle's probe"):
            backend.prove(OTHER_TASK)


def test_several_sources_and_the_deviation_reach_their_places(machine):
    machine.install()
    for spacing in (2.0, 0.4):
        slices = random_slices(CONTEXT, 22, spacing=spacing, sources=3)
        with machine.open() as backend:
            image, deviation = backend.all_outputs(slices, Task(("t1", "flair", "t1c"), "t2"))
        assert_mixed(image, slices)
        assert_mixed(-deviation, slices)


def test_captured_graphs_and_contexts_are_bounded(machine, monkeypatch):
    monkeypatch.setattr(replay, "MOST_LAUNCHES", 10)
    machine.install()
    with machine.open() as backend:
        for side in (64, 96, 128, 160, 64):
            slices = random_slices(CONTEXT, 22, sides=(side, 96))
            assert_mixed(backend.run_unproven(slices, TASK), slices)
            contexts = len(backend.store.engine(backend.graph(TASK))._contexts)
            assert contexts == sum(len(lane.launches) for lane in backend.lanes) <= 10
        assert backend.gpu.counts["destroy_graphs"] >= 2


def test_one_engine_s_build_holds_up_no_other_task(machine, monkeypatch):
    machine.install(network_of=onnx_network, rtx=True)
    building, may_end = threading.Event(), threading.Event()
    with machine.open() as backend, ThreadPoolExecutor(1) as pool:
        backend.prove(TASK)
        build = store.build_plan
        monkeypatch.setattr(store, "build_plan", lambda *given: (building.set(), may_end.wait(60), build(*given))[2])
        slow = pool.submit(backend.prove, OTHER_TASK)
        assert building.wait(60)
        assert backend.run(SLICES.select(slice(20, 22)), TASK).any() and not slow.done()
        may_end.set()
        assert slow.result() > 50


def test_a_wrong_engine_fails_the_probe(machine):
    machine.install()
    with machine.open() as backend, pytest.raises(AccuracyError, match="fails the bundle's probe"):
        backend.run(SLICES, TASK)


def test_the_profile_covers_every_bucket_within_a_small_gpu(machine):
    trt = machine.install()
    with machine.open(batch=None) as backend:
        backend.run_unproven(SLICES, TASK, Draw(0, 0))
        lanes, planes = len(backend.lanes), backend.network.noise_planes
    assert trt.builds[0].shapes == {
        name: ((1, channels, 32, 32), (16, channels, 192, 160), (16, channels, MAX_SIDE, MAX_SIDE))
        for name, channels in (("stack", CONTEXT), ("noise", planes))
    }
    assert trt.builds[0].workspace * lanes <= 2 * 2**30


@either_library
def test_each_bucket_has_a_context_and_only_a_lane_shares_scratch(machine, rtx):
    trt = machine.install(rtx=rtx)
    with machine.open() as backend:
        for task, draw in ((TASK, None), (OTHER_TASK, None), (TASK, Draw(0, 0)), (TASK, None)):
            answer = backend.run_unproven(SLICES, task, draw)
        assert_mixed(answer, SLICES)
        assert len(trt.contexts) == sum(len(lane.launches) for lane in backend.lanes) == trt.gpu.counts["capture"]
    users = defaultdict(set)
    for context in trt.contexts:
        users[context.scratch] |= context.streams
    # A block for each lane, and a larger one when the noisy engine came.
    assert sorted(map(sorted, users.values())) == [[1], [1], [2], [2], [3], [3], [4], [4]]


@either_library
def test_closing_frees_tensorrt_before_the_gpu(machine, rtx):
    trt, alive_at_close = machine.install(rtx=rtx), []
    with machine.open() as backend:
        backend.run_unproven(SLICES, TASK)
        assert trt.alive
        trt.gpu.close = lambda: alive_at_close.append(len(trt.alive))
    assert alive_at_close == [0]


@either_library
def test_first_use_builds_and_says_so(machine, rtx):
    trt = machine.install(rtx=rtx)
    machine.run()
    assert machine.notices == [
        f"Building the t1-t2.fp16 engine for Fake A100 with {trt.library.title}; it will be kept in {machine.engines}"
    ]
    machine.run(batch=1)
    assert (machine.notices, len(trt.builds)) == ([], 1)
    machine.run(batch=17)
    assert len(trt.builds) == 2


@pytest.mark.parametrize("damage", ["emptied", "cut short", "one bit", "refused"])
def test_a_stale_or_damaged_engine_is_rebuilt(machine, damage):
    trt = machine.install()
    machine.run()
    (entry,) = machine.engines.glob("*.engine")
    good = entry.read_bytes()
    entry.write_bytes({"emptied": b"", "cut short": good[:-9], "one bit": b"z" + good[1:], "refused": good}[damage])
    trt.failing = {"load build 1"} if damage == "refused" else set()
    machine.run()
    assert [notice.split()[0] for notice in machine.notices] == ["Rebuilding"]
    machine.run()
    assert (machine.notices, len(trt.builds)) == ([], 2)


def test_a_cache_that_cannot_be_written_costs_only_time(machine, tmp_path):
    machine.install()
    (tmp_path / "file").touch()
    machine.engines = tmp_path / "file" / "engines"
    machine.run()
    assert machine.notices[1].startswith(f"The engine will be built again next time: {machine.engines}: cannot write")


def test_timings_pass_from_build_to_build_until_cuda_changes(machine):
    trt = machine.install()
    machine.run(TASK)
    machine.run(batch=17)
    trt.cuda = b"13.0"
    machine.run(batch=18)
    assert [build.timings for build in trt.builds] == [b"", b"12.6 timed", b""]


def test_rtx_keeps_its_compiled_kernels_and_survives_their_refusal(machine):
    trt = machine.install(rtx=True)
    machine.run()
    machine.run(name="Fake A30")
    assert trt.kernels_offered == []
    trt.failing = {"kernels"}
    machine.run()
    assert (trt.kernels_offered, len(trt.builds)) == ([b"kernels"], 1)


@pytest.mark.parametrize(
    ("capability", "failing", "asked"),
    [((8, 6), set(), 86), ((9, 0), set(), "current"), ((9, 0), {"build for current"}, None)],
)
def test_rtx_builds_for_the_gpu_at_hand(machine, capability, failing, asked):
    trt = machine.install(rtx=True)
    trt.failing = failing
    machine.run(capability=capability)
    assert [(build.capability, build.flags) for build in trt.builds] == [(asked, {"user allocation"})]


def test_an_engine_built_ahead_is_found_in_a_carried_cache(machine, tmp_path):
    trt = machine.install(rtx=True)
    built = prebuild.build_engines(Bundle(), arch="sm_86", engines=tmp_path / "elsewhere", tasks=[TASK])
    assert [(one.graph.name, one.probe_db) for one in built] == [("t1-t2.fp16", None), ("t1-t2.fp16.noisy", None)]
    assert trt.gpu is None
    (tmp_path / "elsewhere").rename(machine.engines)
    machine.run(name="Fake RTX 3060", capability=(8, 6))
    assert (machine.notices, len(trt.builds)) == ([], 2)


def test_building_on_a_gpu_proves_each_engine(machine, monkeypatch):
    monkeypatch.setattr(tensorrt.TensorRTBackend, "best_batch", 2)
    trt = machine.install(network_of=onnx_network)
    assert prebuild.tensorrt_can_build() is None
    built = prebuild.build_engines(Bundle(), engines=machine.engines, tasks=[TASK])
    assert [one.probe_db > 50 for one in built] == [True, True]
    assert {one.path for one in built} == set(machine.engines.glob("*.engine"))
    assert trt.gpu.closed


def test_building_refuses_before_it_starts(machine, tmp_path):
    trt = machine.install(rtx=True)
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="cannot write there"):
        prebuild.build_engines(Bundle(), arch="sm_86", engines=tmp_path / "file" / "engines")
    with pytest.raises(InputError, match="choose --arch from sm_80, sm_86"):
        prebuild.build_engines(Bundle(), arch="sm_90")
    with pytest.raises(InputError, match="choose --precision fp16 or int8"):
        prebuild.build_engines(Bundle(), precision="fp32")
    assert trt.builds == []


@pytest.mark.parametrize("step", ["builder", "parse", "build", "load", "context", "execute", "capturable"])
def test_each_failure_is_one_line_with_its_first_cause(machine, step):
    trt = machine.install(rtx=step == "capturable")
    trt.failing = {step}
    with pytest.raises(BackendUnavailable, match=rf"^TensorRT\S* 10.3.0 cannot .+ \(Error Code 9: {step} went wrong\)"):
        machine.run(batch=32)
    assert trt.gpu.closed
    assert bool(list(machine.engines.glob("*.engine"))) == (step in ("context", "execute", "capturable"))


def test_a_constructor_that_fails_frees_the_gpu(machine, tmp_path):
    trt = machine.install()
    with pytest.raises(BackendUnavailable, match="OUT_OF_MEMORY"):
        machine.open(fail="new_stream")
    assert trt.gpu.closed
    machine.engines.touch()
    with pytest.raises(OutputError, match="is not a folder"):
        machine.open()
    assert trt.gpu.closed


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, r"TensorRT is not installed; run `pip install tensorrt-cu1"),
        ("raise OSError('no libnvinfer.so.10')", r"installed but does not load \(no libnvinfer.so.10\)"),
        ("__version__ = '8.6.2'", "tensorrt 8.6.2 is older than 10.3"),
    ],
)
def test_an_unusable_library_is_named(monkeypatch, tmp_path, source, message):
    (tmp_path / "tensorrt.py").write_text(source or "")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", None)  # so that undoing it also forgets this import
    del sys.modules["tensorrt"]
    monkeypatch.setattr(library, "find_spec", lambda module: source and module == "tensorrt")
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    gpu = FakeGpu()
    with pytest.raises(BackendUnavailable, match=message):
        tensorrt.TensorRTBackend(Bundle(), Settings("fp16"), gpu)
    assert gpu.closed


@pytest.mark.skipif(not gpu_problem(), reason="this machine has a GPU")
def test_without_a_gpu_it_refuses(ptrt):
    with pytest.raises(BackendUnavailable, match=r"^no usable GPU"):
        tensorrt.TensorRTBackend(Bundle(), Settings("fp16"))
    (line,) = ptrt("build", status=2).stderr.splitlines()
    assert line == f"ptrt: {prebuild.tensorrt_can_build()}"
    assert "--arch" in line
