"""A TensorRT engine holding the encoder and every step, replayed as one CUDA graph per batch."""

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda.engines.keys import Target
from ptrt.runtime.backends.cuda.engines.library import load_library
from ptrt.runtime.backends.cuda.engines.store import EngineStore
from ptrt.runtime.backends.cuda.gpu import Gpu
from ptrt.runtime.backends.cuda.replay import WHOLE_SLICE_BATCH, Bucket, Lane, Launch, ReplayBackend
from ptrt.runtime.backends.cuda.starting import starting
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.network import Network


def engine_batch(network: Network, batch: int = 1) -> int:
    """Smaller batches use the default's engine, so that a cache filled by `ptrt build` serves them too."""
    return max(batch, TensorRTBackend.best_batch if network.croppable else WHOLE_SLICE_BATCH)


class TensorRTBackend(ReplayBackend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, settings: Settings, gpu: Gpu | None = None) -> None:
        with starting(gpu, settings.gpu) as gpu:  # first, because TensorRT can crash where there is no driver
            library = load_library()
            super().__init__(bundle, settings, gpu)
            batch = engine_batch(self.network, self.batch)
            self.store = EngineStore(library, Target.of(gpu), bundle, batch, settings.engines, settings.notify)
        self._scratch: dict[int, tuple[int, int]] = {}

    def _load(self, graph: Graph) -> None:
        self.gpu.bind_thread()
        self.store.engine(graph)

    def _enqueuer(self, lane: Lane, bucket: Bucket) -> Launch:
        engine = self.store.engine(bucket.graph)
        return engine.bind(lane.tensors(bucket), lane.stream, lambda size: self._scratch_of(lane, size))

    def _scratch_of(self, lane: Lane, size: int) -> int:
        """A lane's contexts take turns, so they share. A block that is outgrown stays, as graphs still point at it."""
        address, capacity = self._scratch.get(lane.stream, (0, 0))
        if size > capacity:
            address = self.gpu.device_memory(size)
            self._scratch[lane.stream] = address, size
        return address

    def _forget_launches(self) -> None:
        super()._forget_launches()
        self.store.unbind()

    def _release(self) -> None:
        self.store.close()
