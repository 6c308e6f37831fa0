"""The little of the CUDA driver that ptrt needs: a device, streams, memory and graphs."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from ptrt.runtime.backends.cuda.driver import gpu_problem, install_for_driver
from ptrt.runtime.core.errors import BackendUnavailable, PtrtError, require


class CudaError(PtrtError):
    """A driver call failed."""


class Gpu:
    """One of the visible GPUs, through its primary context, which PyTorch, TensorRT and ONNX Runtime also use.

    Handles are the driver's own, and addresses are integers. `close` frees all that was allocated through it.
    """

    def __init__(self, index: int = 0) -> None:
        if problem := gpu_problem():
            raise BackendUnavailable(f"no usable GPU: {problem}; run `ptrt doctor`, or use --backend cpu")
        self.api = require("cuda.bindings.driver", "cuda", "a GPU back end", install_for_driver())
        self.call("cuInit", 0)
        self._device = self.call("cuDeviceGet", index)
        self.name: str = self.call("cuDeviceGetName", 128, self._device).split(b"\0")[0].decode().strip()
        attribute = self.api.CUdevice_attribute
        self.capability: tuple[int, int] = (
            self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self._device),
            self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self._device),
        )
        self._context = self.call("cuDevicePrimaryCtxRetain", self._device)
        self._to_release: list[tuple[str, Any]] = [("cuDevicePrimaryCtxRelease", self._device)]
        self.bind_thread()

    def call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise CudaError(f"{function} failed with {status.name}; run `ptrt doctor`, or use --backend cpu")
        return results[0] if results else None

    def _owned(self, release: str, handle: Any) -> Any:
        self._to_release.append((release, handle))
        return handle

    def bind_thread(self) -> None:
        self.call("cuCtxSetCurrent", self._context)

    def new_stream(self) -> int:
        flags = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self._owned("cuStreamDestroy", self.call("cuStreamCreate", flags)))

    def device_memory(self, size: int) -> int:
        address = self._owned("cuMemFree", self.call("cuMemAlloc", size))
        self.call("cuMemsetD8", address, 0, size)
        self.wait(0)
        return int(address)

    def pinned_floats(self, count: int) -> np.ndarray:
        address = self._owned("cuMemFreeHost", self.call("cuMemAllocHost", 4 * count))
        return np.ctypeslib.as_array((ctypes.c_float * count).from_address(int(address)))

    def upload(self, address: int, host: np.ndarray, stream: int) -> None:
        self.call("cuMemcpyHtoDAsync", address, host.ctypes.data, host.nbytes, stream)

    def download(self, host: np.ndarray, address: int, stream: int) -> None:
        self.call("cuMemcpyDtoHAsync", host.ctypes.data, address, host.nbytes, stream)

    def copy_rows(self, target: tuple[int, int], source: tuple[int, int], size: int, rows: int, stream: int) -> None:
        """On the device, `rows` runs of `size` bytes. `target` and `source` are each an address and a pitch."""
        copy = self.api.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = self.api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        (copy.dstDevice, copy.dstPitch), (copy.srcDevice, copy.srcPitch) = target, source
        copy.WidthInBytes, copy.Height = size, rows
        self.call("cuMemcpy2DAsync", copy, stream)

    def wait(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream, and return a function that launches it as one graph."""
        self.call("cuStreamBeginCapture", stream, self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        except BaseException:
            self.api.cuStreamEndCapture(stream)  # its status would only hide the first error
            raise
        graph = self._owned("cuGraphDestroy", self.call("cuStreamEndCapture", stream))
        executable = self._owned("cuGraphExecDestroy", self.call("cuGraphInstantiate", graph, 0))
        return lambda: self.call("cuGraphLaunch", executable, stream)

    def destroy_graphs(self) -> None:
        """No function that `capture` gave may be called again."""
        owned = self._to_release
        self._to_release = [entry for entry in owned if not entry[0].startswith("cuGraph")]
        for release, handle in (entry for entry in reversed(owned) if entry[0].startswith("cuGraph")):
            self.call(release, handle)

    def close(self) -> None:
        if self._to_release:
            self.bind_thread()
        while self._to_release:
            release, handle = self._to_release.pop()
            getattr(self.api, release)(handle)  # after a fault every call fails, and the fault was reported
