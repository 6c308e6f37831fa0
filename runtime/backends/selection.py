"""Choosing the back end and precision for a task, and saying why a faster one was passed over."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.cuda.driver import gpu_problem, load_driver
from ptrt.runtime.backends.registry import BACKENDS, PRECISIONS, open_backend
from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BackendUnavailable, BundleError, InputError, PtrtError, Refusal
from ptrt.runtime.core.tasks import Task

RETRY_SECONDS = (60.0, 3600.0)  # the first wait before a back end that failed is tried again, and the longest


class Choice(NamedTuple):
    backend: Backend
    passed_over: tuple[str, ...]
    made_at: float = 0
    holds_for: float = math.inf


class Selector:
    """Opens back ends on first use, and keeps them. One asked for by name is never swapped for another.

    `scans` is how many are to come, if that is known. Starting a GPU may then not be worth it.
    """

    def __init__(
        self,
        bundle: Bundle,
        backend: str,
        precision: str | None,
        threads: int,
        engines: Path | None,
        notify: Callable[[str], None],
        scans: int | None = None,
        gpu: int = 0,
    ) -> None:
        if backend not in ("auto", *BACKENDS):
            raise InputError(f"there is no back end {backend!r}; choose auto, {', '.join(BACKENDS)}")
        if precision not in (None, *PRECISIONS):
            raise InputError(f"there is no precision {precision!r}; choose {', '.join(PRECISIONS)}")
        self._bundle, self._name, self._precision, self._scans = bundle, backend, precision, scans
        self._threads, self._options = threads, (threads, None, engines, notify, gpu)
        self._open: dict[tuple[str, str], Backend] = {}
        self._chosen: dict[tuple[Task, bool], Choice] = {}
        self._choosing: dict[tuple[Task, bool], threading.Lock] = {}
        self._opening, self._closed = threading.Lock(), False
        if backend != "auto":  # refuse now, before any scan is read
            self._backend(backend, precision or next(iter(BACKENDS[backend].kinds)))

    def choose(self, task: Task, samples: int | None = None) -> Choice:
        """Only callers who want the same task wait for its engine."""
        key = task, samples is not None
        with self._choosing.setdefault(key, threading.Lock()):
            last = self._chosen.get(key)
            if last and time.monotonic() - last.made_at < last.holds_for and last.backend in self._open.values():
                return last
            choice = self._first_that_works(task, samples)
            if choice.passed_over:
                first, longest = RETRY_SECONDS
                holds_for = min(2 * last.holds_for, longest) if last and last.passed_over else first
                choice = choice._replace(made_at=time.monotonic(), holds_for=holds_for)
            self._chosen[key] = choice
            return choice

    def has_graph(self, task: Task) -> bool:
        """Whether the bundle has it in the precision that was asked for."""
        entries = [entry for name, entry in BACKENDS.items() if self._name in ("auto", name)]
        kinds = [kind for entry in entries for kind in entry.kinds.get(self._precision or "", ())]
        return not kinds or any(self._bundle.has(Graph(task, kind)) for kind in kinds)

    def discard(self, backend: Backend) -> None:
        """After a failure at work, which may have spoilt its state. The next scan opens it anew."""
        with self._opening:
            self._open = {key: other for key, other in self._open.items() if other is not backend}
        backend.close()

    def close(self) -> None:
        with self._opening:
            self._closed, opened, self._open = True, self._open, {}
        for backend in reversed(opened.values()):
            backend.close()

    def _backend(self, name: str, precision: str) -> Backend:
        with self._opening:
            if self._closed:
                raise PtrtError("this Synthesizer is closed")
            if (name, precision) not in self._open:
                opened = open_backend(name, self._bundle, Settings(precision, *self._options))
                self._open = {**self._open, (name, precision): opened}  # others read it without the lock
            return self._open[name, precision]

    def _first_that_works(self, task: Task, samples: int | None) -> Choice:
        noisy = samples is not None
        self._bundle.measured(Graph(task, FP32, noisy))  # refuses a task that the bundle lacks
        reasons: list[str] = []
        failure: PtrtError = BackendUnavailable(
            f"no back end here runs {self._precision}; leave out --precision, or run `ptrt doctor`"
        )
        for name, precision in self._candidates(task, samples, reasons):
            graphs = [Graph(task, kind, noisy) for kind in BACKENDS[name].kinds[precision]]
            try:
                backend = self._backend(name, precision) if any(map(self._bundle.has, graphs)) else None
                if backend and self._bundle.has(backend.graph(task, noisy)):
                    backend.prove(task, noisy)
                    return Choice(backend, tuple(dict.fromkeys(reasons)))
            except BundleError:
                raise
            except PtrtError as error:
                if not isinstance(error, Refusal) and (spoilt := self._open.get((name, precision))):
                    self.discard(spoilt)
                failure = error
                reasons.append(f"passed over {name} {precision}: {error}")
                continue
            lack = f"has no {graphs[-1].name} graph that passed the gate"
            failure = BundleError(f"{self._bundle.folder}: {lack}; run `ptrt calibrate`")
            reasons.append(f"passed over {precision.upper()}: the bundle {lack} of `ptrt calibrate`")
        raise failure

    def _candidates(self, task: Task, samples: int | None, reasons: list[str]) -> list[tuple[str, str]]:
        """A GPU runs its default precision. The CPU's back ends are all tried in one precision before the next."""
        entries = {name: entry for name, entry in BACKENDS.items() if name == self._name}
        if self._name == "auto":
            entries = {name: entry for name, entry in BACKENDS.items() if entry.automatic}
            if self._scans is not None and self._precision is None and load_driver():
                from ptrt.runtime.backends.estimates import cpu_seconds

                on_cpu = self._scans * cpu_seconds(self._bundle, task, samples, self._threads)
                entries = {name: entry for name, entry in entries.items() if entry.start_seconds < on_cpu}
            if any(entry.on_gpu for entry in entries.values()) and (problem := gpu_problem()):
                reasons += [f"passed over the GPU: {problem}"] * bool(load_driver())
                entries = {name: entry for name, entry in entries.items() if not entry.on_gpu}
        if self._precision is not None:
            return [(name, self._precision) for name, entry in entries.items() if self._precision in entry.kinds]
        ranked = [
            (rank, name, precision)
            for name, entry in entries.items()
            for rank, precision in enumerate(entry.kinds)
            if rank == 0 or not entry.on_gpu
        ]
        return [(name, precision) for _, name, precision in sorted(ranked, key=lambda candidate: candidate[0])]
