"""Preparing weights for INT8: evening out channels, and rounding with error feedback."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ptrt.calibration.topology import CONVOLUTIONS, Topology

EQUALISING_POWER = 0.4  # at 1 every channel fills its range, but the next layer's weights grow uneven
DAMPING = 0.01


class Rounded(NamedTuple):
    values: np.ndarray
    """int8, as [outputs, inputs, height, width]."""
    scales: np.ndarray
    """One per output."""


class Gains(NamedTuple):
    """What a layer's input channels and its output channels are divided by."""

    reads: np.ndarray
    writes: np.ndarray


def equalising_gains(graphs: list[Topology], peaks: list[dict[str, np.ndarray]]) -> dict[str, Gains]:
    """For each layer, gains after which one scale suits a whole tensor. They change no graph's function.

    ReLU and Add commute with a positive scale, so it can move from the layers that write a feature map to those
    that read it (Nagel et al., 2019). All graphs get the same scales, so that they still share their weights.
    """
    linked = DisjointSet()
    pinned: set[tuple[int, str]] = set()

    def link(first: object, *others: object) -> None:
        for key in (first, *others):
            linked.add(key)
            linked.merge(first, key)

    for index, graph in enumerate(graphs):
        pinned.update((index, value.name) for value in (*graph.template.graph.input, *graph.template.graph.output))
        for node in graph.nodes:
            inputs, outputs = ([(index, name) for name in names] for names in (node.input, node.output))
            if node.op_type in CONVOLUTIONS:
                link(("reads", node.input[1]), inputs[0])
                link(("writes", node.input[1]), outputs[0])
            elif node.op_type == "Relu" or graph.is_sum(node):
                link(*inputs, *outputs)
            else:
                pinned.update(inputs + outputs)

    fixed = {linked[key] for key in pinned if key in linked}
    seen = defaultdict(list)
    for index, graph_peaks in enumerate(peaks):
        for name, peak in graph_peaks.items():
            if (group := linked[index, name]) not in fixed:
                seen[group].append(peak / max(peak.max(), 1e-12))
    scales = {group: np.max(shares, axis=0).clip(min=0.05) ** EQUALISING_POWER for group, shares in seen.items()}

    return {
        layer: Gains(*(scales.get(linked[role, layer], np.ones(1, "f4")) for role in ("reads", "writes")))
        for layer in {node.input[1] for graph in graphs for node in graph.convolutions}
    }


def equalise(graph: Topology, gains: dict[str, Gains]) -> None:
    """In place."""
    rescaled = set()
    for node in graph.convolutions:
        reads, writes = gains[layer := node.input[1]]
        if layer not in rescaled:
            filters = graph.filters(node) * reads[:, None, None] / writes[:, None, None, None]
            graph.set_constant(layer, filters.swapaxes(0, 1) if node.op_type == "ConvTranspose" else filters)
            rescaled.add(layer)
        graph.constants[node.input[2]] = graph.constants[node.input[2]] / writes


def round_kernel(filters: np.ndarray, correlation: np.ndarray | int) -> Rounded:
    """Round one input at a time, and let the inputs still to come make up for the error (Frantar et al., GPTQ)."""
    scales = np.abs(filters).max(axis=(1, 2, 3)).clip(min=1e-6) / 127
    scaled = filters / scales[:, None, None, None]
    if not isinstance(correlation, np.ndarray) or not correlation.any():
        return Rounded(scaled.round().astype(np.int8), scales)
    # In an upsampling layer, each position of the kernel is a filter of its own.
    order = (1, 0, 2, 3) if len(correlation) == filters.shape[1] else (1, 2, 3, 0)
    rows = scaled.transpose(order).astype(float, order="C")
    matrix = rows.reshape(len(correlation), -1)
    damped = correlation.astype(float) + DAMPING * correlation.diagonal().mean() * np.eye(len(correlation))
    feedback = np.linalg.cholesky(np.linalg.inv(damped))
    errors = np.zeros_like(matrix)
    for term in range(len(matrix)):
        wanted = matrix[term] - feedback[term, :term] @ errors[:term]
        matrix[term] = wanted.round().clip(-127, 127)
        errors[term] = (wanted - matrix[term]) / feedback[term, term]
    return Rounded(rows.transpose(np.argsort(order)).astype(np.int8), scales)
