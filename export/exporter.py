"""`ptrt export`: a checkpoint in, a checked bundle out, or nothing."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptrt.export.blueprints import OnnxBlueprint
from ptrt.export.constants import task_kernels
from ptrt.export.draft import Draft
from ptrt.export.graphs import FloatGraphs, classifier_graph, to_fp16, with_fp16_storage
from ptrt.export.probe import probe_stacks
from ptrt.model.architecture import Architecture
from ptrt.model.checkpoint import pack_model
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.model.ranges import PeakRecorder
from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.cpu.backend import CpuBackend
from ptrt.runtime.backends.cpu.onnx_cpu import OnnxCpuBackend
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.backends.weights import load_weights
from ptrt.runtime.bundle.agreement import REQUIRED_DB
from ptrt.runtime.bundle.graphs import FP16, FP32, FUSED, Graph
from ptrt.runtime.bundle.manifest import CLASSIFIER, FORMAT_VERSION, MANIFEST, PROBE, WEIGHTS, Bundle
from ptrt.runtime.bundle.probe import PROBE_DRAW, answer_key, deviation_key, probe_slices
from ptrt.runtime.core.errors import AccuracyError, BundleError, OutputError
from ptrt.runtime.core.files import atomic_folder
from ptrt.runtime.core.network import DEVIATION, IMAGE, Network
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.core.tasks import CONTRASTS, PAPER_TASKS, Task
from ptrt.runtime.imaging.slices import Slices

FP16_MAX = 65504.0
FP16_HEADROOM = 16  # other scans will push activations further than the validation scans did


def export(
    source: Path | None,
    out: Path,
    *,
    steps: int | None = None,
    overwrite: bool = False,
    threads: int = 1,
    say: Callable[[str], None] = print,
) -> Bundle:
    """`source` is a run folder, a checkpoint or a bundle; None is the bundled model."""
    model, provenance = load_weights(source, **({"steps": steps} if steps else {}))
    check_bundle_output(out, overwrite)
    check_fp16_range(model, provenance["activation_peak"])
    model = model.half().float()  # stored once, in FP16, so the reference is these rounded weights

    with atomic_folder(out) as folder:
        network = network_of(model.architecture)
        draft = Draft(folder, _manifest(network, provenance))
        draft.add_file(WEIGHTS, pack_model(model, provenance, torch.float16))
        draft.add_file(CLASSIFIER, classifier_graph(model).SerializeToString())
        graphs = FloatGraphs(model, network)
        # A template's file is named after its first task, and the paper's tasks are the best known.
        tasks = sorted(network.tasks, key=lambda task: task not in PAPER_TASKS[:1])
        for kind, convert in ((FP32, partial(with_fp16_storage, by_task=task_kernels(model))), (FP16, to_fp16)):
            pairs = ([OnnxBlueprint(convert(graphs.of(task, noisy))) for noisy in (False, True)] for task in tasks)  # type: ignore[operator]
            draft.add_graphs(kind, zip(tasks, pairs, strict=True))
        draft.add_file(PROBE, _probe(draft.seal(), threads))
        bundle = draft.seal()
        _check_classifier(bundle, model)
        for kind in (FP32, FP16):
            say(f"{kind} agrees with PyTorch to {_check_graphs(draft, bundle, kind, threads):.1f} dB in its worst task")
        draft.seal()
    return Bundle(out)


def _check_graphs(draft: Draft, bundle: Bundle, kind: str, threads: int) -> float:
    """Record every graph's agreement, and return the worst."""

    graphs = [Graph(task, kind, noisy) for task in bundle.network.tasks for noisy in (False, True)]
    with ThreadPoolExecutor(threads) as pool:
        figures = list(pool.map(partial(measure_float_graph, bundle), graphs))
    for graph, measured in zip(graphs, figures, strict=True):
        draft.record(graph, **measured)
    return min(measured["agreement_db"] for measured in figures)


def measure_float_graph(bundle: Bundle, graph: Graph) -> dict[str, Any]:
    """Its figures for the manifest, or AccuracyError."""
    with backend_of_kind(bundle, graph.kind, 1) as backend:
        found, required = probe_agreement(backend, graph), REQUIRED_DB[graph.kind]
    if found < required:
        raise AccuracyError(
            f"{graph.name} agrees with PyTorch to {found:.1f} dB, below {required:.0f}; nothing was written"
        )
    where = "the probe, by ONNX Runtime on a CPU, which computes in FP32"
    return {"agreement_db": found, "measured_on": where, "probe_db": found}


def backend_of_kind(bundle: Bundle, kind: str, threads: int) -> Backend:
    return (CpuBackend if kind == FUSED else OnnxCpuBackend)(bundle, Settings(kind, threads))


def probe_agreement(backend: Backend, graph: Graph) -> float:
    return round(backend.answer_probe(graph.task, graph.noisy), 1)


def check_bundle_output(out: Path, overwrite: bool) -> None:
    """Replacing a folder deletes what it holds, so it must hold a bundle and nothing else."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not overwrite:
        raise OutputError(f"{out}: already exists; choose another folder or pass --overwrite")
    try:
        known = {MANIFEST, *Bundle(out).manifest["files"]}
    except BundleError as error:
        raise OutputError(f"{out}: is not a whole bundle, so it is not replaced; choose another folder") from error
    if others := sorted(path.name for path in out.iterdir() if path.name not in known):
        raise OutputError(f"{out}: also holds {others[0]}, which replacing the bundle would delete; move it first")


def check_fp16_range(model: ProbBBDM, recorded_peak: float) -> None:
    """ONNX Runtime's CPU kernels compute FP16 graphs in FP32, so running them there would hide an overflow."""
    shape = model.architecture
    with PeakRecorder() as recorder:
        for index, key in enumerate(shape.tasks):
            stacks = [
                probe_stacks(one, shape.context_slices, shape.bbdm_denoiser) for one in Task.from_key(key).sources
            ]
            model(torch.from_numpy(np.concatenate(stacks, axis=1)[:1]).float(), torch.tensor(index))
    if not (peak := max(recorded_peak, recorder.peak)) * FP16_HEADROOM <= FP16_MAX:
        raise AccuracyError(f"activations reach {peak:.3g}, so FP16 could overflow; nothing was written")


def network_of(shape: Architecture) -> Network:
    """What the runtime needs to know of it."""
    tasks = tuple(map(Task.from_key, shape.tasks))
    return Network(
        tasks,
        shape.steps,
        shape.stride,
        shape.context_slices,
        shape.context_mm,
        croppable=not shape.bbdm_denoiser,
        latent_skip=shape.latent_skip,
        draw_steps=shape.draw_steps,
        contrasts=tuple(name for name in CONTRASTS if any(name in task.contrasts for task in tasks)),
        labels=shape.labels,
        # Only with the skip has the latent's deviation been trained to be that of the error.
        outputs=(IMAGE, DEVIATION) if shape.encoder and shape.latent_skip else (IMAGE,),
    )


def _manifest(network: Network, provenance: dict[str, Any]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "network": {**asdict(network), "tasks": [task.key for task in network.tasks]},
        "provenance": provenance,
        "graphs": {},
    }


def _probe(bundle: Bundle, threads: int) -> bytes:
    network = bundle.network
    arrays: dict[str, Any] = {
        contrast: probe_stacks(contrast, network.context_slices, not network.croppable)
        for contrast in network.contrasts
    }
    with open_backend("torch", bundle, Settings(FP32, threads)) as reference:
        for task in network.tasks:
            arrays |= probe_answers(reference, task, probe_slices([arrays[source] for source in task.sources]))
    packed = BytesIO()
    np.savez_compressed(packed, **arrays)
    return packed.getvalue()


def probe_answers(reference: Backend, task: Task, slices: Slices) -> dict[str, np.ndarray]:
    image, *deviation = reference.all_outputs(slices, task) * slices.mask
    answers = {answer_key(task, False): image}
    answers[answer_key(task, True)] = reference.run_unproven(slices, task, PROBE_DRAW) * slices.mask
    return answers | {deviation_key(task): one.astype(np.float16) for one in deviation}


def _check_classifier(bundle: Bundle, model: ProbBBDM) -> None:
    slices = probe_stacks("t1", 1).astype(np.float32)
    logits = cpu_session(bundle.read(CLASSIFIER)).run(None, {"slices": slices})[0]
    if not np.allclose(logits, model.classifier(torch.from_numpy(slices)), atol=1e-2):
        raise AccuracyError("the contrast classifier's graph disagrees with PyTorch; no bundle was written")
