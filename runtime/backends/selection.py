"""Choosing the back end and precision for a task, and saying why a faster one was passed over."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.cuda.driver import gpu_problem, load_driver
from ptrt.runtime.backends.registry import BACKENDS, PRECISIONS, open_backend
from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BackendUnavailable, BundleError, InputError, PtrtError
from ptrt.runtime.core.tasks import Task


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
            self._backend(backend, precision or next(iter(BACKENDS[backend].kinds)))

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
        self._bundle.measured(Graph(task, FP32, noisy))  # refuses a task that the bundle lacks
        reasons: list[str] = []
        failure: PtrtError = BackendUnavailable(
            f"no back end here runs {self._precision}; leave out --precision, or run `ptrt doctor`"
        )
        for name, precision in self._candidates(reasons):
            graphs = [Graph(task, kind, noisy) for kind in BACKENDS[name].kinds[precision]]
            try:
                backend = self._backend(name, precision) if any(map(self._bundle.has, graphs)) else None
                if backend and self._bundle.has(backend.graph(task, noisy)):
                    backend.prove(task, noisy)
                    return Choice(backend, tuple(dict.fromkeys(reasons)))
            except BundleError:
                raise
            except PtrtError as error:
                failure = error
                reasons.append(f"passed over {name} {precision}: {error}")
                continue
            lack = f"has no {graphs[-1].name} graph that passed the gate"
            failure = BundleError(f"{self._bundle.folder}: {lack}; run `ptrt calibrate`")
            reasons.append(f"passed over {precision.upper()}: the bundle {lack} of `ptrt calibrate`")
        raise failure

    def _candidates(self, reasons: list[str]) -> list[tuple[str, str]]:
        """A GPU runs its default precision. The CPU's back ends are all tried in one precision before the next."""
        entries = {name: entry for name, entry in BACKENDS.items() if name == self._name}
        if self._name == "auto":
            if (problem := gpu_problem()) and load_driver():
                reasons.append(f"passed over the GPU: {problem}")
            entries = {name: e for name, e in BACKENDS.items() if e.automatic and not (e.on_gpu and problem)}
        if self._precision is not None:
            return [(name, self._precision) for name, entry in entries.items() if self._precision in entry.kinds]
        ranked = [
            (rank, name, precision)
            for name, entry in entries.items()
            for rank, precision in enumerate(entry.kinds)
            if rank == 0 or not entry.on_gpu
        ]
        return [(name, precision) for _, name, precision in sorted(ranked, key=lambda candidate: candidate[0])]
