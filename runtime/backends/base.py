"""The contract that every back end keeps: prepared slices in, synthetic slices out."""

import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np

from ptrt.runtime.backends.registry import BACKENDS
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.bundle.probe import PROBE_DRAW, read_probe
from ptrt.runtime.core.errors import AccuracyError, PtrtError
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.core.threads import in_blocks
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices, Window, plan_windows

INT8_PROBE_SLACK_DB = 3.0
DEVIATION_PROBE_DB = 20.0

Take = Callable[[Window, int, Sequence[np.ndarray]], None]
"""Is given a window, the number of a draw, and the network's outputs there, which it must not keep.

Draws share their deviation, so only the first is sure to come with it.
"""
Job = TypeVar("Job")
Opened = TypeVar("Opened", bound="Backend")


class Closed(PtrtError):
    """A back end was closed before its caller's turn came."""


@dataclass(frozen=True)
class Settings:
    precision: str
    threads: int = 1
    batch: int | None = None
    """The most slices in a batch. None takes the back end's own best."""
    engines: Path | None = None
    notify: Callable[[str], None] = lambda message: None
    """Told of slow first-use work, such as building an engine."""
    gpu: int = 0
    """Among those that CUDA_VISIBLE_DEVICES leaves visible."""


def clear_around(out: np.ndarray, window: Window) -> None:
    """Zero the window's slices, unless it covers them. Whole rows of bytes clear faster than the margins alone."""
    if window.shape[1:] != out.shape[2:]:
        out[:, window.z].view(np.uint8).fill(0)


class Backend(ABC):
    """A constructor raises BackendUnavailable if it cannot run here. Calls from several threads take turns."""

    name: ClassVar[str]
    best_batch: ClassVar[int] = 1
    side_multiple: ClassVar[int] = 1
    device = "CPU"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self.bundle, self.settings, self.network = bundle, settings, bundle.network
        self.precision, self.batch = settings.precision, settings.batch or self.best_batch
        self._probe_db: dict[Graph, float] = {}
        self._turn = threading.RLock()
        self._workers: ThreadPoolExecutor | None = None
        self._workers_pid = 0
        self._closed = False
        self._spare: deque[np.ndarray] = deque(maxlen=2)

    @abstractmethod
    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        """Run each window, and hand its answers to `_paste`. Until then, its slices of `out` are stale.

        `out` is [outputs, N, H, W], for the first one or two of the network's outputs.
        """

    def _load(self, graph: Graph) -> None:  # noqa: B027 (most have nothing slow to do)
        """Slow first-use work, such as building an engine. Other threads go on computing meanwhile."""

    def graph(self, task: Task, noisy: bool = False) -> Graph:
        """The best of the kinds that it runs, among those that the bundle has."""
        graphs = [Graph(task, kind, noisy) for kind in self._kinds()]
        return next(filter(self.bundle.has, graphs), graphs[-1])

    def _kinds(self) -> tuple[str, ...]:
        """Code that measures graphs may give any kind as the precision."""
        entry = BACKENDS.get(self.name)
        return (entry.kinds if entry else {}).get(self.precision, (self.precision,))

    def windows(self, slices: Slices) -> list[Window]:
        """The crop moves the answer a little, so it is the back end's own whatever the batch size."""
        return [part for window in self._crops(slices, self.best_batch) for part in window.split(self.batch)]

    def _crops(self, slices: Slices, slices_each: int) -> list[Window]:
        stride = self.network.stride if self.network.croppable else None
        return plan_windows(slices, slices_each, stride, self.side_multiple)

    def prove(self, task: Task, noisy: bool = False) -> float:
        """Answer the bundle's probe, once per graph. Returns the agreement in dB, or raises AccuracyError."""
        if (graph := self.graph(task, noisy)) in self._probe_db:
            return self._probe_db[graph]
        if not self._closed:
            self._load(graph)
        with self._turn:
            if graph not in self._probe_db:
                recorded = self.bundle.measured(graph)["probe_db"]
                # INT8 is gated on real scans. Here it must do as well as it did there, which saturating CPUs do not.
                required = (
                    max(recorded - INT8_PROBE_SLACK_DB, DEVIATION_PROBE_DB)
                    if self.precision == "int8"
                    else REQUIRED_DB[self.precision]
                )
                found = self.answer_probe(task, noisy)
                if found < required:
                    raise AccuracyError(
                        f"{self.name} in {self.precision} fails the bundle's probe on this machine "
                        f"({found:.1f} dB, and {required:.1f} are needed); choose another --backend or --precision"
                    )
                self._probe_db[graph] = found
            return self._probe_db[graph]

    def answer_probe(self, task: Task, noisy: bool) -> float:
        """The image's agreement in dB, or the deviation's if that is far off."""
        slices, image, deviation = read_probe(self.bundle, task, noisy)
        answers = self.all_outputs(slices, task, PROBE_DRAW if noisy else None)
        if (
            deviation is not None
            and (found := compare(deviation, answers[1], slices.mask).decibels) < DEVIATION_PROBE_DB
        ):
            return found
        return compare(image, answers[0], slices.mask).decibels

    def all_outputs(self, slices: Slices, task: Task, draw: Draw | None = None) -> np.ndarray:
        """Unproven, as [outputs, N, H, W]."""
        return self._outputs(slices, task, draw, len(self.network.outputs))

    def run(self, slices: Slices, task: Task, draw: Draw | None = None) -> np.ndarray:
        """[N, H, W], finite, and the caller's to keep. Only voxels in `slices.mask` mean anything."""
        self.prove(task, draw is not None)
        return self.run_unproven(slices, task, draw)

    def run_with_deviation(self, slices: Slices, task: Task, draw: Draw | None = None) -> np.ndarray:
        """[outputs, N, H, W]: the image and, if the model has that output, the error that it expects."""
        self.prove(task, draw is not None)
        return self.all_outputs(slices, task, draw)

    def run_draws(self, slices: Slices, task: Task, draws: Sequence[Draw], take: Take) -> None:
        """Each pixel's draws come in their order. Those of different windows may come from different threads."""
        self.prove(task, True)
        with self._open_turn():
            self._draw(slices, task, draws, take)

    def _draw(self, slices: Slices, task: Task, draws: Sequence[Draw], take: Take) -> None:
        def hand_over(number: int, outputs: np.ndarray, z: slice) -> None:
            take(Window(z, *(slice(0, side) for side in outputs.shape[2:])), number, list(outputs[:, z]))

        for number, draw in enumerate(draws):
            outputs = self._outputs(slices, task, draw, 1 if number else len(self.network.outputs))
            in_blocks(partial(hand_over, number, outputs), len(slices.mask), self.settings.threads)

    def run_unproven(
        self, slices: Slices, task: Task, draw: Draw | None = None, windows: list[Window] | None = None
    ) -> np.ndarray:
        """For code that measures a graph itself. `windows` replaces the back end's own crops."""
        return self._outputs(slices, task, draw, 1, windows)[0]

    def _outputs(
        self, slices: Slices, task: Task, draw: Draw | None, count: int, windows: list[Window] | None = None
    ) -> np.ndarray:
        with self._open_turn():
            out, windows = self._recycled((count, *slices.mask.shape)), windows or self.windows(slices)
            skipped = np.ones(len(slices.mask), bool)
            for window in windows:
                skipped[window.z] = False
            out[:, skipped] = 0
            self._compute(self.graph(task, draw is not None), slices, windows, draw, out)
        return out

    @contextmanager
    def _open_turn(self) -> Iterator[None]:
        with self._turn:
            if self._closed:
                raise Closed(f"the {self.name} back end is closed")
            yield

    def _recycled(self, shape: tuple[int, ...]) -> np.ndarray:
        """The memory of a result that its caller has dropped: fresh pages cost as much as a GPU's work."""
        size = math.prod(shape)
        memory = self._spare.pop() if self._spare else np.empty(0, np.float32)
        if memory.size < size:
            memory = np.zeros(size, np.float32)
        flat = np.asarray(memory.data[:size])  # every view of the result keeps this one alive
        weakref.finalize(flat, self._spare.append, memory)
        return flat.reshape(shape)

    def inputs(self, slices: Slices, window: Window, draw: Draw | None) -> dict[str, np.ndarray]:
        """The graph's inputs for a window, in host memory."""
        inputs = {"stack": slices.stack_of(window)}
        if draw is not None:
            count, height, width = window.shape
            inputs["noise"] = np.empty((count, self.network.noise_planes, height, width), np.float32)
            draw.fill(inputs["noise"], slices, window, self.network)
        return inputs

    def _paste(self, out: np.ndarray, window: Window, answers: Sequence[np.ndarray], *, cleared: bool = False) -> None:
        if not cleared:
            clear_around(out, window)
        for output, answer in zip(out, answers, strict=False):
            output[window] = self._checked(answer).reshape(window.shape)

    def _checked(self, answer: np.ndarray) -> np.ndarray:
        if not np.isfinite(answer).all():
            raise AccuracyError(f"{self.name} in {self.precision} gave values that are not finite; try --backend cpu")
        return answer

    def _in_parallel(self, work: Callable[[Job], None], jobs: Sequence[Job], threads: int) -> None:
        """Returns or raises only when no job is still running."""
        if len(jobs) == 1:
            return work(jobs[0])
        if self._workers is None or self._workers_pid != os.getpid():  # a forked child inherits no threads
            self._workers, self._workers_pid = ThreadPoolExecutor(threads, thread_name_prefix="ptrt"), os.getpid()
        futures = [self._workers.submit(work, job) for job in jobs]
        try:
            for future in futures:
                future.result()
        finally:
            wait([future for future in futures if not future.cancel()])

    def close(self) -> None:
        with self._turn:
            self._closed = True
            if self._workers:
                self._workers.shutdown()

    def __enter__(self: Opened) -> Opened:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
