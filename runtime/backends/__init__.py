"""Back ends, by name. Each is imported only when asked for."""

from importlib import import_module

from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.bundle import Bundle
from ptrt.runtime.choices import BACKENDS
from ptrt.runtime.errors import BackendUnavailable

GPU_BACKENDS = ("tensorrt", "torch-cuda", "onnx-cuda")
CPU_BACKENDS = ("cpu", "onnx-cpu")
_CLASSES = {
    "tensorrt": ("tensorrt", "TensorRTBackend"),
    "torch-cuda": ("torch_cuda", "TorchCudaBackend"),
    "onnx-cuda": ("onnx_cuda", "OnnxCudaBackend"),
    "cpu": ("cpu", "CpuBackend"),
    "onnx-cpu": ("onnx_cpu", "OnnxCpuBackend"),
    "torch": ("reference", "TorchBackend"),
}


def open_backend(name: str, bundle: Bundle, settings: Settings) -> Backend:
    if settings.precision not in BACKENDS[name]:
        raise BackendUnavailable(
            f"{name} has no {settings.precision}; choose --precision {' or '.join(BACKENDS[name])}"
        )
    module, backend = _CLASSES[name]
    return getattr(import_module(f"{__name__}.{module}"), backend)(bundle, settings)
