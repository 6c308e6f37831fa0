"""Giving graphs to a task that stands in for a bundle's own."""

import zlib
from collections.abc import Mapping
from dataclasses import replace

from ptrt.export.blueprints import Blueprint, Place
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.bundle.overlay import OWN_TENSORS, Overlay, OwnTask

ALIGNMENT = 8
MOST_INLINE = 64


def with_graph(bundle: Bundle, graph: Graph, blueprint: Blueprint) -> Bundle:
    """A view in which the task has this graph alone, to try it."""
    own = replace(bundle.overlay.tasks.get(graph.task, OwnTask()), graphs={}, tensors=b"", measured={})
    add_graph(own, graph, blueprint)
    return bundle.under(Overlay({graph.task: own}))


def add_graph(own: OwnTask, graph: Graph, blueprint: Blueprint, shared: Mapping[str, bytes] | None = None) -> None:
    """A constant is stored unless the `shared` files or the task's other graphs have it."""
    files, added = {**(shared or {}), OWN_TENSORS: own.tensors}, bytearray(own.tensors or bytes(ALIGNMENT))

    def place(content: bytes) -> Place:
        for name, stored in files.items():
            if (offset := stored.find(content)) >= 0 and offset % ALIGNMENT == 0:
                return Place(name, offset, len(content))
        offset = len(added)
        added.extend(content + bytes(-len(content) % ALIGNMENT))
        return Place(OWN_TENSORS, offset, len(content))

    most_inline = min(blueprint.most_inline, MOST_INLINE)
    places = {content: place(content) for content in dict.fromkeys(blueprint.constants) if len(content) > most_inline}
    own.tensors = bytes(added)
    own.graphs[graph.name] = zlib.compress(blueprint.file(list(map(places.get, blueprint.constants))))
    own.measured[graph.name] = {"agreement_db": 0, "probe_db": 0}
