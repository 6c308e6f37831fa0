"""TensorRT's INT8 graph: FP16, with symmetric QuantizeLinear and DequantizeLinear pairs before each layer."""

import numpy as np
import onnx
from onnx import NodeProto, helper

from ptrt.calibration.observation import Range
from ptrt.calibration.topology import CONVOLUTIONS, Topology
from ptrt.calibration.weights import Rounded
from ptrt.export.graphs import to_fp16

CHANNEL_MULTIPLE = 16  # thinner layers gain nothing from INT8 tensor cores
SMALLEST_SCALE = 2**-14  # FP16's smallest normal number


def qdq_graph(graph: Topology, ranges: dict[str, Range], weights: dict[str, Rounded]) -> onnx.ModelProto:
    """Layers that `weights` leaves out stay in FP16. Biases are never quantised, and every zero point is 0."""
    nodes: list[NodeProto] = []
    constants: dict[str, np.ndarray] = {}

    def dequantised(name: str, scale: np.ndarray, values: np.ndarray | None = None, **axis: int) -> str:
        """Each reader of a weight gets its own node, since TensorRT fuses one into a single layer."""
        grid, made = [f"{name}.scale", f"{name}.zero"], f"{name}.dq{'' if values is None else len(nodes)}"
        is_new = grid[0] not in constants
        constants.update(zip(grid, (scale.astype(np.float32), np.zeros(scale.shape, np.int8)), strict=True))
        if values is not None:
            constants[f"{name}.q"] = np.ascontiguousarray(values)
        elif is_new:
            nodes.append(helper.make_node("QuantizeLinear", [name, *grid], [f"{name}.q"]))
        if is_new or values is not None:
            nodes.append(helper.make_node("DequantizeLinear", [f"{name}.q", *grid], [made], **axis))  # type: ignore[arg-type]
        return made

    def activation(name: str) -> str:
        return dequantised(name, np.array(max(max(-ranges[name].low, ranges[name].high) / 127, SMALLEST_SCALE)))

    def is_integer(node: NodeProto | None) -> bool:
        if node is None or node.op_type not in CONVOLUTIONS or node.input[1] not in weights:
            return False
        return not any(side % CHANNEL_MULTIPLE for side in graph.filters(node).shape[:2])

    for original in graph.nodes:
        node = NodeProto()
        node.CopyFrom(original)
        if is_integer(node):
            values, scales = weights[node.input[1]]
            transposed = node.op_type == "ConvTranspose"
            node.input[0] = activation(node.input[0])
            stored = values.swapaxes(0, 1) if transposed else values
            # A dead channel's scale would round to zero in FP16.
            node.input[1] = dequantised(node.input[1], scales.clip(min=2**-24), stored, axis=int(transposed))
        elif graph.is_sum(node) and is_integer(graph.producer[node.input[0]]):
            node.input[1] = activation(node.input[1])  # only on the skip, so that the sum fuses into the layer
        nodes.append(node)
    return to_fp16(graph.model(nodes, constants))
