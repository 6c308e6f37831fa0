"""ONNX Runtime on the CPU. Each thread takes whole slices, which stay in its cache and need no barriers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings, Take
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.slices import Draw, Slices, Window

MOST_LOADED = 6  # graphs at once, so that memory does not grow with the tasks run

Answers = Callable[[Window, Sequence[Draw | None]], Iterator[tuple[Window, Sequence[np.ndarray]]]]
"""Gives the outputs for each part of a window and each draw in turn. Each answer lasts until the next."""


class OnnxCpuBackend(Backend):
    name = "onnx-cpu"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self._session = lru_cache(MOST_LOADED)(lambda graph, threads: cpu_session(*bundle.content(graph), threads))

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        self._each_answer(graph, slices, windows, [draw], len(out), lambda at, _, made: self._paste(out, at, made))

    def _draw(self, slices: Slices, task: Task, draws: Sequence[Draw], take: Take) -> None:
        def take_checked(window: Window, number: int, answers: Sequence[np.ndarray]) -> None:
            take(window, number, self._checked(answers[0]).reshape(window.shape))

        self._each_answer(self.graph(task, True), slices, self.windows(slices), draws, 1, take_checked)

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
        return lambda window, draws: ((window, session.run(names, self.inputs(slices, window, d))) for d in draws)

    def close(self) -> None:
        super().close()
        self._session.cache_clear()
