"""ONNX Runtime's INT8 graph: integer operators on channels-last uint8, with no conversion between layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from ptrt.calibration.observation import Range
from ptrt.calibration.topology import CONVOLUTIONS, Topology, attribute
from ptrt.calibration.weights import Rounded
from ptrt.runtime.backends.cpu.layout import FOLDED, upsampling_rows

PLAIN, LAST, BYTES = "plain", "last", "bytes"  # float NCHW, float NHWC and uint8 NHWC
TO_LAST, TO_PLAIN = (0, 2, 3, 1), (0, 3, 1, 2)
ELEMENTWISE = ("Add", "Mul", "Exp", "Clip", "Relu")
OUTPUT_MULTIPLE = 16  # ONNX Runtime's fast kernel takes nothing else
PACKED_PIXELS = 4
END = np.iinfo(np.int64).max


def cpu_graph(graph: Topology, ranges: dict[str, Range], weights: dict[str, Rounded]) -> onnx.ModelProto:
    """Layers that `weights` leaves out stay in float."""
    builder = _Builder(graph, ranges, weights)
    for node in graph.nodes:
        builder.translate(node)
    for output in graph.template.graph.output:
        builder.nodes.append(helper.make_node("Identity", [builder.get(output.name, PLAIN)], [output.name]))
    return graph.model(builder.nodes, builder.constants)


class _Builder:
    """Makes each tensor in the form that suits its operator, and converts it only when a reader needs another."""

    def __init__(self, graph: Topology, ranges: dict[str, Range], weights: dict[str, Rounded]) -> None:
        self.graph, self.ranges, self.weights = graph, ranges, weights
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.forms = {value.name: {PLAIN: value.name} for value in graph.template.graph.input}

    def emit(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are tensor names, or arrays to store."""
        output, names = f"t{len(self.nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}.{index}")
            if not isinstance(value, str):
                self.constants[names[-1]] = np.asarray(value)
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def grid(self, name: str) -> tuple[np.float32, np.uint8]:
        scale, zero = self.ranges[name].grid
        return np.float32(scale), np.uint8(zero)

    def native(self, name: str) -> str:
        return next(iter(self.forms[name])) if name in self.forms else PLAIN

    def get(self, name: str, form: str) -> str:
        if name not in self.forms:
            return name  # a constant, or an optional input left out
        forms, maker = self.forms[name], self.graph.producer.get(name)
        if form not in forms:
            if maker is not None and maker.op_type == "SpaceToDepth" and form == BYTES:
                # Bytes are cheaper to shuffle than floats.
                quantised = self.emit("QuantizeLinear", self.get(maker.input[0], PLAIN), *self.grid(name))
                forms[form] = self.fold(self.emit("Transpose", quantised, perm=TO_LAST))
            elif form == BYTES:
                forms[form] = self.emit("QuantizeLinear", self.get(name, LAST), *self.grid(name))
            elif form == PLAIN:
                forms[form] = self.emit("Transpose", self.get(name, LAST), perm=TO_PLAIN)
            elif self.native(name) == BYTES:
                forms[form] = self.emit("DequantizeLinear", forms[BYTES], *self.grid(name))
            else:
                forms[form] = self.emit("Transpose", forms[PLAIN], perm=TO_LAST)
        return forms[form]

    def translate(self, node: NodeProto) -> None:
        if node.output[0] in self.forms:
            return  # a ReLU that was fused
        variables = [name for name in node.input if name in self.forms]
        if node.op_type in CONVOLUTIONS and node.input[1] in self.weights and not self.is_too_thin(node):
            make: Callable[[NodeProto], str] = self.convolution if node.op_type == "Conv" else self.upsampling
            self.forms[self.graph.fused_output(node)] = {BYTES: make(node)}
        elif self.graph.is_sum(node) and all(self.native(name) == BYTES for name in variables):
            output = self.graph.fused_output(node)
            terms = [part for name in node.input for part in (self.get(name, BYTES), *self.grid(name))]
            self.forms[output] = {BYTES: self.emit("QLinearAdd", *terms, *self.grid(output), domain="com.microsoft")}
        else:
            form = LAST if self.suits_channels_last(node, variables) else PLAIN
            copy = NodeProto(op_type=node.op_type, attribute=node.attribute, output=[f"{n}.f" for n in node.output])
            copy.input.extend([self.get(name, form) for name in node.input])
            self.nodes.append(copy)
            self.forms.update({name: {form: f"{name}.f"} for name in node.output})

    def is_too_thin(self, node: NodeProto) -> bool:
        """Integers would save nothing, and its few large weights would saturate AVX2's products."""
        return self.graph.filters(node).shape[:2] == (FOLDED, FOLDED)

    def suits_channels_last(self, node: NodeProto, variables: list[str]) -> bool:
        """Elementwise on feature maps and scalars, with an input that is laid out so already."""

        def is_map(name: str) -> bool:
            maker = self.graph.producer.get(name)
            if self.native(name) != PLAIN or (maker is not None and maker.op_type == "SpaceToDepth"):
                return True
            return maker is not None and maker.op_type == "Mul" and any(map(is_map, maker.input))

        scalars = all(self.graph.constants[name].size == 1 for name in node.input if name in self.graph.constants)
        moved = any(self.native(name) != PLAIN for name in variables)
        return node.op_type in ELEMENTWISE and scalars and moved and all(map(is_map, variables))

    def integer_convolution(
        self, node: NodeProto, image: str, filters: np.ndarray, copies: int = 1, **attributes: Any
    ) -> str:
        """`filters` holds `copies` sets of the layer's outputs."""
        source, scales = node.input[0], self.weights[node.input[1]].scales
        bias = (self.graph.constants[node.input[2]] / (scales * self.grid(source)[0])).round().clip(-(2**30), 2**30)
        spare = -len(filters) % OUTPUT_MULTIPLE
        scales, bias = (np.pad(np.tile(values, copies), (0, spare), "edge") for values in (scales, bias))
        padded = np.pad(filters, [(0, spare), (0, 0), (0, 0), (0, 0)])
        result = self.emit(
            "QLinearConv",
            *(image, *self.grid(source)),
            *(np.ascontiguousarray(padded), scales.astype(np.float32), np.int8(0)),
            *(*self.grid(self.graph.fused_output(node)), bias.astype(np.int32)),
            domain="com.microsoft",
            channels_last=1,
            **attributes,
        )
        return self.emit("Slice", result, [0], [len(filters)], [3]) if spare else result

    def convolution(self, node: NodeProto) -> str:
        image, filters = self.get(node.input[0], BYTES), self.weights[node.input[1]].values
        outputs, inputs, kernel, _ = filters.shape
        if (outputs * PACKED_PIXELS, kernel) == (OUTPUT_MULTIPLE, 1):
            # A head is too thin for the fast kernel, until four pixels in a row are taken as one.
            packed = self.emit("Reshape", image, [0, 0, -1, PACKED_PIXELS * inputs])
            blocks = np.kron(np.eye(PACKED_PIXELS, dtype=np.int8), filters[..., 0, 0])[..., None, None]
            return self.emit(
                "Reshape", self.integer_convolution(node, packed, blocks, PACKED_PIXELS), [0, 0, -1, outputs]
            )
        geometry: dict[str, Any] = {name: attribute(node, name) for name in ("pads", "strides")}
        return self.integer_convolution(node, image, filters, **geometry)

    def upsampling(self, node: NodeProto) -> str:
        """A 2 x 2 transposed convolution. Even and odd rows, side by side, are already in the result's order."""
        image, filters = self.get(node.input[0], BYTES), self.weights[node.input[1]].values
        rows = upsampling_rows(filters)
        joined = self.emit("Concat", *(self.integer_convolution(node, image, row, copies=2) for row in rows), axis=2)
        doubled = self.emit("Mul", self.emit("Shape", image, end=3), [1, 2, 2])
        return self.emit("Reshape", joined, self.emit("Concat", doubled, [len(filters)], axis=0))

    def fold(self, image: str) -> str:
        """SpaceToDepth, channels last."""
        shape = self.emit("Shape", image)
        pairs = self.emit("Reshape", image, self.emit("Div", self.emit("Mul", shape, [1, 1, 1, 2]), [1, 1, 2, 1]))
        return self.emit("Concat", *(self.emit("Slice", pairs, [row], [END], [1], [2]) for row in (0, 1)), axis=3)
