"""Real engines, which TensorRT-RTX builds without a GPU."""

import pytest

from ptrt.runtime.backends.cuda.engines.builder import build_plan
from ptrt.runtime.backends.cuda.engines.keys import Profile, Target
from ptrt.runtime.backends.cuda.engines.library import load_library
from ptrt.runtime.backends.cuda.engines.store import EngineStore
from ptrt.runtime.backends.cuda.tensorrt import engine_batch
from ptrt.runtime.bundle.graphs import FP16, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.cache import EngineCache
from ptrt.runtime.core.errors import BackendUnavailable

pytest.importorskip("tensorrt_rtx")


def assert_plan(path, at_least):
    plan = EngineCache(path.parent, print).read(path.name)
    assert plan[1:4] == b"trt"
    assert len(plan) > at_least


@pytest.mark.parametrize(("precision", "kind", "bytes_per_weight"), [("fp16", "fp16", 2), ("int8", "qdq", 1)])
def test_the_bundled_model_builds_once(ptrt, tmp_path, precision, kind, bytes_per_weight):
    command = "build", "--arch", "sm_86", "--precision", precision, "--engines", tmp_path, "--from", "t1", "--to", "t2"
    first, second = ptrt(*command), ptrt(*command)
    bundle = Bundle()
    graphs = [name for name in bundle.manifest["graphs"] if name.startswith(f"t1-t2.{kind}")]
    assert [line.split()[0] for line in first.stdout.splitlines()] == sorted(graphs)
    assert first.stderr.count("Building") == len(graphs) > 0
    assert (second.stdout, second.stderr) == (first.stdout, "")
    weights = bundle.path("float.tensors").stat().st_size / 2
    for line in first.stdout.splitlines():
        assert_plan(tmp_path / line.split()[-1], 0.8 * weights * bytes_per_weight)


def test_the_paper_preset_builds(paper_bundle, tmp_path):
    bundle = Bundle(paper_bundle)
    store = EngineStore(
        load_library(rtx_only=True), Target("sm_80"), bundle, engine_batch(bundle.network), tmp_path, print
    )
    store.build(graph := Graph(bundle.network.tasks[0], FP16))
    assert_plan(tmp_path / store.name(graph), 0.8 * bundle.path("float.tensors").stat().st_size)


def test_a_graph_that_does_not_parse_gives_its_cause(tmp_path):
    bundle = Bundle()
    graph = Graph(bundle.network.tasks[0], FP16)
    (alone := tmp_path / graph.file).write_bytes(bundle.content(graph).graph)
    with pytest.raises(BackendUnavailable, match=r"cannot read \S+ \(.*(float\.tensors|\.table)"):
        build_plan(
            load_library(rtx_only=True), Target("sm_86"), alone, Profile.of(bundle.network, graph, 1), None, False
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("--arch", "sm_61"), "choose --arch from sm_75, sm_80"), (("--from", "t1", "--to", "t1"), "has no such task")],
)
def test_bad_choices_are_refused(ptrt, tmp_path, arguments, message):
    assert message in ptrt("build", "--engines", tmp_path / "engines", *arguments, status=2).stderr
    assert not list(tmp_path.iterdir())
