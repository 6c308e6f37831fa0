"""From the PyTorch model to ONNX graphs that hold the encoder and the unrolled sampler."""

import logging
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from ptrt.export.constants import Template, task_constants
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.runtime.core.network import DEVIATION, Network
from ptrt.runtime.core.tasks import Task

OPSET = 19  # TensorRT 10.3 stops at 20, and FP16 Q/DQ needs 19
IR_VERSION = 9
SMALLEST_SHARED_TENSOR = 256


class FloatGraphs:
    """Traces the model once for each shape of graph, and gives any task's FP32 graph from that."""

    def __init__(self, model: ProbBBDM, network: Network) -> None:
        self._model, self._network = model, network
        self._traced: dict[tuple[bool, bool], onnx.ModelProto] = {}

    def of(self, task: Task, noisy: bool) -> onnx.ModelProto:
        if (key := (len(task.sources) > 1, noisy)) not in self._traced:
            self._traced[key] = self._trace(task, noisy)
        graph = onnx.ModelProto()
        graph.CopyFrom(self._traced[key])
        set_task(graph, self._model, task)
        planes = self._network.input_planes(task, noisy)
        for value in (*graph.graph.input, *graph.graph.output):
            batch, channels, height, width = value.type.tensor_type.shape.dim
            batch.dim_param, height.dim_param, width.dim_param = "batch", "height", "width"
            channels.dim_value = planes.get(value.name, 1)
        return graph

    def _trace(self, task: Task, noisy: bool) -> onnx.ModelProto:
        stride, outputs, dim = self._network.stride, self._network.outputs, torch.export.Dim
        planes = self._network.input_planes(task, noisy)
        inputs = {name: torch.rand(2, count, 3 * stride, 5 * stride) for name, count in planes.items()}
        axes = {0: dim("batch"), 2: stride * dim("rows", min=2), 3: stride * dim("columns", min=2)}
        template = Template(self._model, task, DEVIATION in outputs).eval()
        return _tidy(_trace(template, inputs, dict.fromkeys(inputs, axes), outputs))


def set_task(graph: onnx.ModelProto, model: ProbBBDM, task: Task) -> None:
    """Give a float graph the constants that the model has for this task, in place."""
    constants = task_constants(model, task)
    for tensor in graph.graph.initializer:
        if tensor.name in constants:
            values = constants[tensor.name].numpy().astype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def classifier_graph(model: ProbBBDM) -> onnx.ModelProto:
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    return _tidy(_trace(model.classifier, {"slices": torch.rand(2, 1, 64, 96)}, {"slices": axes}, ["logits"]))


def _trace(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], axes: dict, outputs: Sequence[str]
) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is missing
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module, kwargs=inputs, dynamic_shapes=axes, output_names=list(outputs), opset_version=OPSET, verbose=False
        )
    assert program is not None
    return program.model_proto


def _tidy(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drop the exporter's stack traces, which hold paths of the machine that ran it."""
    part: Any
    for part in (model, model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    model.ir_version = IR_VERSION
    return model


def to_fp16(fp32: onnx.ModelProto) -> onnx.ModelProto:
    """Every tensor inside becomes FP16, for strongly typed engines. Inputs and outputs stay FP32."""
    model = onnx.ModelProto()
    model.CopyFrom(fp32)
    graph = model.graph
    scales = {node.input[2] for node in graph.node if node.op_type == "Resize" and len(node.input) > 2}
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in scales:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16

    outer = {value.name for value in (*graph.input, *graph.output)}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}.fp16" if name in outer else name for name in names]
    for value in graph.input:
        graph.node.insert(0, helper.make_node("Cast", [value.name], [f"{value.name}.fp16"], to=TensorProto.FLOAT16))
    for value in graph.output:
        graph.node.append(helper.make_node("Cast", [f"{value.name}.fp16"], [value.name], to=TensorProto.FLOAT))
    return model


def with_fp16_storage(fp32: onnx.ModelProto, by_task: Collection[str]) -> onnx.ModelProto:
    """Store weights that FP16 holds exactly as FP16, so that both precisions share them. Loading casts them back.

    The layers in `by_task` are left alone, so that no task's graph differs in shape by the luck of its values.
    """
    model = onnx.ModelProto()
    model.CopyFrom(fp32)
    for tensor in model.graph.initializer:
        values, name = numpy_helper.to_array(tensor), tensor.name
        if values.dtype == np.float32 and values.ndim > 1 and values.size >= SMALLEST_SHARED_TENSOR:  # noqa: SIM102
            if name not in by_task and np.array_equal(halved := values.astype(np.float16), values):
                tensor.CopyFrom(numpy_helper.from_array(halved, f"{name}.stored"))
                model.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    return model
