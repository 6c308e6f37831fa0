"""One task's 8-bit graphs in any mixture of layers, built and run in memory."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ptrt.calibration.cpu_graph import cpu_graph
from ptrt.calibration.examples import Example
from ptrt.calibration.fitting import DRAW, Pair
from ptrt.calibration.fused_graph import fused_graph
from ptrt.calibration.qdq_graph import qdq_graph
from ptrt.export.blueprints import Blueprint, FusedBlueprint, OnnxBlueprint
from ptrt.export.exporter import backend_of_kind
from ptrt.export.overlays import with_graph
from ptrt.runtime.backends.base import Backend
from ptrt.runtime.bundle.graphs import FUSED, INT8, QDQ, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.tasks import Task

BUILDERS = {INT8: cpu_graph, QDQ: qdq_graph}
EIGHT_BIT = (*BUILDERS, FUSED)


class Candidate(NamedTuple):
    graph: Graph
    blueprint: Blueprint
    backend: Backend

    def answers(self, examples: Sequence[Example]) -> list[np.ndarray]:
        draw = DRAW if self.graph.noisy else None
        return [self.backend.run_unproven(example.slices, self.graph.task, draw) for example in examples]


class Candidates:
    """A spared layer runs in float, which ptrt's own kernels cannot do."""

    def __init__(self, bundle: Bundle, task: Task, pair: Pair) -> None:
        self.bundle, self.task, self._pair, self.layers = bundle, task, pair, frozenset(pair.plain.weights)
        self.build = lru_cache(1)(self._build)

    def _build(self, kind: str, noisy: bool, spared: tuple[str, ...]) -> Candidate:
        graph, one = Graph(self.task, kind, noisy), self._pair[noisy]
        blueprint: Blueprint
        if kind == FUSED:
            blueprint = FusedBlueprint(fused_graph(one.graph, one.ranges, one.weights))
        else:
            weights = {layer: rounded for layer, rounded in one.weights.items() if layer not in spared}
            blueprint = OnnxBlueprint(BUILDERS[kind](one.graph, one.ranges, weights))
        return Candidate(graph, blueprint, backend_of_kind(with_graph(self.bundle, graph, blueprint), kind, 1))
