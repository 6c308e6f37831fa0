"""ONNX Runtime on the CPU. Each thread takes whole slices, which stay in its cache and need no barriers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.bundle import Bundle, Graph
from ptrt.runtime.onnx_sessions import cpu_session
from ptrt.runtime.slices import Draw, Slices, Window


class OnnxCpuBackend(Backend):
    name = "onnx-cpu"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self._sessions: dict[Graph, Any] = {}

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        largest_first = sorted(windows, key=lambda window: -math.prod(window.shape))  # so that threads end together
        self._in_parallel(self._runner(graph, slices, draw, out), largest_first, self.settings.threads)

    def _runner(self, graph: Graph, slices: Slices, draw: Draw | None, out: np.ndarray) -> Callable[[Window], None]:
        if graph not in self._sessions:
            self._sessions[graph] = cpu_session(self.bundle.graph_path(graph))
        session = self._sessions[graph]
        return lambda window: self._paste(out, window, session.run(None, self.inputs(slices, window, draw))[0])

    def close(self) -> None:
        super().close()
        self._sessions.clear()
