"""An engine on the GPU, and its execution contexts."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ptrt.runtime.backends.cuda.engines import rtx
from ptrt.runtime.backends.cuda.engines.library import Library
from ptrt.runtime.core.network import DEVIATION, IMAGE


class Engine:
    """Owns every TensorRT object that a captured graph relies on, and frees them in the order that TensorRT needs."""

    def __init__(self, library: Library, plan: bytes, saved_kernels: bytes | None) -> None:
        self._library, self._saved_kernels = library, saved_kernels
        self._runtime = library.start(library.trt.Runtime)
        self._engine = library.check(self._runtime.deserialize_cuda_engine(plan), "load an engine on this GPU")
        self._kernels = rtx.Kernels(library, self._engine, saved_kernels) if library.is_rtx else None
        self._contexts: list[Any] = []
        self._has_run = False

    def refit(self, onnx_file: Path) -> None:
        """Take the constants of another graph of the same shape. This must come before `bind`."""
        trt, check = self._library.trt, self._library.check
        refitter = trt.Refitter(self._engine, self._library.logger)
        parser_refitter = trt.OnnxParserRefitter(refitter, self._library.logger)
        check(
            parser_refitter.refit_from_bytes(onnx_file.read_bytes(), str(onnx_file)),
            f"read the weights of {onnx_file.name}",
        )
        check(refitter.refit_cuda_engine(), f"refit an engine for {onnx_file.name}")

    def bind(
        self,
        tensors: Mapping[str, tuple[int, tuple[int, ...]]],
        stream: int,
        scratch: Callable[[int], int],
    ) -> Callable[[], None]:
        """A function that enqueues the engine on `stream`, with a context of its own, as a captured graph needs.

        `tensors` gives addresses and shapes. `scratch` gives the address of so many bytes that only this stream uses.
        """
        check = self._library.check
        context = check(self._new_context(), "create an execution context")
        for name, (address, shape) in tensors.items():
            if name not in (IMAGE, DEVIATION):
                check(context.set_input_shape(name, shape), f"take {name} of shape {shape}")
            check(context.set_tensor_address(name, address), f"bind {name}")
        # Asking for the largest shape's need lets one block serve every bucket.
        size = max(context.update_device_memory_size_for_shapes(), self._engine.device_memory_size_v2)
        if size:
            context.set_device_memory(scratch(size), size)
        index = len(self._contexts)  # the function holds no context itself, so that `close` really frees them
        self._contexts.append(context)
        self._has_run = True
        self._enqueue(index, stream)
        if self._kernels:
            self._kernels.check_capturable(context, stream)
        return lambda: self._enqueue(index, stream)

    def new_kernels(self) -> bytes | None:
        """TensorRT-RTX's compiled kernels, unless they are those that it was given."""
        compiled = self._kernels.compiled() if self._kernels and self._has_run else None
        return None if compiled == self._saved_kernels else compiled

    def unbind(self) -> None:
        """Free every context. No function that `bind` gave may be called again."""
        self._contexts.clear()

    def close(self) -> None:
        self.unbind()
        self._kernels = None
        self._engine = None
        self._runtime = None

    def _new_context(self) -> Any:
        if self._kernels:
            return self._kernels.new_context()
        return self._engine.create_execution_context(self._library.trt.ExecutionContextAllocationStrategy.USER_MANAGED)

    def _enqueue(self, index: int, stream: int) -> None:
        context = self._contexts[index]
        self._library.check(context.execute_async_v3(stream), "run an engine")
