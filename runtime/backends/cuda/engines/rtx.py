"""The calls that only TensorRT-RTX has. It builds without a GPU, and compiles kernels on the one that runs them."""

from typing import Any

from ptrt.runtime.backends.cuda.engines.keys import Target
from ptrt.runtime.backends.cuda.engines.library import Library


def architectures(library: Library) -> dict[str, Any]:
    """Those that can be built for ahead of time."""
    members = library.trt.ComputeCapability.__members__
    return {f"sm_{name[2:]}": member for name, member in members.items() if name.startswith("SM")}


def capabilities_to_try(library: Library, target: Target) -> list[Any]:
    """A GPU that has no name here, such as an H100, is asked for as the current one, and then as any from Ampere on."""
    named = architectures(library)
    return [named[target.arch]] if target.arch in named else [library.trt.ComputeCapability.CURRENT, None]


def configure(library: Library, config: Any, capability: Any) -> None:
    config.set_flag(library.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or the engine allocates, and cannot be captured
    if capability is not None:
        config.num_compute_capabilities = 1
        library.check(config.set_compute_capability(capability, 0), "build for this GPU")


class Kernels:
    """Makes one engine's contexts, which share what each of them compiles."""

    def __init__(self, library: Library, engine: Any, saved: bytes | None) -> None:
        trt, self._library, self._engine = library.trt, library, engine
        self._runtime_config = library.check(self._engine.create_runtime_config(), "configure an engine")
        self._runtime_config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        # By default the fast kernels arrive in the background, after the graph has captured the slow ones.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
        self._runtime_config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED  # the lanes capture their own
        self._runtime_cache = library.check(self._runtime_config.create_runtime_cache(), "make a kernel cache")
        if saved and not self._runtime_cache.deserialize(saved):  # as after a change of driver: they are compiled anew
            library.forget_errors()
        library.check(self._runtime_config.set_runtime_cache(self._runtime_cache), "use a kernel cache")

    def new_context(self) -> Any:
        return self._engine.create_execution_context(self._runtime_config)

    def check_capturable(self, context: Any, stream: int) -> None:
        self._library.check(context.is_stream_capturable(stream), "run this engine as a CUDA graph")

    def compiled(self) -> bytes | None:
        serialised = self._runtime_cache.serialize()
        return None if serialised is None else bytes(serialised)
