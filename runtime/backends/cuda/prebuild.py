"""Filling the engine cache before first use, for this machine's GPU or ahead of time for another."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda.driver import gpu_problem
from ptrt.runtime.backends.cuda.engines import rtx
from ptrt.runtime.backends.cuda.engines.keys import Target
from ptrt.runtime.backends.cuda.engines.library import load_library
from ptrt.runtime.backends.cuda.engines.store import EngineStore
from ptrt.runtime.backends.cuda.tensorrt import TensorRTBackend, engine_batch
from ptrt.runtime.backends.registry import BACKENDS
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BackendUnavailable, InputError, OutputError
from ptrt.runtime.core.tasks import Task


class CachedEngine(NamedTuple):
    graph: Graph
    path: Path
    probe_db: float | None
    """None for an engine built ahead of time, which answers the probe on the machine that runs it."""


def tensorrt_can_build() -> str | None:
    """Why engines cannot be built for this machine, in one line, or None if they can."""
    if problem := gpu_problem():
        return f"no usable GPU: {problem}; `ptrt build --arch` builds for another machine, with TensorRT-RTX"
    try:
        load_library()
    except BackendUnavailable as error:
        return str(error)
    return None


def build_engines(
    bundle: Bundle,
    *,
    precision: str = "fp16",
    arch: str | None = None,
    engines: Path | None = None,
    tasks: Sequence[Task] | None = None,
    notify: Callable[[str], None] = lambda message: None,
) -> list[CachedEngine]:
    """The engine of each of the bundle's graphs of that precision, built unless the cache already holds it."""
    graphs = _graphs(bundle, precision, tasks or bundle.network.tasks)
    if arch is not None:
        library = load_library(rtx_only=True)
        if arch not in (known := rtx.architectures(library)):
            raise InputError(f"{library.title} cannot build ahead for {arch}; choose --arch from {', '.join(known)}")
        store = EngineStore(library, Target(arch), bundle, engine_batch(bundle.network), engines, notify)
        return _fill(store, graphs, store.build)
    if reason := tensorrt_can_build():
        raise BackendUnavailable(reason)
    with TensorRTBackend(bundle, Settings(precision, engines=engines, notify=notify)) as backend:
        return _fill(backend.store, graphs, lambda graph: backend.prove(graph.task, graph.noisy))


def _graphs(bundle: Bundle, precision: str, tasks: Sequence[Task]) -> list[Graph]:
    kinds = BACKENDS[TensorRTBackend.name].kinds
    if precision not in kinds:
        raise InputError(f"engines are not built in {precision}; choose --precision {' or '.join(kinds)}")
    wanted = [Graph(task, kinds[precision][0], noisy) for noisy in (False, True) for task in tasks]
    present = [graph for graph in wanted if bundle.has(graph)]  # calibration leaves out what fails its gate
    if not present:
        bundle.measured(wanted[0])  # raises, and names the remedy
    return present


def _fill(store: EngineStore, graphs: list[Graph], obtain: Callable[[Graph], float | None]) -> list[CachedEngine]:
    def stored(graph: Graph) -> Path | None:
        return next((path for path, plan in store.cache.entries(store.name(graph)) if plan is not None), None)

    filled = []
    for graph in graphs:
        if stored(graph) is None:
            store.cache.require_writable()
        probe_db = obtain(graph)
        if (path := stored(graph)) is None:
            raise OutputError(f"{store.cache.writable}: the engine could not be kept; free space or use --engines")
        filled.append(CachedEngine(graph, path, probe_db))
    return filled
