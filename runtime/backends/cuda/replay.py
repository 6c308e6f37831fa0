"""What the GPU back ends share: preallocated buffers, shape buckets, and one CUDA graph launch per batch.

Batches are dealt to a few lanes. Each has its own thread, stream and buffers, so one lane's copies overlap
another's compute.
"""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings, clear_around
from ptrt.runtime.backends.cuda.gpu import Gpu
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import MAX_SIDE, SIDE_MULTIPLE, Slices, Window

Launch = Callable[[], None]

WHOLE_SLICE_BATCH = 2  # networks that cannot be cropped are also the large ones
MOST_LAUNCHES = 512  # each holds a captured graph and a context. A cohort of one scanner needs about a hundred.


class Bucket(NamedTuple):
    """A graph at one fixed shape."""

    graph: Graph
    batch: int
    height: int
    width: int


class Lane:
    """Its buffers fit the largest bucket and never move, as graph replay requires."""

    def __init__(self, gpu: Gpu, batch: int, network: Network) -> None:
        self.gpu, self.stream = gpu, gpu.new_stream()
        self._network, fullest = network, max(network.tasks, key=lambda task: len(task.sources))
        channels = self._channels(fullest, noisy=True)
        self.launches: dict[Bucket, Launch] = {}
        context = network.context_slices
        # Slices that share planes need a few more than their own count, even in a batch of one.
        self._planes = {name: batch * count for name, count in channels.items()}
        self._planes["planes"] = max(batch * context, batch + 3 * context) * len(fullest.sources)
        self._device: dict[str, int] = {}
        self._host: dict[str, np.ndarray] = {}

    def address(self, name: str) -> int:
        if name not in self._device:
            self._device[name] = self.gpu.device_memory(4 * self._planes[name] * MAX_SIDE**2)
        return self._device[name]

    def host(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._host:
            self._host[name] = self.gpu.pinned_floats(self._planes[name] * MAX_SIDE**2)
        return self._host[name][: math.prod(shape)].reshape(shape)

    def tensors(self, bucket: Bucket) -> dict[str, tuple[int, tuple[int, ...]]]:
        """The device address and shape of each of the graph's FP32 inputs and outputs."""
        channels = self._channels(bucket.graph.task, bucket.graph.noisy)
        return {name: (self.address(name), (bucket.batch, count, *bucket[2:])) for name, count in channels.items()}

    def _channels(self, task: Task, noisy: bool) -> dict[str, int]:
        return self._network.input_planes(task, noisy) | dict.fromkeys(self._network.outputs, 1)


class ReplayBackend(Backend):
    best_batch = 16
    side_multiple = SIDE_MULTIPLE
    lane_count: ClassVar[int] = 4

    def __init__(self, bundle: Bundle, settings: Settings, gpu: Gpu | None = None) -> None:
        super().__init__(bundle, settings)
        self.gpu = gpu or Gpu(settings.gpu)
        self.device = self.gpu.name
        lanes = self.lane_count if self.network.croppable else 1
        self.batch = self.batch if self.network.croppable else settings.batch or WHOLE_SLICE_BATCH
        self.lanes = [Lane(self.gpu, self.batch, self.network) for _ in range(lanes)]
        self._capturing = threading.Lock()

    @abstractmethod
    def _enqueuer(self, lane: Lane, bucket: Bucket) -> Launch:
        """A function that puts the network on the lane's stream, bound to `lane.tensors(bucket)`.

        It is kept until `close` or `_forget_launches`. After its first call it must neither allocate nor wait.
        """

    def _launcher(self, lane: Lane, bucket: Bucket) -> Launch:
        enqueue = self._enqueuer(lane, bucket)
        enqueue()  # libraries set themselves up on the first call, which cannot be captured
        self.gpu.wait(lane.stream)
        replay = self.gpu.capture(lane.stream, enqueue)
        return lambda keep_alive=enqueue: replay()  # type: ignore[misc]

    def bucket(self, graph: Graph, window: Window) -> Bucket:
        """A lone slice has a bucket of its own, for latency. Other short batches are padded."""
        count, height, width = window.shape
        return Bucket(graph, 1 if count == 1 else self.batch, height, width)

    def launch_for(self, lane: Lane, bucket: Bucket) -> Launch:
        if bucket not in lane.launches:
            with self._capturing:
                lane.launches[bucket] = self._launcher(lane, bucket)
        return lane.launches[bucket]

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        if sum(len(lane.launches) for lane in self.lanes) + len(windows) > MOST_LAUNCHES:
            self._forget_launches()

        def drive(index: int) -> None:
            self.gpu.bind_thread()
            lane = self.lanes[index]
            for window in windows[index :: len(self.lanes)]:
                launch = self.launch_for(lane, self.bucket(graph, window))
                self.copy_in(lane, slices, window, draw)
                launch()
                self.copy_out(lane, window, out)

        self._in_parallel(drive, range(min(len(self.lanes), len(windows))), len(self.lanes))

    def copy_in(self, lane: Lane, slices: Slices, window: Window, draw: Draw | None) -> None:
        """Send each plane once, and let the GPU repeat it among the stacks that need it."""
        count, height, width = window.shape
        planes = slices.planes_of(window)
        staged, size = lane.host("planes", planes.shape), 4 * height * width
        np.copyto(staged, planes)
        self.gpu.upload(lane.address("planes"), staged, lane.stream)
        for channel, (scan, neighbour) in enumerate(np.ndindex(len(planes), slices.context)):
            first = scan * planes.shape[1] + neighbour * slices.context_step
            source = lane.address("planes") + first * size, slices.slice_step * size
            target = lane.address("stack") + channel * size, len(planes) * slices.context * size
            self.gpu.copy_rows(target, source, size, count, lane.stream)
        if draw is not None:
            noise = lane.host("noise", (count, self.network.noise_planes, height, width))
            draw.fill(noise, slices, window, self.network)
            self.gpu.upload(lane.address("noise"), noise, lane.stream)

    def copy_out(self, lane: Lane, window: Window, out: np.ndarray) -> None:
        answers = {name: lane.host(name, window.shape) for name in self.network.outputs[: len(out)]}
        for name, answer in answers.items():
            self.gpu.download(answer, lane.address(name), lane.stream)
        clear_around(out, window)  # while the GPU works
        self.gpu.wait(lane.stream)
        self._paste(out, window, list(answers.values()), cleared=True)

    def _forget_launches(self) -> None:
        """Between scans, when no lane is at work. Those that are still needed are captured again."""
        self.gpu.bind_thread()
        for lane in self.lanes:
            lane.launches.clear()
        self.gpu.destroy_graphs()

    def _release(self) -> None:
        """Drop the library's own objects, while the streams and buffers that they use still exist."""

    def close(self) -> None:
        with self._turn:
            super().close()
            self.lanes.clear()
            self._release()
            self.gpu.close()
