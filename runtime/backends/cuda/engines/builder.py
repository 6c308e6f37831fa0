"""From an ONNX graph to a serialised engine. Networks are strongly typed: the graph alone decides the precision."""

from pathlib import Path
from typing import Any, NamedTuple

from ptrt.runtime.backends.cuda.engines import rtx
from ptrt.runtime.backends.cuda.engines.keys import Profile, Target
from ptrt.runtime.backends.cuda.engines.library import Library
from ptrt.runtime.core.errors import BackendUnavailable


class Built(NamedTuple):
    plan: bytes
    timings: bytes | None
    """For the next build. TensorRT-RTX times nothing."""


def build_plan(
    library: Library, target: Target, onnx_file: Path, shapes: Profile, timings: bytes | None, refittable: bool
) -> Built:
    *preferred, last = rtx.capabilities_to_try(library, target) if library.is_rtx else [None]
    for capability in preferred:
        try:
            return _build(library, capability, onnx_file, shapes, timings, refittable)
        except BackendUnavailable:
            continue
    return _build(library, last, onnx_file, shapes, timings, refittable)


def _build(
    library: Library, capability: Any, onnx_file: Path, shapes: Profile, timings: bytes | None, refittable: bool
) -> Built:
    trt = library.trt
    builder = library.start(trt.Builder)
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)  # which bit depends on the release
    network = library.check(builder.create_network(strongly_typed), "create a network")
    parser = trt.OnnxParser(network, library.logger)
    parsed = parser.parse(onnx_file.read_bytes(), str(onnx_file))  # the path only locates its weights
    library.check(parsed, f"read {onnx_file.name}")

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, (smallest, best, largest) in shapes.inputs.items():
        profile.set_shape(name, smallest, best, largest)
    config.add_optimization_profile(profile)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, shapes.workspace)
    config.max_aux_streams = 0  # lanes already overlap, and more streams would cost memory in every context
    if refittable:
        config.set_flag(trt.BuilderFlag.REFIT)
    if library.is_rtx:
        rtx.configure(library, config, capability)
        timing_cache = None
    else:
        timing_cache = _attach_timings(library, config, timings)
    plan = library.check(builder.build_serialized_network(network, config), f"build {onnx_file.name}")
    return Built(bytes(plan), None if timing_cache is None else bytes(timing_cache.serialize()))


def _attach_timings(library: Library, config: Any, timings: bytes | None) -> Any:
    timing_cache = config.create_timing_cache(timings or b"")
    attached = timing_cache is not None and config.set_timing_cache(timing_cache, False)
    if timings and not attached:  # measured under another CUDA version
        library.forget_errors()
        return _attach_timings(library, config, None)
    library.check(attached, "use a timing cache")
    return timing_cache
