"""The rows of the benchmark, and how to start each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from ptrt.benchmarks import peers
from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.cpu.backend import CpuBackend
from ptrt.runtime.backends.cuda.replay import Bucket, Lane, Launch
from ptrt.runtime.backends.cuda.tensorrt import TensorRTBackend
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.backends.selection import Selector
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices, Window

OURS, REFERENCE, CROPPED = "ptrt", "torch-eager", "-cropped"
SAME_CROP = "ptrt-whole-crop"
WHOLE_VOLUME = 1024


@dataclass(frozen=True)
class Workload:
    model: Path | None
    task: Task
    slices: Slices
    threads: int
    on_gpu: bool
    stock_graphs: Path
    engines: Path | None


@dataclass(frozen=True)
class Contender:
    start: Callable[[Bundle, Settings], Backend]
    precision: str
    batches: tuple[int | None, ...] = (None,)
    """Those to try. None is ptrt's own."""


def _default_path(work: Workload, bundle: Bundle, settings: Settings) -> Backend:
    selector = Selector(bundle, "auto" if work.on_gpu else "cpu", None, work.threads, work.engines, print)
    return selector.choose(work.task).backend


@cache
def _everywhere(shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, bool)


class _WholeCrop(CpuBackend):
    """Also computes each crop's empty corners, which the fused kernels skip and a peer cannot."""

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        super()._compute(graph, replace(slices, tissue=_everywhere(slices.tissue.shape)), windows, draw, out)


class _TensorRTWithoutGraph(TensorRTBackend):
    def _launcher(self, lane: Lane, bucket: Bucket) -> Launch:
        return self._enqueuer(lane, bucket)


def contenders(work: Workload, cropped: bool = False) -> dict[str, Contender]:
    """By name. Those that do not start with `ptrt` are peers."""
    task, size = work.task, None if cropped else work.slices.mask.shape[1:]
    rows = {OURS: Contender(partial(_default_path, work), "")}
    if work.on_gpu:
        eager, large = partial(peers.TorchGpu, task=task), (32, WHOLE_VOLUME)
        onnx_cuda = partial(peers.OnnxRuntime, model=work.stock_graphs / "fp16.onnx", provider="CUDAExecutionProvider")
        return rows | {
            "ptrt-tensorrt": Contender(partial(open_backend, "tensorrt"), "fp16"),
            "ptrt-tensorrt-int8": Contender(partial(open_backend, "tensorrt"), "int8"),
            "ptrt-torch-cuda": Contender(partial(open_backend, "torch-cuda"), "fp16"),
            "ptrt-onnx-cuda": Contender(partial(open_backend, "onnx-cuda"), "fp16"),
            REFERENCE: Contender(eager, "fp32", large),
            "torch-amp": Contender(eager, "fp16", large),
            "torch-compile": Contender(partial(eager, compiled=True), "fp16", (WHOLE_VOLUME,)),
            "onnxruntime-cuda": Contender(onnx_cuda, "fp16", large),
            "tensorrt-no-graph": Contender(_TensorRTWithoutGraph, "fp16", (16, 32)),
        }
    fp32, int8, small = work.stock_graphs / "fp32.onnx", work.stock_graphs / "int8.onnx", (1, 2, 4, 8)
    return rows | {
        SAME_CROP: Contender(_WholeCrop, "int8"),
        "ptrt-onnx-cpu": Contender(partial(open_backend, "onnx-cpu"), "int8"),
        "ptrt-cpu-fp32": Contender(partial(open_backend, "cpu"), "fp32"),
        REFERENCE: Contender(partial(peers.TorchCpu, task=task, compiled=False), "fp32", small),
        "torch-compile-bf16": Contender(partial(peers.TorchCpu, task=task, compiled=True), "bf16", (1, 4)),
        "onnxruntime-fp32": Contender(partial(peers.OnnxRuntime, model=fp32), "fp32", small),
        "onnxruntime-int8": Contender(partial(peers.OnnxRuntime, model=int8), "int8", small),
        "openvino-bf16": Contender(partial(peers.OpenVino, model=fp32, size=size), "bf16", small),
        "openvino-int8": Contender(partial(peers.OpenVino, model=int8, size=size), "int8", small),
    }
