"""`ptrt calibrate`: add to a bundle the INT8 graphs that pass the gate."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from ptrt.calibration.cpu_graph import cpu_graph
from ptrt.calibration.examples import Examples, load_examples
from ptrt.calibration.fused_graph import CannotFuse, fused_graph
from ptrt.calibration.gate import MAX_SSIM_LOST, Gate
from ptrt.calibration.observation import Feeds, Range, channel_peaks, observe
from ptrt.calibration.qdq_graph import qdq_graph
from ptrt.calibration.topology import Topology
from ptrt.calibration.weights import Rounded, equalise, round_filters
from ptrt.export.draft import Draft
from ptrt.export.exporter import backend_of_kind, check_bundle_output, probe_agreement
from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare
from ptrt.runtime.bundle.graphs import FP32, FUSED, INT8, QDQ, TENSOR_FILES, Graph
from ptrt.runtime.bundle.manifest import FORMAT_VERSION, Bundle
from ptrt.runtime.core.errors import AccuracyError
from ptrt.runtime.core.files import atomic_folder
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.imaging.slices import Draw

BUILDERS = {INT8: cpu_graph, QDQ: qdq_graph}
EIGHT_BIT = {*BUILDERS, FUSED}
AIM_DB = REQUIRED_DB["int8"] + 3  # over all calibration slices, which leaves room for the worst unseen scan
TRIAL_SLICES = 8
MAX_FLOAT_SHARE = 0.35
DRAW = Draw(seed=1, number=0)

Weights = dict[str, Rounded]


def calibrate(folder: Path, data: Path, *, threads: int = 1, say: Callable[[str], None] = print) -> Bundle:
    """Replaces any earlier INT8 graphs. If none passes, the bundle is left as it was and AccuracyError is raised."""
    bundle = Bundle(folder)
    check_bundle_output(folder, overwrite=True)
    reference = open_backend("torch", bundle, Settings(FP32, threads))
    fitting, judging = load_examples(data, bundle.network, threads)
    floats = [Graph(task, FP32, noisy) for noisy in (False, True) for task in bundle.network.tasks]
    topologies = {graph: Topology(onnx.load(bundle.graph_path(graph))) for graph in floats}
    feeds = {graph: _feeds(reference, fitting, graph) for graph in floats}
    say(f"calibrating on {len(feeds[floats[0]])} slices a task, of {len(fitting[floats[0].task.source])} subjects")
    ranges, weights = _fit(topologies, feeds, threads)

    with reference, atomic_folder(folder.resolve()) as staging:
        draft, built = _draft_without_int8(bundle, staging), {}
        for kind, build in BUILDERS.items():
            for task in bundle.network.tasks:
                default = Graph(task, FP32)
                kept = _robust_layers(build, topologies[default], ranges[default], weights, feeds[default], threads)
                for graph in (default, default._replace(noisy=True)):
                    quantised = graph._replace(kind=kind)
                    built[quantised] = sorted(weights.keys() - kept.keys())
                    draft.add_graph(quantised, build(topologies[graph], ranges[graph], kept))
        try:
            for graph in floats:
                operations = fused_graph(topologies[graph], ranges[graph], weights)
                draft.add_operations(fused := graph._replace(kind=FUSED), operations)
                built[fused] = []
        except CannotFuse as cause:
            say(f"{cause}, so a CPU will run this model in ONNX Runtime")
        admitted = _apply_gate(draft, built, reference, judging, threads, say)
        if not admitted:
            raise AccuracyError(
                f"no INT8 graph reached {REQUIRED_DB['int8']:.0f} dB with at most {MAX_SSIM_LOST} points of SSIM lost; "
                f"{folder} is unchanged, and runs in float"
            )
        draft.seal()
    return Bundle(folder)


def _feeds(backend: Backend, examples: Examples, graph: Graph) -> Feeds:
    draw = DRAW if graph.noisy else None
    return [
        backend.inputs(example.slices, window, draw)
        for example in examples[graph.task.source]
        for window in backend.windows(example.slices)
    ]


def _fit(
    topologies: dict[Graph, Topology], feeds: dict[Graph, Feeds], threads: int
) -> tuple[dict[Graph, dict[str, Range]], Weights]:
    equalise(list(topologies.values()), [channel_peaks(t, feeds[g][::3], threads) for g, t in topologies.items()])
    correlations: dict[str, np.ndarray] = {}
    ranges = {graph: observe(topology, feeds[graph], threads, correlations) for graph, topology in topologies.items()}
    filters = {node.input[1]: t.filters(node) for t in topologies.values() for node in t.convolutions}
    return ranges, {layer: round_filters(values, correlations.get(layer)) for layer, values in filters.items()}


def _robust_layers(
    build: Callable[[Topology, dict[str, Range], Weights], onnx.ModelProto],
    graph: Topology,
    ranges: dict[str, Range],
    weights: Weights,
    feeds: Feeds,
    threads: int,
) -> Weights:
    """Leave the most sensitive layers in float, as few as reach the aim. Only calibration slices decide."""
    feeds = feeds[:: -(-len(feeds) // TRIAL_SLICES)]

    def answer(model: onnx.ModelProto) -> np.ndarray:
        session = cpu_session(model.SerializeToString())
        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate([image.ravel() for (image,) in pool.map(lambda feed: session.run(None, feed), feeds)])

    expected = answer(graph.model())
    brain = np.concatenate([feed["stack"][:, feed["stack"].shape[1] // 2].ravel() > 0 for feed in feeds])

    def without(*layers: str) -> Weights:
        return {layer: rounded for layer, rounded in weights.items() if layer not in layers}

    def decibels(*floats: str) -> float:
        return compare(expected, answer(build(graph, ranges, without(*floats))), brain).decibels

    if decibels() >= AIM_DB:
        return weights
    ranked = sorted(dict.fromkeys(node.input[1] for node in graph.convolutions), key=decibels, reverse=True)
    most = max(1, int(MAX_FLOAT_SHARE * len(ranked)))
    return without(*ranked[: next((count for count in range(1, most) if decibels(*ranked[:count]) >= AIM_DB), most)])


def _draft_without_int8(bundle: Bundle, staging: Path) -> Draft:
    def is_float(name: str) -> bool:
        return not EIGHT_BIT & set(name.split("."))

    for name in filter(is_float, bundle.manifest["files"]):
        shutil.copyfile(bundle.path(name), staging / name)
    graphs = {name: measured for name, measured in bundle.manifest["graphs"].items() if is_float(name)}
    return Draft(staging, {**bundle.manifest, "format_version": FORMAT_VERSION, "graphs": graphs})


def _apply_gate(
    draft: Draft,
    built: dict[Graph, list[str]],
    reference: Backend,
    judging: Examples,
    threads: int,
    say: Callable[[str], None],
) -> list[Graph]:
    """Record the figures of the graphs that pass, and delete the others."""
    candidate, admitted, gates = draft.seal(), [], {}
    for graph, float_layers in built.items():
        examples, draw = judging[graph.task.source], DRAW if graph.noisy else None
        if (key := (graph.task, graph.noisy)) not in gates:
            gates[key] = Gate(
                examples, graph.task.target, [reference.run(e.slices, graph.task, draw) for e in examples]
            )
        with backend_of_kind(candidate, graph.kind, threads) as backend:
            verdict = gates[key].judge([backend.run_unproven(e.slices, graph.task, draw) for e in examples])
        say(
            f"{graph.name:20} {verdict.agreement_db:.1f} dB, SSIM {-verdict.ssim_lost:+.2f}, "
            f"{len(float_layers)} layers in float: {'admitted' if verdict.passes else 'REJECTED'}"
        )
        if verdict.passes:
            admitted.append(graph)
            draft.manifest["graphs"][graph.name] = {
                "agreement_db": round(verdict.agreement_db, 1),
                "measured_on": f"the worst of {len(examples)} scans that it was not calibrated on",
                "probe_db": probe_agreement(candidate, graph, threads),
                "ssim_lost": round(verdict.ssim_lost, 3),
                "float_layers": float_layers,
            }
        else:
            del draft.manifest["graphs"][graph.name]
            (draft.folder / graph.file).unlink()
    for unused in {TENSOR_FILES[graph.kind] for graph in built} - {TENSOR_FILES[graph.kind] for graph in admitted}:
        (draft.folder / unused).unlink()
    return admitted
