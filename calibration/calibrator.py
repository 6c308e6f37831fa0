"""`ptrt calibrate`: add to a bundle the INT8 graphs that pass the gate."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ptrt.calibration.candidates import BUILDERS, EIGHT_BIT, Candidates
from ptrt.calibration.examples import load_examples
from ptrt.calibration.fitting import fit
from ptrt.calibration.fused_graph import unfusable
from ptrt.calibration.gate import MAX_SSIM_LOST, Judged, judge
from ptrt.calibration.record import add_record
from ptrt.calibration.sparing import Sparing, Trial
from ptrt.export.draft import Draft
from ptrt.export.exporter import check_bundle_output
from ptrt.runtime.bundle.agreement import REQUIRED_DB
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import FORMAT_VERSION, Bundle
from ptrt.runtime.core.errors import AccuracyError, InputError
from ptrt.runtime.core.files import atomic_folder
from ptrt.runtime.core.tasks import Task


def calibrate(folder: Path, data: Path, *, threads: int = 1, say: Callable[[str], None] = print) -> Bundle:
    """Replaces any earlier INT8 graphs. If none passes, the bundle is left as it was and AccuracyError is raised."""
    bundle = Bundle(folder)
    check_bundle_output(folder, overwrite=True)
    fitting, judging = load_examples(data, bundle.network, threads)
    examples = {task: own for task in bundle.network.tasks if (own := fitting.of(task)) and judging.of(task)}
    if not examples:
        raise InputError(f"{data}: no task has the contrasts of one subject to calibrate on and another to check on")
    if left := [str(task) for task in bundle.network.tasks if task not in examples]:
        say(f"these stay in float, as too few subjects have their contrasts: {', '.join(left)}")
    first = next(iter(examples))
    say(f"calibrating on {sum(len(e.real) for e in examples[first])} slices a task, of {len(examples[first])} subjects")
    pairs, quantisation = fit(bundle, examples, threads)
    if lacked := unfusable(pairs[first].noisy.graph):
        say(f"ptrt's kernels have no {min(lacked)}, so a CPU will run this model in ONNX Runtime")
    kinds, known = tuple(BUILDERS) if lacked else EIGHT_BIT, dict[bytes, bytes]()

    def trial(task: Task) -> Trial:
        return Trial(Candidates(bundle, task, pairs[task]), examples[task])

    def judge_task(task: Task) -> dict[Graph, Judged]:
        own = trial(task)
        found = judge(own.candidates, kinds, partial(sparing.layers, own), judging.of(task))
        for one in found.values():
            one.blueprint.share_constants(known)
        return found

    sparing, judged = (
        Sparing({one.candidates.layers: one for one in map(trial, reversed(pairs))}),
        dict[Graph, Judged](),
    )
    with ThreadPoolExecutor(threads) as pool:
        for found in pool.map(judge_task, pairs):
            say("\n".join(one.line(graph) for graph, one in found.items()))
            judged |= found
    if not any(one.verdict.passes for one in judged.values()):
        raise AccuracyError(
            f"no INT8 graph reached {REQUIRED_DB['int8']:.0f} dB with at most {MAX_SSIM_LOST} points of SSIM lost; "
            f"{folder} is unchanged, and runs in float"
        )
    with atomic_folder(folder.resolve()) as staging:
        draft = _draft_without_int8(bundle, staging)
        for kind in kinds:
            _add_admitted(draft, kind, {graph: one for graph, one in judged.items() if graph.kind == kind})
        add_record(draft, quantisation)
        draft.seal()
    return Bundle(folder)


def _add_admitted(draft: Draft, kind: str, judged: dict[Graph, Judged]) -> None:
    tasks = dict.fromkeys(graph.task for graph, one in judged.items() if one.verdict.passes)
    draft.add_graphs(kind, ((t, [judged[Graph(t, kind, noisy)].blueprint for noisy in (False, True)]) for t in tasks))
    for graph, one in judged.items():
        if one.verdict.passes:
            draft.record(graph, **one.measured)
        elif graph.task in tasks:
            draft.withdraw(graph)


def _draft_without_int8(bundle: Bundle, staging: Path) -> Draft:
    def is_float(name: str) -> bool:
        return set(name.split(".")).isdisjoint(EIGHT_BIT)

    for name in filter(is_float, bundle.manifest["files"]):
        (staging / name).write_bytes(bundle.read(name))
    graphs = {name: measured for name, measured in bundle.manifest["graphs"].items() if is_float(name)}
    return Draft(staging, {**bundle.manifest, "format_version": FORMAT_VERSION, "graphs": graphs})
