"""The INT8 graph for ptrt's own CPU kernels: each layer, with its sum and its ReLU, as one operation."""

from typing import Any

import numpy as np
from onnx import NodeProto

from ptrt.calibration.observation import Range, blank_values
from ptrt.calibration.topology import CONVOLUTIONS, Topology, attribute
from ptrt.calibration.weights import Rounded
from ptrt.export.blueprints import Operation
from ptrt.runtime.backends.cpu.layout import FOLDED

PLAIN = {"Mul": "product", "Exp": "exp", "DepthToSpace": "unfold"}
WITH_SETTINGS = ("Relu", "Slice", "SpaceToDepth", "Add", "Clip")


def unfusable(graph: Topology) -> set[str]:
    """Its operators that the kernels lack. A network made of `Layer`s alone has none."""
    return {node.op_type for node in graph.nodes} - {*CONVOLUTIONS, *PLAIN, *WITH_SETTINGS}


def fused_graph(graph: Topology, ranges: dict[str, Range], weights: dict[str, Rounded]) -> list[Operation]:
    """docs/bundle-format.md describes the operations."""
    builder = _Builder(graph, ranges, weights)
    for node in graph.nodes:
        builder.translate(node)
    return builder.operations


class _Builder:
    def __init__(self, graph: Topology, ranges: dict[str, Range], weights: dict[str, Rounded]) -> None:
        self.graph, self.ranges, self.weights = graph, ranges, weights
        self.operations: list[Operation] = []
        self.blank = blank_values(graph)
        self.made: set[str] = set()
        self.bytes: set[str] = set()
        self.planes = {name: [(name, plane) for plane in range(count)] for name, count in graph.input_planes.items()}
        self.scaled: dict[str, tuple[str, float]] = {}
        """Products with a constant, which the sum that reads them performs."""

    def emit(self, op: str, inputs: list[str], output: str, **settings: Any) -> str:
        if output not in self.made:
            self.operations.append({"op": op, "inputs": inputs, "output": output, **settings})
            self.made.add(output)
        return output

    def floats(self, name: str) -> list[str]:
        """The float maps that hold a tensor: one, or one for each plane of an input."""
        if name not in self.planes:
            return [name]
        return [self.emit("fold", [given], f"{given}.{plane}", plane=plane) for given, plane in self.planes[name]]

    def as_bytes(self, name: str) -> str:
        if name in self.bytes:
            return name
        scale, zero = self.ranges[name].grid
        return self.emit("quantise", self.floats(name), f"{name}.bytes", scale=scale, zero=zero)

    def translate(self, node: NodeProto) -> None:
        (output,), constants = node.output, self.graph.constants
        first, *rest = node.input
        if output in self.bytes or node.op_type == "Relu":
            return  # fused into its layer
        if node.op_type in CONVOLUTIONS:
            self.layer(node)
        elif node.op_type == "Slice":
            self.planes[output] = self.planes[first][slice(*(int(constants[name][0]) for name in rest[:2]))]
        elif node.op_type == "SpaceToDepth":
            self.planes[output] = self.planes[first]
        elif node.op_type == "Mul" and rest[0] in constants:
            self.scaled[output] = first, float(constants[rest[0]])
        elif node.op_type == "Add":
            (x, a), (y, b) = (self.scaled.get(name, (name, 1.0)) for name in node.input)
            self.emit("mix", [*self.floats(x), *self.floats(y)], output, a=a, b=b)
        elif node.op_type == "Clip":
            self.emit("clip", [first], output, a=float(constants[rest[0]]), b=float(constants[rest[1]]))
        else:
            self.emit(PLAIN[node.op_type], [part for name in node.input for part in self.floats(name)], output)

    def layer(self, node: NodeProto) -> None:
        source, (filters, filter_scales) = node.input[0], self.weights[node.input[1]]
        inputs, last, settings = [self.as_bytes(source)], node, dict[str, Any]()
        if source in self.planes:  # ONNX folds by position and then plane, and the kernels the other way round
            outputs, _, *size = filters.shape
            filters = filters.reshape(outputs, FOLDED, -1, *size).swapaxes(1, 2).reshape(filters.shape)
        biases = self.graph.constants[node.input[2]].astype(float)

        reader = self.graph.consumers[node.output[0]][0]
        addend = (
            next((name for name in reader.input if name in self.bytes), None) if self.graph.is_sum(reader) else None
        )
        if addend:
            inputs, last = [*inputs, addend], reader
        output = self.graph.fused_output(last)
        scale, zero = (1.0, None) if len(filters) == FOLDED else self.ranges[output].grid
        if addend:
            addend_scale, addend_zero = self.ranges[addend].grid
            biases, settings["addend_scale"] = biases - addend_zero * addend_scale, addend_scale / scale
        if zero is not None:
            self.bytes |= {output, last.output[0]}

        def in_output_units(values: np.ndarray) -> np.ndarray:
            return (values / scale + (zero or 0)).astype("<f4")

        self.emit(
            "convolve",
            inputs,
            output,
            weights=np.ascontiguousarray(filters),
            scales=(filter_scales * self.ranges[source].grid[0] / scale).astype("<f4"),
            biases=in_output_units(biases),
            blank=in_output_units(self.blank[output]),
            zero=zero,
            stride=1 if node.op_type == "ConvTranspose" else attribute(node, "strides")[0],
            upsample=node.op_type == "ConvTranspose",
            **settings,
        )
