"""From a task's new rows to all that a profile holds of it: its probe answers, and its graph of every kind."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from ptrt.adaptation.learning import Rows
from ptrt.calibration.candidates import EIGHT_BIT, Candidates
from ptrt.calibration.examples import Example
from ptrt.calibration.fitting import fit
from ptrt.calibration.gate import Judged, judge
from ptrt.calibration.record import read_record
from ptrt.export.blueprints import Blueprint, OnnxBlueprint, whole_model
from ptrt.export.exporter import check_fp16_range, measure_float_graph, probe_answers
from ptrt.export.graphs import set_task
from ptrt.export.overlays import add_graph
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.reference import TorchBackend
from ptrt.runtime.bundle.graphs import FP16, FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.bundle.overlay import Overlay, OwnTask
from ptrt.runtime.bundle.probe import read_probe
from ptrt.runtime.core.tasks import Task


def with_float_graphs(bundle: Bundle, rows: dict[Task, Rows], threads: int) -> Bundle:
    """The bundle under an overlay of these tasks."""
    view = bundle.under(Overlay({task: OwnTask(weights=own) for task, own in rows.items()}))
    with TorchBackend(view, Settings(FP32, threads)) as reference:
        check_fp16_range(reference.model, bundle.manifest["provenance"]["activation_peak"])
        for task, own in view.overlay.tasks.items():
            slices = read_probe(bundle, task, noisy=False).slices
            own.answers = {key: image[slices.mask] for key, image in probe_answers(reference, task, slices).items()}

    def add_graphs(task: Task) -> None:
        for graph in (Graph(task, *choice) for choice in product((FP32, FP16), (False, True))):
            set_task(model := whole_model(bundle.content(graph)), reference.model, task)
            _add(view, graph, OnnxBlueprint(model))
            view.overlay.tasks[task].measured[graph.name] = measure_float_graph(view, graph)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(add_graphs, rows))
    return view


def add_int8_graphs(
    view: Bundle,
    fitting: dict[Task, list[Example]],
    judging: dict[Task, list[Example]],
    threads: int,
    say: Callable[[str], None],
) -> None:
    """Those that the bundle has, with the same layers spared, if they pass the gate on the site's slices."""
    bundle = view.plain
    kinds = {task: [kind for kind in EIGHT_BIT if bundle.has(Graph(task, kind))] for task in view.overlay.tasks}
    if (earlier := read_record(bundle)) is None or not any(kinds.values()):
        return say("the bundle has no INT8 graphs for these tasks, so neither has the profile")
    pairs, _ = fit(view, {task: fitting[task] for task in kinds if kinds[task]}, threads, earlier)

    def judge_task(task: Task) -> dict[Graph, Judged]:
        def spared(kind: str, _: bool) -> tuple[str, ...]:
            return tuple(sorted(bundle.measured(Graph(task, kind))["float_layers"]))

        return judge(Candidates(view, task, pairs[task]), kinds[task], spared, judging[task])

    with ThreadPoolExecutor(threads) as pool:
        judged = {graph: one for found in pool.map(judge_task, pairs) for graph, one in found.items()}
    for graph, one in judged.items():
        if one.verdict.passes:
            _add(view, graph, one.blueprint)
            view.overlay.tasks[graph.task].measured[graph.name] = one.measured | {"measured_on": "held-out slices"}
        else:
            say(one.line(graph))
    if passed := [one.verdict.agreement_db for one in judged.values() if one.verdict.passes]:
        say(f"{len(passed)} of {len(judged)} INT8 graphs passed the gate, the worst at {min(passed):.1f} dB")


def _add(view: Bundle, graph: Graph, blueprint: Blueprint) -> None:
    shared = view.plain.content(graph).tensors if view.plain.has(graph) else None
    add_graph(view.overlay.tasks[graph.task], graph, blueprint, shared)
