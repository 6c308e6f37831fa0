"""The CPU's fastest path: ptrt's fused kernels for INT8 where the processor has AVX2, and else ONNX Runtime."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cpu.compiler import host_targets
from ptrt.runtime.backends.cpu.layout import PORTABLE, Target
from ptrt.runtime.backends.cpu.onnx_cpu import MOST_LOADED, Answers, OnnxCpuBackend
from ptrt.runtime.backends.cpu.program import Program
from ptrt.runtime.backends.cpu.workspace import Workspace
from ptrt.runtime.bundle.graphs import FUSED, INT8, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices, Window

MOST_THREADS_A_SLICE = 8


class CpuBackend(OnnxCpuBackend):
    """The precision FUSED insists on the kernels, on any processor. That is for calibration."""

    name = "cpu"

    def __init__(self, bundle: Bundle, settings: Settings, target: Target | None = None) -> None:
        super().__init__(bundle, settings)
        self.target = target or next(iter(host_targets() if self.precision in (INT8, FUSED) else ()), PORTABLE)
        self._program = lru_cache(MOST_LOADED)(partial(Program, bundle, target=self.target))
        self._of_thread = threading.local()

    def _kinds(self) -> tuple[str, ...]:
        return (INT8,) if (self.precision, self.target) == (INT8, PORTABLE) else super()._kinds()

    def _answerer(self, graph: Graph, slices: Slices, outputs: int, threads: int) -> Answers:
        if graph.kind != FUSED:
            return super()._answerer(graph, slices, outputs, threads)
        program, stacks, threads = self._program(graph), slices.stacks, min(threads, MOST_THREADS_A_SLICE)

        def answers(batch: Window, draws: Sequence[Draw | None]) -> Iterator[tuple[Window, Sequence[np.ndarray]]]:
            workspace, size = self._workspace(program), batch.shape[1:]
            for window in batch.split(1):
                stack = stacks[window.z.start, ..., window.y, window.x]
                workspace.plane("stack", *size).reshape(stack.shape)[:] = stack
                workspace.plane("mask", *size)[:] = slices.footprint(window.z)[window.y, window.x]
                self._together(workspace.shares(*size, threads))
                for draw in draws:
                    if draw is not None:
                        draw.fill(workspace.plane("noise", *size)[None], slices, window, self.network)
                        self._together(workspace.shares(*size, threads, drawn=True))
                    yield window, workspace.outputs(*size)

        return answers

    def _together(self, shares: list[Callable[[], None]]) -> None:
        self._in_parallel(lambda share: share(), shares, self.settings.threads)

    def _workspace(self, program: Program) -> Workspace:
        """A thread keeps only its last, so that memory does not grow with the tasks run."""
        if getattr(self._of_thread, "program", None) is not program:
            self._of_thread.workspace, self._of_thread.program = Workspace(program), program
        return self._of_thread.workspace

    def close(self) -> None:
        super().close()
        self._program.cache_clear()
        self._of_thread = threading.local()
