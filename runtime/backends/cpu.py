"""The CPU's fastest path: ptrt's fused kernels for INT8 where the processor has VNNI, and else ONNX Runtime."""

import threading
from collections.abc import Callable

import numpy as np

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.onnx_cpu import OnnxCpuBackend
from ptrt.runtime.bundle import FUSED, INT8, Bundle, Graph
from ptrt.runtime.contrasts import Task
from ptrt.runtime.fused.compiler import host_targets
from ptrt.runtime.fused.layout import PORTABLE, Target
from ptrt.runtime.fused.program import Program
from ptrt.runtime.fused.workspace import Workspace
from ptrt.runtime.slices import Draw, Slices, Window


class CpuBackend(OnnxCpuBackend):
    """The precision FUSED insists on the kernels, on any processor. That is for calibration."""

    name = "cpu"

    def __init__(self, bundle: Bundle, settings: Settings, target: Target | None = None) -> None:
        super().__init__(bundle, settings)
        has_fused = any(bundle.has(Graph(task, FUSED, noisy)) for task in self.network.tasks for noisy in (False, True))
        wanted = has_fused and self.precision in (INT8, FUSED)
        self.target = target or next(iter(host_targets() if wanted else ()), PORTABLE)
        self._programs: dict[Graph, Program] = {}
        self._of_thread = threading.local()

    def graph(self, task: Task, noisy: bool = False) -> Graph:
        fused = Graph(task, FUSED, noisy)
        suits = self.precision == INT8 and self.target != PORTABLE and self.bundle.has(fused)
        return fused if suits else super().graph(task, noisy)

    def _runner(self, graph: Graph, slices: Slices, draw: Draw | None, out: np.ndarray) -> Callable[[Window], None]:
        if graph.kind != FUSED:
            return super()._runner(graph, slices, draw, out)
        if graph not in self._programs:
            self._programs[graph] = Program(self.bundle, graph, self.target)
        program, stacks = self._programs[graph], slices.stacks

        def run(batch: Window) -> None:
            workspace, size = self._workspace(program), batch.shape[1:]
            for window in batch.split(1):
                workspace.plane("stack", *size)[:] = stacks[window.z.start, :, window.y, window.x]
                workspace.plane("mask", *size)[:] = self._wanted(slices, window)
                if draw is not None:
                    draw.fill(workspace.plane("noise", *size)[None], slices, window, brain_only=True)
                self._paste(out, window, workspace.run(*size))

        return run

    def _wanted(self, slices: Slices, window: Window) -> np.ndarray | bool:
        """Only pixels near these are computed."""
        return slices.footprint(window.z)[window.y, window.x]

    def _workspace(self, program: Program) -> Workspace:
        """A thread keeps only its last, so that memory does not grow with the tasks run."""
        if getattr(self._of_thread, "program", None) is not program:
            self._of_thread.workspace, self._of_thread.program = Workspace(program), program
        return self._of_thread.workspace

    def close(self) -> None:
        super().close()
        self._programs.clear()
        self._of_thread = threading.local()
