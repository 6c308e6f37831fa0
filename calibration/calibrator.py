"""`ptrt calibrate`: add to a bundle the INT8 graphs that pass the gate."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ptrt.calibration.cpu_graph import cpu_graph
from ptrt.calibration.examples import Example, Examples, load_examples
from ptrt.calibration.fitting import Fit, FloatLayers, fit
from ptrt.calibration.fused_graph import CannotFuse, fused_graph
from ptrt.calibration.gate import MAX_SSIM_LOST, Gate, Verdict
from ptrt.calibration.qdq_graph import qdq_graph
from ptrt.calibration.topology import Topology
from ptrt.export.blueprints import FusedBlueprint, OnnxBlueprint, whole_model
from ptrt.export.draft import Draft
from ptrt.export.exporter import backend_of_kind, check_bundle_output, probe_agreement
from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.bundle.agreement import REQUIRED_DB
from ptrt.runtime.bundle.graphs import FP32, FUSED, INT8, QDQ, Graph
from ptrt.runtime.bundle.manifest import FORMAT_VERSION, Bundle
from ptrt.runtime.core.errors import AccuracyError, InputError
from ptrt.runtime.core.files import atomic_folder
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.slices import Draw

BUILDERS = {INT8: cpu_graph, QDQ: qdq_graph}
EIGHT_BIT = (*BUILDERS, FUSED)
DRAW = Draw(seed=1, number=0)


def calibrate(folder: Path, data: Path, *, threads: int = 1, say: Callable[[str], None] = print) -> Bundle:
    """Replaces any earlier INT8 graphs. If none passes, the bundle is left as it was and AccuracyError is raised."""
    bundle = Bundle(folder)
    check_bundle_output(folder, overwrite=True)
    fitting, judging = load_examples(data, bundle.network, threads)
    tasks = [task for task in bundle.network.tasks if fitting.of(task) and judging.of(task)]
    if not tasks:
        raise InputError(f"{data}: no task has the contrasts of one subject to calibrate on and another to check on")
    if left := [str(task) for task in bundle.network.tasks if task not in tasks]:
        say(f"these stay in float, as too few subjects have their contrasts: {', '.join(left)}")
    fits = _float_graphs(bundle, tasks, fitting)
    say(f"calibrating on {len(fits[tasks[0]][0].feeds)} slices a task, of {len(fitting.of(tasks[0]))} subjects")
    fit(list(fits.values()), threads)

    with atomic_folder(folder.resolve()) as staging, ThreadPoolExecutor(threads) as pool:
        draft, floats = _draft_without_int8(bundle, staging), {}
        for kind, build in BUILDERS.items():
            layers = FloatLayers(build, bundle.network.context_slices // 2)
            floats[kind] = kept = dict(zip(tasks, pool.map(layers.of, (fits[task][0] for task in tasks)), strict=True))
            draft.add_graphs(kind, ((t, [OnnxBlueprint(layers.built(f, kept[t])) for f in fits[t]]) for t in tasks))
        try:
            fused = pool.map(
                lambda t: [FusedBlueprint(fused_graph(f.graph, f.ranges, f.weights)) for f in fits[t]], tasks
            )
            draft.add_graphs(FUSED, zip(tasks, fused, strict=True))
        except CannotFuse as cause:
            say(f"{cause}, so a CPU will run this model in ONNX Runtime")

        candidate, admitted, rejected = draft.seal(), list[Graph](), list[Graph]()
        threads_each = max(1, threads // len(tasks))
        for judged in pool.map(lambda task: _judge(candidate, task, judging.of(task), threads_each), tasks):
            for graph, (verdict, measured) in judged.items():
                in_float = floats[graph.kind][graph.task] if graph.kind in floats else []
                say(
                    f"{graph.name:28} {verdict.agreement_db:.1f} dB, SSIM {-verdict.ssim_lost:+.2f}, "
                    f"{len(in_float)} layers in float: {'admitted' if verdict.passes else 'REJECTED'}"
                )
                draft.record(graph, **measured, float_layers=in_float)
                (admitted if verdict.passes else rejected).append(graph)
        if not admitted:
            raise AccuracyError(
                f"no INT8 graph reached {REQUIRED_DB['int8']:.0f} dB with at most {MAX_SSIM_LOST} points of SSIM lost; "
                f"{folder} is unchanged, and runs in float"
            )
        draft.withdraw(rejected, admitted)
        draft.seal()
    return Bundle(folder)


def _float_graphs(bundle: Bundle, tasks: list[Task], examples: Examples) -> dict[Task, tuple[Fit, Fit]]:
    known: dict[bytes, Any] = {}

    def load(backend: Backend, task: Task, draw: Draw | None) -> Fit:
        feeds = [
            backend.inputs(e.slices, window, draw) for e in examples.of(task) for window in backend.windows(e.slices)
        ]
        return Fit(Topology(whole_model(bundle.content(Graph(task, FP32, draw is not None))), known), feeds)

    with backend_of_kind(bundle, FP32, 1) as backend:
        return {task: (load(backend, task, None), load(backend, task, DRAW)) for task in tasks}


def _draft_without_int8(bundle: Bundle, staging: Path) -> Draft:
    def is_float(name: str) -> bool:
        return set(name.split(".")).isdisjoint(EIGHT_BIT)

    for name in filter(is_float, bundle.manifest["files"]):
        (staging / name).write_bytes(bundle.read(name))
    graphs = {name: measured for name, measured in bundle.manifest["graphs"].items() if is_float(name)}
    return Draft(staging, {**bundle.manifest, "format_version": FORMAT_VERSION, "graphs": graphs})


def _judge(
    bundle: Bundle, task: Task, examples: list[Example], threads: int
) -> dict[Graph, tuple[Verdict, dict[str, Any]]]:
    """Each of the task's 8-bit graphs, with the figures for the manifest."""
    judged = {}
    with open_backend("torch", bundle, Settings(FP32, threads)) as reference:
        for draw in (None, DRAW):
            gate = Gate(examples, [reference.run_unproven(e.slices, task, draw) for e in examples])
            for graph in filter(bundle.has, (Graph(task, kind, draw is not None) for kind in EIGHT_BIT)):
                with backend_of_kind(bundle, graph.kind, threads) as backend:
                    verdict = gate.judge([backend.run_unproven(e.slices, task, draw) for e in examples])
                    measured = {
                        "agreement_db": round(verdict.agreement_db, 1),
                        "measured_on": f"the worst of {len(examples)} scans that it was not calibrated on",
                        "probe_db": probe_agreement(backend, graph),
                        "ssim_lost": round(verdict.ssim_lost, 3),
                    }
                judged[graph] = verdict, measured
    return judged
