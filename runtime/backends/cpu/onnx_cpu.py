"""ONNX Runtime on the CPU. Each thread takes whole slices, which stay in its cache and need no barriers."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.imaging.slices import Draw, Slices, Window

MOST_LOADED = 6  # graphs at once, so that memory does not grow with the tasks run


class OnnxCpuBackend(Backend):
    name = "onnx-cpu"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self._session = lru_cache(MOST_LOADED)(lambda graph: cpu_session(*bundle.content(graph)))

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        largest_first = sorted(windows, key=lambda window: -math.prod(window.shape))  # so that threads end together
        self._in_parallel(self._runner(graph, slices, draw, out), largest_first, self.settings.threads)

    def _runner(self, graph: Graph, slices: Slices, draw: Draw | None, out: np.ndarray) -> Callable[[Window], None]:
        session, names = self._session(graph), list(self.network.outputs[: len(out)])
        return lambda window: self._paste(out, window, session.run(names, self.inputs(slices, window, draw)))

    def close(self) -> None:
        super().close()
        self._session.cache_clear()
