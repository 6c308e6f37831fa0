"""A `Gpu` in host memory that keeps CUDA's rules: work waits on its stream, and a graph replays fixed addresses."""

import math
import threading
from collections import Counter

import numpy as np

from ptrt.runtime.backends.cuda.gpu import CudaError
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.imaging.slices import joined, with_context

SPACING = 2**36


class FakeGpu:
    def __init__(self, name="Fake A100", capability=(8, 0), fail=None):
        """`fail` names a method that raises, as the driver does when memory runs out."""
        self.name, self.capability, self.fail = name, capability, fail
        self.blocks, self.pinned, self.queues, self.captures = {}, [], {}, {}
        self.counts, self.uploaded, self.closed = Counter(), 0, False
        self._lock, self._thread = threading.Lock(), threading.local()
        self.bind_thread()

    def _call(self, method, blocking=False):
        assert not self.closed, f"{method} after close"
        assert getattr(self._thread, "bound", False), f"{method} from a thread with no context"
        assert not (blocking and getattr(self._thread, "capturing", False)), f"{method} during capture"
        if method == self.fail:
            raise CudaError(f"{method} failed with CUDA_ERROR_OUT_OF_MEMORY")
        with self._lock:
            self.counts[method] += 1
            return self.counts[method]

    def bind_thread(self):
        self._thread.bound = True

    def new_stream(self):
        stream = self._call("new_stream")
        self.queues[stream] = []
        return stream

    def device_memory(self, size):
        index = self._call("device_memory", blocking=True)
        self.blocks[index] = np.zeros(size, np.uint8)
        return index * SPACING

    def pinned_floats(self, count):
        self._call("pinned_floats", blocking=True)
        self.pinned.append(block := np.empty(count, np.float32))
        return block

    def bytes_at(self, address, size):
        block, start = self.blocks[address // SPACING], address % SPACING
        assert start + size <= len(block), "an access runs past its allocation"
        return block[start : start + size]

    def floats_at(self, address, shape):
        return self.bytes_at(address, 4 * math.prod(shape)).view(np.float32).reshape(shape)

    def enqueue(self, stream, work):
        self.captures.get(stream, self.queues[stream]).append(work)

    def _pinned_bytes(self, host):
        assert host.flags.c_contiguous and any(np.may_share_memory(host, block) for block in self.pinned)
        return host.reshape(-1).view(np.uint8)

    def upload(self, address, host, stream):
        self._call("upload")
        with self._lock:
            self.uploaded += host.nbytes
        self.enqueue(stream, lambda: np.copyto(self.bytes_at(address, host.nbytes), self._pinned_bytes(host)))

    def download(self, host, address, stream):
        self._call("download")
        self.enqueue(stream, lambda: np.copyto(self._pinned_bytes(host), self.bytes_at(address, host.nbytes)))

    def copy_rows(self, target, source, size, rows, stream):
        self._call("copy_rows")
        assert min(target[1], source[1]) >= size, "a pitch is shorter than a row"

        def copy():
            for row in range(rows):
                to, start = target[0] + row * target[1], source[0] + row * source[1]
                self.bytes_at(to, size)[:] = self.bytes_at(start, size)

        self.enqueue(stream, copy)

    def wait(self, stream):
        self._call("wait", blocking=True)
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    def capture(self, stream, enqueue):
        self._call("capture")
        self.captures[stream], self._thread.capturing = [], True
        try:
            enqueue()
        finally:
            recorded, self._thread.capturing = self.captures.pop(stream), False

        generation = self.counts["destroy_graphs"]

        def launch():
            assert generation == self.counts["destroy_graphs"], "a destroyed graph was launched"
            self._call("launch")
            self.queues[stream].extend(recorded)

        return launch

    def destroy_graphs(self):
        self._call("destroy_graphs", blocking=True)

    def close(self):
        self.closed = True
        self.blocks.clear()

    def enqueue_network(self, stream, network, tensors):
        """`tensors` gives each one's address and shape."""
        tensors = dict(tensors)
        outputs = [tensors.pop(name) for name in ("image", "deviation") if name in tensors]

        def run():
            inputs = {name: self.floats_at(*place) for name, place in tensors.items()}
            for place, answer in zip(outputs, network(**inputs), strict=False):
                self.floats_at(*place)[:] = answer

        self.enqueue(stream, run)


def mixing_network(stack, noise=None):
    """Weighs every channel differently, so that a misplaced plane changes the answer."""
    inputs = stack if noise is None else np.concatenate([stack, noise], axis=1)
    mixed = sum((channel + 1) * inputs[:, [channel]] for channel in range(inputs.shape[1]))
    return mixed, -mixed


def onnx_network(content):
    session = cpu_session(*content)
    return lambda **inputs: session.run(None, inputs)


def random_slices(context, count=11, seed=0, sides=(96, 128), spacing=2.0, sources=1):
    """A cone of random tissue, so that batches crop to different shapes."""
    z, y, x = np.ogrid[:count, : sides[0], : sides[1]]
    mask = np.hypot(y / sides[0] - 0.5, x / sides[1] - 0.5) < 0.5 * (z + 1) / count
    volumes = np.random.default_rng(seed).uniform(0.5, 1.5, (sources, *mask.shape)).astype(np.float32) * mask
    first, *further = (with_context(volume, mask, context, spacing) for volume in volumes)
    return joined(first, further, mask)


def assert_mixed(answer, slices):
    stack = slices.stacks.reshape(len(answer), -1, *answer.shape[1:])
    np.testing.assert_array_equal(answer[slices.mask], mixing_network(stack)[0][:, 0][slices.mask])
