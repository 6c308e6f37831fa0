"""One contender in a process of its own, so that its memory is its own and its threads disturb no other."""

import gc
import re
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ptrt.benchmarks import peers
from ptrt.benchmarks.contenders import CROPPED, OURS, Workload, contenders
from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.cuda.gpu import Gpu
from ptrt.runtime.backends.cuda.replay import ReplayBackend
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.imaging.slices import Slices

CPU_TUNING_SLICES = 16
ENOUGH_SECONDS = 5


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def repeated(action: Callable[[], object], most: int) -> list[float]:
    """Fewer runs of what is slow, since noise matters less there."""
    times = [seconds(action)]
    while len(times) < most and sum(times) < ENOUGH_SECONDS:
        times.append(seconds(action))
    return times


class Worker:
    def __init__(self, name: str, work: Workload) -> None:
        self.name, self.work, self.bundle = name, work, Bundle(work.model)
        self._contender = contenders(work, name.endswith(CROPPED))[name.removesuffix(CROPPED)]
        self._gpu = Gpu() if work.on_gpu else None
        self._gpu_free = self._gpu.call("cuMemGetInfo") if self._gpu else 0
        self._startup: float | None = None
        middle = len(work.slices.mask) // 2
        self._one_slice = work.slices.select(slice(middle, middle + 1))
        first = max(0, middle - CPU_TUNING_SLICES // 2)
        self._trial = work.slices if work.on_gpu else work.slices.select(slice(first, first + CPU_TUNING_SLICES))

        count = len(work.slices.mask)
        batches = list(dict.fromkeys(batch and min(batch, count) for batch in self._contender.batches))
        self.batch = batches[0] if len(batches) == 1 else min(batches, key=self._try_batch)
        gc.collect()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak that trying batch sizes reached
        self.backend = self._start(self.batch)
        for _ in range(3 if work.on_gpu else 1):
            self.answer = self._run(self.backend, work.slices)

    def _start(self, batch: int | None) -> Backend:
        """Start-up runs from nothing to a first answer, with imports, compiling and engine builds."""
        start = time.perf_counter()
        settings = Settings(self._contender.precision, self.work.threads, batch, self.work.engines)
        backend = self._contender.start(self.bundle, settings)
        if not self.name.startswith(OURS) and not self.name.endswith(CROPPED):
            backend.windows = partial(peers.whole_slices, batch=backend.batch)  # type: ignore[method-assign]
        self._run(backend, self._trial if self.work.on_gpu else self._one_slice)
        self._startup = self._startup or time.perf_counter() - start
        return backend

    def _run(self, backend: Backend, slices: Slices) -> np.ndarray:
        return (backend.run if self.name.startswith(OURS) else backend.run_unproven)(slices, self.work.task)

    def _try_batch(self, batch: int | None) -> float:
        with self._start(batch) as backend:
            return min(repeated(lambda: self._run(backend, self._trial), 5))

    def time_volume(self, repeats: int) -> list[float]:
        return [seconds(lambda: self._run(self.backend, self.work.slices)) for _ in range(repeats)]

    def result(self) -> np.ndarray:
        return self.answer

    def gpu_megabytes(self) -> float | None:
        """Valid only before another contender starts."""
        return round((self._gpu_free - self._gpu.call("cuMemGetInfo")) / 1e6) if self._gpu else None

    def facts(self) -> dict[str, Any]:
        backend = self.backend
        facts = {
            "runs": f"{backend.name} {backend.precision}" if self.name.startswith(OURS) else backend.precision,
            "batch": min(backend.batch, len(self.work.slices.mask)),
            "startup_s": round(self._startup or 0, 2),
            "peak_memory_mb": _peak_megabytes(),
            **self._stage_milliseconds(),
        }
        # A second compilation for this one figure would take minutes on a GPU.
        if not (self.work.on_gpu and "compile" in self.name):
            single = backend if self.batch in (None, 1) else self._start(1)
            times = repeated(lambda: self._run(single, self._one_slice), 9)
            facts["slice_ms"] = round(1000 * statistics.median(times), 2)
        return facts

    def _stage_milliseconds(self) -> dict[str, float]:
        """Each stage alone, waiting after each. A real run overlaps them, so they can add up to more."""
        backend, slices, out = self.backend, self.work.slices, np.zeros_like(self.answer)[None]
        wait: Callable[[], None]
        if isinstance(backend, ReplayBackend):
            lane, graph = backend.lanes[0], backend.graph(self.work.task)
            wait = partial(backend.gpu.wait, lane.stream)
            batches: list[list[Any]] = [
                [
                    partial(backend.copy_in, lane, slices, window, None),
                    backend.launch_for(lane, backend.bucket(graph, window)),
                    partial(backend.copy_out, lane, window, out),
                ]
                for window in backend.windows(slices)
            ]
        elif isinstance(backend, peers.TorchGpu):
            wait, batches = backend.wait, [backend.stages(slices, window, out) for window in backend.windows(slices)]
        else:
            return {}
        rounds = [[[seconds(stage) + seconds(wait) for stage in stages] for stages in batches] for _ in range(7)]
        medians = np.median(1000 * np.sum(rounds, axis=1), axis=0).round(2).tolist()
        return dict(zip(("copy_in_ms", "compute_ms", "copy_out_ms"), medians, strict=True))


def _peak_megabytes() -> int | None:
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return round(int(peak[1]) * 1024 / 1e6) if peak else None


_worker: Worker


def start(name: str, work: Workload) -> None:
    global _worker
    _worker = Worker(name, work)


def ask(method: str, *arguments: Any) -> Any:
    return getattr(_worker, method)(*arguments)
