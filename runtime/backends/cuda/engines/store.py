"""Getting an engine: from the cache if it holds a sound one, and otherwise by building it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from ptrt.runtime.backends.cuda.engines.builder import build_plan
from ptrt.runtime.backends.cuda.engines.execution import Engine
from ptrt.runtime.backends.cuda.engines.keys import (
    Profile,
    Target,
    built_from,
    engine_name,
    is_refittable,
    kernels_name,
    timings_name,
)
from ptrt.runtime.backends.cuda.engines.library import Library
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.cache import EngineCache
from ptrt.runtime.core.errors import BackendUnavailable, OutputError

Loaded = TypeVar("Loaded")


class EngineStore:
    """The engines of one bundle, for one GPU and batches of up to `batch` slices."""

    def __init__(
        self,
        library: Library,
        target: Target,
        bundle: Bundle,
        batch: int,
        folder: Path | None,
        notify: Callable[[str], None],
    ) -> None:
        self.library, self.target, self.cache = library, target, EngineCache(folder, notify)
        self._bundle, self._batch, self._notify = bundle, batch, notify
        self._engines: dict[Graph, Engine] = {}
        self._loading: dict[Graph, threading.Lock] = {}

    def name(self, graph: Graph) -> str:
        return engine_name(self.library, self.target, self._bundle, graph, self._profile(graph))

    def engine(self, graph: Graph) -> Engine:
        """Loaded on the GPU, until `close`. Each task has its own copy, so that captured graphs keep their weights."""
        with self._loading.setdefault(graph, threading.Lock()):
            if graph not in self._engines:
                self._engines[graph] = self._load(graph)
            return self._engines[graph]

    def _load(self, graph: Graph) -> Engine:
        kernels = self.cache.read(kernels_name(self.name(graph), self.target)) if self.library.is_rtx else None
        engine = self._fetch(graph, lambda plan: Engine(self.library, plan, kernels))
        bundle, built = built_from(self.library, self._bundle, graph)
        if built != graph or (graph.task in self._bundle.overlay.tasks and bundle is not self._bundle):
            with ExitStack() as on_failure, self._bundle.on_disk(graph) as file:
                on_failure.callback(engine.close)
                engine.refit(file)
                on_failure.pop_all()
        return engine

    def unbind(self) -> None:
        for engine in list(self._engines.values()):
            engine.unbind()

    def build(self, graph: Graph) -> None:
        """Put the engine in the cache without loading it, which would need its GPU."""
        self._fetch(graph, lambda plan: plan)

    def _fetch(self, graph: Graph, load: Callable[[bytes], Loaded]) -> Loaded:
        """`load` raises BackendUnavailable for a plan that it cannot use, which is then built again, once."""
        name, (bundle, graph) = self.name(graph), built_from(self.library, self._bundle, graph)
        rejected: set[bytes | None] = set()

        def from_cache() -> Loaded | None:
            for _, plan in self.cache.entries(name):
                if plan is not None and plan not in rejected:
                    with suppress(BackendUnavailable):
                        return load(plan)
                rejected.add(plan)
            return None

        if (loaded := from_cache()) is not None:
            return loaded
        with self.cache.building(name):
            if (loaded := from_cache()) is not None:  # another process was building it
                return loaded
            self._announce(graph, again=bool(rejected))
            timings = timings_name(self.library, self.target)
            settings = self._profile(graph), self.cache.read(timings), is_refittable(self.library, self._bundle, graph)
            with bundle.on_disk(graph) as file:
                built = build_plan(self.library, self.target, file, *settings)
            loaded = load(built.plan)
            try:
                self.cache.write(name, built.plan)
            except OutputError as error:
                self._notify(f"The engine will be built again next time: {error}")
            self._keep_if_possible(timings, built.timings)
            return loaded

    def close(self) -> None:
        for graph, loading in list(self._loading.items()):
            with loading:
                if engine := self._engines.pop(graph, None):
                    self._keep_if_possible(kernels_name(self.name(graph), self.target), engine.new_kernels())
                    engine.close()

    def _profile(self, graph: Graph) -> Profile:
        return Profile.of(self._bundle.network, graph, self._batch)

    def _announce(self, graph: Graph, *, again: bool) -> None:
        engine = f"the {graph.name} engine for {self.target.device or self.target.arch} with {self.library.title}"
        where = f"; it will be kept in {self.cache.writable}" if self.cache.writable else ""
        self._notify(
            f"Rebuilding {engine}, as the cached one is stale or damaged" if again else f"Building {engine}{where}"
        )

    def _keep_if_possible(self, name: str, content: bytes | None) -> None:
        """For entries that only save time."""
        if content:
            with suppress(OutputError):
                self.cache.write(name, content)
