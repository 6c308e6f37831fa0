"""ONNX Runtime on the CPU. Each thread takes whole slices, which stay in its cache and need no barriers."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings, Take
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices, Window

MOST_LOADED = 6  # graphs at once, so that memory does not grow with the tasks run
DRAWS_TOGETHER = 8
_INHERITED: list[object] = []

Answers = Callable[[Window, Sequence[Draw | None]], Iterator[tuple[Window, Sequence[np.ndarray]]]]
"""Gives the outputs for each part of a window and each draw in turn. Each answer lasts until the next."""


class OnnxCpuBackend(Backend):
    name = "onnx-cpu"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self._pid = os.getpid()
        self._session = lru_cache(MOST_LOADED)(
            lambda graph, threads: cpu_session(*bundle.content(graph), threads, mixed_batches=graph.noisy)
        )

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        self._each_answer(graph, slices, windows, [draw], len(out), lambda at, _, made: self._paste(out, at, made))

    def _draw(self, slices: Slices, task: Task, draws: Sequence[Draw], take: Take) -> None:
        def take_checked(window: Window, number: int, answers: Sequence[np.ndarray]) -> None:
            take(window, number, [self._checked(answer).reshape(window.shape) for answer in answers])

        outputs = len(self.network.outputs)
        self._each_answer(self.graph(task, True), slices, self.windows(slices), draws, outputs, take_checked)

    def _each_answer(
        self,
        graph: Graph,
        slices: Slices,
        windows: list[Window],
        draws: Sequence[Draw | None],
        outputs: int,
        take: Callable[[Window, int, Sequence[np.ndarray]], None],
    ) -> None:
        """The threads share a lone window, and otherwise take one each."""
        answers = self._answerer(graph, slices, outputs, self.settings.threads if len(windows) == 1 else 1)

        def run(window: Window) -> None:
            for turn, (part, made) in enumerate(answers(window, draws)):
                take(part, turn % len(draws), made)

        largest_first = sorted(windows, key=lambda window: -math.prod(window.shape))  # so that threads end together
        self._in_parallel(run, largest_first, self.settings.threads)

    def _answerer(self, graph: Graph, slices: Slices, outputs: int, threads: int) -> Answers:
        session, names = self._session(graph, threads), list(self.network.outputs[:outputs])

        def answers(window: Window, draws: Sequence[Draw | None]) -> Iterator[tuple[Window, Sequence[np.ndarray]]]:
            # One slice broadcasts against a batch of noise, so the encoder runs once for all of it.
            together = DRAWS_TOGETHER if self.network.croppable and window.shape[0] == 1 else 1
            for start in range(0, len(draws), together):
                feed, *further = (self.inputs(slices, window, draw) for draw in draws[start : start + together])
                if further:
                    feed["noise"] = np.concatenate([one["noise"] for one in (feed, *further)])
                count = (1 + len(further)) * window.shape[0]
                made = (np.broadcast_to(each, (count, *each.shape[1:])) for each in session.run(names, feed))
                for one in zip(*(np.split(each, 1 + len(further)) for each in made), strict=True):
                    yield window, one

        return answers

    def close(self) -> None:
        super().close()
        if os.getpid() != self._pid:  # a session would wait for ever for the threads that only its parent has
            return _INHERITED.append(self._session)
        self._session.cache_clear()
