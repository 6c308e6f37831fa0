"""An FP32 ONNX graph, indexed for the passes that quantise it."""

import hashlib
from collections import defaultdict

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

CONVOLUTIONS = ("Conv", "ConvTranspose")


class Topology:
    """A layer is named by its weight tensor, which the sampler's steps share."""

    def __init__(self, model: onnx.ModelProto, known: dict[bytes, np.ndarray] | None = None) -> None:
        """Empties the model's tensors. Graphs that are given one `known` hold equal arrays only once."""
        self._known = {} if known is None else known
        self._ids: dict[str, bytes] = {}
        self.constants: dict[str, np.ndarray] = {}
        for tensor in model.graph.initializer:
            self.set_constant(tensor.name, numpy_helper.to_array(tensor))
        model.graph.ClearField("initializer")
        self.template = onnx.load_from_string(model.SerializeToString())  # a cleared message keeps its memory
        self.nodes: list[NodeProto] = []
        for node in self.template.graph.node:
            if node.op_type == "Cast" and node.input[0].endswith(".stored"):
                self.set_constant(node.output[0], self.constants.pop(node.input[0]).astype(np.float32))
            else:
                self.nodes.append(node)
        self.lineage = {value.name: hash(value.name) for value in model.graph.input}
        """Equal for tensors, of this graph or another, that are computed in the same way."""
        for node in self.nodes:
            origins = [self.lineage.get(name) or self._ids.get(name) for name in node.input]
            self.lineage.update({name: hash((node.op_type, at, *origins)) for at, name in enumerate(node.output)})
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)
        self.convolutions = [node for node in self.nodes if node.op_type in CONVOLUTIONS]
        for node in self.convolutions:  # each gets a bias of its own, so that passes may change it
            bias = self.constants[node.input[2]] if len(node.input) > 2 else np.zeros(len(self.filters(node)), "f4")
            node.input[2:] = [f"{node.output[0]}.bias"]
            self.constants[node.input[2]] = bias

    def set_constant(self, name: str, values: np.ndarray) -> None:
        self._ids[name] = digest = hashlib.sha256(f"{values.dtype}{values.shape}".encode() + values.tobytes()).digest()
        self.constants[name] = self._known.setdefault(digest, values)

    def kernel_id(self, node: NodeProto) -> bytes:
        """Equal for layers, of this graph or another, with the same name and weights."""
        return node.input[1].encode() + self._ids[node.input[1]]

    @property
    def kernel_ids(self) -> set[bytes]:
        return set(map(self.kernel_id, self.convolutions))

    @property
    def input_planes(self) -> dict[str, int]:
        return {value.name: value.type.tensor_type.shape.dim[1].dim_value for value in self.template.graph.input}

    def filters(self, node: NodeProto) -> np.ndarray:
        """The layer's weights as [outputs, inputs, height, width]."""
        weight = self.constants[node.input[1]]
        return weight.swapaxes(0, 1) if node.op_type == "ConvTranspose" else weight

    def fused_output(self, node: NodeProto) -> str:
        """The node's output, or that of the ReLU which alone reads it."""
        readers = self.consumers[node.output[0]]
        return readers[0].output[0] if [reader.op_type for reader in readers] == ["Relu"] else node.output[0]

    def is_sum(self, node: NodeProto) -> bool:
        """An Add of two feature maps that come straight from layers."""
        makers = [self.producer.get(name) for name in node.input]
        return node.op_type == "Add" and all(
            maker is not None and (maker.op_type in (*CONVOLUTIONS, "Relu") or self.is_sum(maker)) for maker in makers
        )

    def origin(self, name: str) -> str:
        """The tensor whose values this one holds, selected or rearranged."""
        maker = self.producer.get(name)
        return self.origin(maker.input[0]) if maker and maker.op_type in ("Slice", "SpaceToDepth") else name

    def quantisable_tensors(self) -> list[str]:
        names = [node.input[0] for node in self.convolutions]
        names += [self.fused_output(node) for node in self.nodes if node.op_type in CONVOLUTIONS or self.is_sum(node)]
        return list(dict.fromkeys(names))

    def model(
        self, nodes: list[NodeProto] | None = None, constants: dict[str, np.ndarray] | None = None, tap: tuple = ()
    ) -> onnx.ModelProto:
        """A model of the nodes that the outputs need. `tap` names further tensors to output."""
        outputs = [*self.template.graph.output, *(helper.make_empty_tensor_value_info(name) for name in tap)]
        needed, kept = {value.name for value in outputs}, []
        for node in reversed(self.nodes if nodes is None else nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(node)
        arrays = {**self.constants, **(constants or {})}
        tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items() if name in needed]
        graph = helper.make_graph(kept[::-1], "ptrt", self.template.graph.input, outputs, tensors)
        opsets = [*self.template.opset_import, *(helper.make_opsetid(d, 1) for d in {n.domain for n in kept} - {""})]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self.template.ir_version)


def attribute(node: NodeProto, name: str) -> list[int]:
    return next(list(entry.ints) for entry in node.attribute if entry.name == name)
