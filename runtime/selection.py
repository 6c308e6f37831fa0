"""Choosing the back end and precision for a task, and saying why a faster one was passed over."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.backends import CPU_BACKENDS, GPU_BACKENDS, Backend, Settings, open_backend
from ptrt.runtime.backends.driver import gpu_problem, load_driver
from ptrt.runtime.bundle import FP32, INT8, QDQ, Bundle, Graph
from ptrt.runtime.choices import BACKENDS, PRECISIONS
from ptrt.runtime.contrasts import Task
from ptrt.runtime.errors import BackendUnavailable, BundleError, InputError, PtrtError


class Choice(NamedTuple):
    backend: Backend
    passed_over: tuple[str, ...]


class Selector:
    """Opens back ends on first use, and keeps them. One asked for by name is never swapped for another."""

    def __init__(
        self,
        bundle: Bundle,
        backend: str,
        precision: str | None,
        threads: int,
        engines: Path | None,
        notify: Callable[[str], None],
    ) -> None:
        if backend not in ("auto", *BACKENDS):
            raise InputError(f"there is no back end {backend!r}; choose auto, {', '.join(BACKENDS)}")
        if precision not in (None, *PRECISIONS):
            raise InputError(f"there is no precision {precision!r}; choose {', '.join(PRECISIONS)}")
        self._bundle, self._name, self._precision = bundle, backend, precision
        self._options = (threads, None, engines, notify)
        self._open: dict[tuple[str, str], Backend] = {}
        self._chosen: dict[tuple[Task, bool], Choice] = {}
        self._lock = threading.Lock()
        if backend != "auto":  # refuse now, before any scan is read
            self._backend(backend, precision or BACKENDS[backend][0])

    def choose(self, task: Task, noisy: bool) -> Choice:
        with self._lock:
            if (task, noisy) not in self._chosen:
                self._chosen[task, noisy] = self._first_that_works(task, noisy)
            return self._chosen[task, noisy]

    def close(self) -> None:
        with self._lock:
            self._chosen.clear()
            while self._open:
                self._open.popitem()[1].close()

    def _backend(self, name: str, precision: str) -> Backend:
        if (name, precision) not in self._open:
            self._open[name, precision] = open_backend(name, self._bundle, Settings(precision, *self._options))
        return self._open[name, precision]

    def _first_that_works(self, task: Task, noisy: bool) -> Choice:
        self._bundle.measured(Graph(task, FP32, noisy))
        reasons: list[str] = []
        candidates = list(self._candidates(task, noisy, reasons))
        for name, precision in candidates:
            try:
                backend = self._backend(name, precision)
                backend.prove(task, noisy)
                if name in CPU_BACKENDS and self._precision is None and not self._bundle.has(Graph(task, INT8, noisy)):
                    reasons.append("passed over INT8: the bundle has no such graph that passed `ptrt calibrate`")
                return Choice(backend, tuple(reasons))
            except PtrtError as error:
                if isinstance(error, BundleError) or (name, precision) == candidates[-1]:
                    raise
                reasons.append(f"passed over {name} {precision}: {error}")
        raise BackendUnavailable(
            f"no back end here runs {self._precision}; leave out --precision, or run `ptrt doctor`"
        )

    def _candidates(self, task: Task, noisy: bool, reasons: list[str]) -> Iterator[tuple[str, str]]:
        names = [self._name]
        if self._name == "auto":
            problem = gpu_problem()
            names = [*CPU_BACKENDS] if problem else [*GPU_BACKENDS, *CPU_BACKENDS]
            if problem and load_driver():
                reasons.append(f"passed over the GPU: {problem}")
        for name in names:
            if self._precision is None and name in CPU_BACKENDS:
                if self._bundle.has(Graph(task, INT8, noisy)):
                    yield name, INT8
            elif self._precision is None:
                yield name, BACKENDS[name][0]
            elif self._precision in BACKENDS[name]:
                lacks_graph = (
                    name == "tensorrt" and self._precision == INT8 and not self._bundle.has(Graph(task, QDQ, noisy))
                )
                if len(names) == 1 or not lacks_graph:
                    yield name, self._precision
        if self._precision is None and self._name in ("auto", *CPU_BACKENDS):
            yield "cpu" if self._name == "auto" else self._name, FP32
