"""TensorRT and TensorRT-RTX on a `FakeGpu`. It fails as they do, by logging and returning None or False.

It shows that our logic is right, not that the names are real: test_tensorrt_names.py does that.
"""

import json
import weakref
from pathlib import Path
from types import SimpleNamespace as Names

from fake_gpu import mixing_network

from ptrt.runtime.backends.cuda.engines.library import Library

SCRATCH = 4096


def read_graph(model, path):
    return model, {other.name: other.read_bytes() for other in Path(path).parent.iterdir()}


class FakeTensorRT:
    NetworkDefinitionCreationFlag = Names(STRONGLY_TYPED=1)
    MemoryPoolType = Names(WORKSPACE="workspace")
    ExecutionContextAllocationStrategy = Names(USER_MANAGED="user managed")
    BuilderFlag = Names(REQUIRE_USER_ALLOCATION="user allocation", REFIT="refit")
    DynamicShapesKernelSpecializationStrategy = Names(EAGER="eager")
    CudaGraphStrategy = Names(DISABLED="disabled")
    ComputeCapability = Names(CURRENT="current", __members__={"CURRENT": "current", "SM80": 80, "SM86": 86})

    class ILogger:
        Severity = Names(INTERNAL_ERROR=0, ERROR=1, WARNING=2)

    def __init__(self, gpu, *, rtx=False, version="10.3.0", network_of=lambda content: mixing_network):
        self.gpu, self.rtx, self.__version__, self.network_of = gpu, rtx, version, network_of
        self.failing, self.builds, self.contexts, self.alive = set(), [], [], weakref.WeakSet()
        self.cuda, self.kernels_offered, self.refits = b"12.6", [], []
        self.library = Library(self, is_rtx=rtx)

    def works(self, step):
        if step in self.failing:
            self.library.logger.log(2, "a warning")
            self.library.logger.log(1, f"Error Code 9:\n{step} went wrong")
            self.library.logger.log(1, "a consequence")
        return step not in self.failing

    def Builder(self, logger):
        if not self.works("builder"):
            raise TypeError("pybind11::init(): factory function returned nullptr")
        return Builder(self)

    def OnnxParser(self, network, logger):
        def parse(model, path):
            network.path, network.content = path, read_graph(model, path)
            return self.works("parse")

        return Names(parse=parse)

    def Refitter(self, engine, logger):
        engine = weakref.proxy(engine)

        def refit_cuda_engine():
            assert engine.refittable and not engine.used, "refitting needs the flag, and spoils captured graphs"
            engine.network = self.network_of(refitter.content)
            return self.works("refit")

        refitter = Names(refit_cuda_engine=refit_cuda_engine)
        return refitter

    def OnnxParserRefitter(self, refitter, logger):
        def refit_from_bytes(model, path):
            refitter.content = read_graph(model, path)
            self.refits.append(Path(path).name)
            return True

        return Names(refit_from_bytes=refit_from_bytes)

    def Runtime(self, logger):
        def deserialize_cuda_engine(plan):
            plan = json.loads(plan)
            return Engine(self, plan) if self.works("load") and self.works(f"load build {plan['serial']}") else None

        return Names(deserialize_cuda_engine=deserialize_cuda_engine)


class Builder:
    def __init__(self, trt):
        self.trt = trt

    def create_network(self, flags):
        return Names() if flags == 2 else None

    def create_builder_config(self):
        return Config(self.trt)

    def create_optimization_profile(self):
        shapes = {}
        return Names(shapes=shapes, set_shape=lambda name, *three: shapes.update({name: three}))

    def build_serialized_network(self, network, config):
        if not (self.trt.works("build") and self.trt.works(f"build for {config.capability}")):
            return None
        self.trt.builds.append(Names(file=Path(network.path).name, content=network.content, **vars(config)))
        return json.dumps({"shapes": config.shapes, "serial": len(self.trt.builds)}).encode()


class Config:
    def __init__(self, trt):
        self.trt, self.capability, self.flags, self.timings = trt, None, set(), None

    def add_optimization_profile(self, profile):
        self.shapes = profile.shapes

    def set_memory_pool_limit(self, pool, size):
        self.workspace = size

    def set_flag(self, flag):
        self.flags.add(flag)

    def set_compute_capability(self, capability, index):
        self.capability = capability
        return index < self.num_compute_capabilities

    def create_timing_cache(self, content):
        return Names(content=content, serialize=lambda: (content or self.trt.cuda) + b" timed")

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache.content
        return not cache.content or cache.content.startswith(self.trt.cuda)


class RuntimeConfig:
    def __init__(self, trt):
        self.trt = trt

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy

    def create_runtime_cache(self):
        def deserialize(content):
            self.trt.kernels_offered.append(content)
            return self.trt.works("kernels")

        return Names(deserialize=deserialize, serialize=lambda: b"kernels")

    def set_runtime_cache(self, cache):
        return True


class Engine:
    def __init__(self, trt, plan):
        build = trt.builds[plan["serial"] - 1]
        self.trt, self.shapes, self.network = trt, plan["shapes"], trt.network_of(build.content)
        self.refittable, self.used = "refit" in build.flags, False
        self.device_memory_size_v2 = SCRATCH * len(self.shapes)  # so a noisy engine needs more
        trt.alive.add(self)

    def create_runtime_config(self):
        return RuntimeConfig(self.trt)

    def create_execution_context(self, how):
        if self.trt.rtx:
            assert (how.dynamic_shapes_kernel_specialization_strategy, how.cuda_graph_strategy) == ("eager", "disabled")
        assert (how.strategy if self.trt.rtx else how) == "user managed"
        self.used = True
        return Context(self) if self.trt.works("context") else None


class Context:
    def __init__(self, engine):
        self.engine, self.trt = engine, engine.trt
        self.seen = Names(shapes={}, addresses={}, scratch=None, streams=set())
        self.trt.contexts.append(self.seen)
        self.trt.alive.add(self)

    def set_input_shape(self, name, shape):
        assert not self.seen.streams, "a context was reshaped after use, which spoils its captured graph"
        self.seen.shapes[name] = shape
        smallest, _, largest = self.engine.shapes[name]
        return all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True))

    def set_tensor_address(self, name, address):
        self.seen.addresses[name] = address
        return True

    def update_device_memory_size_for_shapes(self):
        assert set(self.seen.shapes) == set(self.engine.shapes)
        return SCRATCH // 2

    def set_device_memory(self, address, size):
        assert size >= self.engine.device_memory_size_v2
        self.trt.gpu.bytes_at(address, size)
        self.seen.scratch = address

    def is_stream_capturable(self, stream):
        return self.trt.works("capturable")

    def execute_async_v3(self, stream):
        assert self.seen.scratch
        self.seen.streams.add(stream)
        batch, _, *sides = self.seen.shapes["stack"]
        shapes = {
            **self.seen.shapes,
            **dict.fromkeys(self.seen.addresses.keys() - self.seen.shapes.keys(), (batch, 1, *sides)),
        }
        tensors = {name: (self.seen.addresses[name], shape) for name, shape in shapes.items()}
        engine, alive = weakref.proxy(self.engine), weakref.ref(self)

        def network(**inputs):
            assert alive(), "a graph outlived its context"
            return engine.network(**inputs)

        self.trt.gpu.enqueue_network(stream, network, tensors)
        return self.trt.works("execute")
