"""Every back end, and the graphs that it can run. Free of heavy imports, for the command line's sake."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from ptrt.runtime.bundle.graphs import FP16, FP32, FUSED, INT8, QDQ
from ptrt.runtime.core.errors import BackendUnavailable

if TYPE_CHECKING:
    from ptrt.runtime.backends.base import Backend, Settings
    from ptrt.runtime.bundle.manifest import Bundle


class Entry(NamedTuple):
    location: str
    """Its module under this package, and its class."""
    kinds: dict[str, tuple[str, ...]]
    """For each precision, the kinds of graph that it can run. The best comes first in both."""
    on_gpu: bool = False
    automatic: bool = True
    """Whether `auto` tries it."""
    start_seconds: float = 0
    """Roughly, with its engines built. Only that of `torch-cuda` has been measured."""


# In the order that `auto` tries them.
BACKENDS = {
    "tensorrt": Entry("cuda.tensorrt:TensorRTBackend", {FP16: (FP16,), INT8: (QDQ,)}, on_gpu=True, start_seconds=1.5),
    "torch-cuda": Entry("cuda.torch_cuda:TorchCudaBackend", {FP16: (FP16,)}, on_gpu=True, start_seconds=4),
    "onnx-cuda": Entry("cuda.onnx_cuda:OnnxCudaBackend", {FP16: (FP16,), FP32: (FP32,)}, on_gpu=True, start_seconds=3),
    "cpu": Entry("cpu.backend:CpuBackend", {INT8: (FUSED, INT8), FP32: (FP32,)}),
    "onnx-cpu": Entry("cpu.onnx_cpu:OnnxCpuBackend", {INT8: (INT8,), FP32: (FP32,)}),
    "torch": Entry("reference:TorchBackend", {FP32: (FP32,)}, automatic=False),
}
PRECISIONS = (FP32, FP16, INT8)


def open_backend(name: str, bundle: "Bundle", settings: "Settings") -> "Backend":
    entry = BACKENDS[name]
    if settings.precision not in entry.kinds:
        raise BackendUnavailable(f"{name} has no {settings.precision}; choose --precision {' or '.join(entry.kinds)}")
    module, backend = entry.location.split(":")
    return getattr(import_module(f"{__package__}.{module}"), backend)(bundle, settings)
