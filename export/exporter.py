"""`ptrt export`: a checkpoint in, a checked bundle out, or nothing."""

from collections.abc import Callable
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptrt.export.draft import Draft
from ptrt.export.graphs import classifier_graph, float_graphs, with_fp16_storage
from ptrt.export.probe import probe_stacks
from ptrt.model.checkpoint import pack_model
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.model.ranges import PeakRecorder
from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.cpu.backend import CpuBackend
from ptrt.runtime.backends.cpu.onnx_cpu import OnnxCpuBackend
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.backends.weights import load_weights
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare
from ptrt.runtime.bundle.graphs import FP32, FUSED, Graph
from ptrt.runtime.bundle.manifest import CLASSIFIER, FORMAT_VERSION, MANIFEST, PROBE, WEIGHTS, Bundle
from ptrt.runtime.bundle.probe import PROBE_DRAW, answer_key, probe_slices, read_probe
from ptrt.runtime.core.errors import AccuracyError, BundleError, OutputError
from ptrt.runtime.core.files import atomic_folder
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.core.tasks import Task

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
    _check_fp16_range(model, provenance["activation_peak"])
    model = model.half().float()  # stored once, in FP16, so the reference is these rounded weights

    with atomic_folder(out) as folder:
        draft = Draft(folder, _manifest(model, provenance))
        draft.add_file(WEIGHTS, pack_model(model, provenance, torch.float16))
        draft.add_file(CLASSIFIER, classifier_graph(model).SerializeToString())
        graphs = []
        for graph, proto in float_graphs(model):
            draft.add_graph(graph, with_fp16_storage(proto) if graph.kind == FP32 else proto)
            graphs.append(graph)
        draft.add_file(PROBE, _probe(draft.seal(), threads))
        bundle = draft.seal()
        _check_classifier(bundle, model)
        for graph in graphs:
            found = probe_agreement(bundle, graph, threads)
            if found < REQUIRED_DB[graph.kind]:
                raise AccuracyError(
                    f"{graph.name} agrees with PyTorch to {found:.1f} dB, below {REQUIRED_DB[graph.kind]:.0f}; "
                    "no bundle was written"
                )
            draft.manifest["graphs"][graph.name] = {
                "agreement_db": found,
                "measured_on": "the probe, by ONNX Runtime on a CPU, which computes in FP32",
                "probe_db": found,
            }
            say(f"{graph.name:22} agrees with PyTorch to {found:.1f} dB")
        draft.seal()
    return Bundle(out)


def backend_of_kind(bundle: Bundle, kind: str, threads: int) -> Backend:
    return (CpuBackend if kind == FUSED else OnnxCpuBackend)(bundle, Settings(kind, threads))


def probe_agreement(bundle: Bundle, graph: Graph, threads: int) -> float:
    """Of any kind of graph, run on the CPU."""
    slices, expected = read_probe(bundle.path(PROBE), graph.task, graph.noisy)
    with backend_of_kind(bundle, graph.kind, threads) as backend:
        answer = backend.run_unproven(slices, graph.task, PROBE_DRAW if graph.noisy else None)
    return round(compare(expected, answer, slices.mask).decibels, 1)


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


def _check_fp16_range(model: ProbBBDM, recorded_peak: float) -> None:
    """ONNX Runtime's CPU kernels compute FP16 graphs in FP32, so running them there would hide an overflow."""
    shape = model.architecture
    with PeakRecorder() as recorder:
        for index, key in enumerate(shape.tasks):
            stacks = probe_stacks(Task.from_key(key).source, shape.context_slices, shape.bbdm_denoiser)[:1]
            model(torch.from_numpy(stacks).float(), torch.tensor(index))
    if not (peak := max(recorded_peak, recorder.peak)) * FP16_HEADROOM <= FP16_MAX:
        raise AccuracyError(f"activations reach {peak:.3g}, so FP16 could overflow; no bundle was written")


def _manifest(model: ProbBBDM, provenance: dict[str, Any]) -> dict[str, Any]:
    shape = model.architecture
    sizes = (shape.steps, shape.stride, shape.context_slices, shape.context_mm)
    network = Network((), *sizes, croppable=not shape.bbdm_denoiser, latent_skip=shape.latent_skip)
    return {
        "format_version": FORMAT_VERSION,
        "network": {**asdict(network), "tasks": shape.tasks},
        "provenance": provenance,
        "graphs": {},
    }


def _probe(bundle: Bundle, threads: int) -> bytes:
    network = bundle.network
    arrays: dict[str, Any] = {
        task.source: probe_stacks(task.source, network.context_slices, not network.croppable) for task in network.tasks
    }
    with open_backend("torch", bundle, Settings("fp32", threads)) as reference:
        for task in network.tasks:
            slices = probe_slices(arrays[task.source].astype(np.float32))
            for draw in (None, PROBE_DRAW):
                arrays[answer_key(task, draw is not None)] = reference.run_unproven(slices, task, draw) * slices.mask
    packed = BytesIO()
    np.savez_compressed(packed, **arrays)
    return packed.getvalue()


def _check_classifier(bundle: Bundle, model: ProbBBDM) -> None:
    slices = probe_stacks("t1", 1).astype(np.float32)
    logits = cpu_session(bundle.path(CLASSIFIER)).run(None, {"slices": slices})[0]
    if not np.allclose(logits, model.classifier(torch.from_numpy(slices)), atol=1e-2):
        raise AccuracyError("the contrast classifier's graph disagrees with PyTorch; no bundle was written")
