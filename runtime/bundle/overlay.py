"""Tasks that stand in for a bundle's own: those of a profile, or graphs that calibration is trying."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.core.tasks import Task

OWN_TENSORS = "own.tensors"
MOST_GRAPH_BYTES = 2**24


@dataclass
class OwnTask:
    graphs: dict[str, bytes] = field(default_factory=dict)
    """Each graph's file by its name, compressed. It refers to the bundle's tensors, and to `tensors` as OWN_TENSORS."""
    tensors: bytes = b""
    measured: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each graph, as in a manifest."""
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    """The task's row of each PyTorch parameter that differs from the bundle's."""
    answers: dict[str, np.ndarray] = field(default_factory=dict)
    """To the probe, inside its brain, if they differ from the bundle's."""

    def graph_file(self, graph: Graph) -> bytes:
        return zlib.decompressobj().decompress(self.graphs[graph.name], MOST_GRAPH_BYTES)


class Overlay(NamedTuple):
    tasks: dict[Task, OwnTask]
    file: Path | None = None
    hash: str | None = None
    """This and the file are those of a profile."""

    @property
    def name(self) -> str | None:
        return self.file.name if self.file else None
