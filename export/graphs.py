"""From the PyTorch model to one ONNX graph per task, holding the encoder and the unrolled sampler."""

import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper, numpy_helper

from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.runtime.bundle.graphs import FP16, FP32, Graph
from ptrt.runtime.core.tasks import Task

OPSET = 19  # TensorRT 10.3 stops at 20, and FP16 Q/DQ needs 19
IR_VERSION = 9
SMALLEST_SHARED_TENSOR = 256


def float_graphs(model: ProbBBDM) -> Iterator[tuple[Graph, onnx.ModelProto]]:
    for noisy in (False, True):
        traced = _trace_synthesis(model, noisy)
        for index, key in enumerate(model.architecture.tasks):
            bound = _bind_task(traced, index)
            yield Graph(Task.from_key(key), FP32, noisy), bound
            yield Graph(Task.from_key(key), FP16, noisy), to_fp16(bound)


def classifier_graph(model: ProbBBDM) -> onnx.ModelProto:
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    return _tidy(_trace(model.classifier, {"slices": torch.rand(2, 1, 64, 96)}, {"slices": axes}, "logits"))


def _trace_synthesis(model: ProbBBDM, noisy: bool) -> onnx.ModelProto:
    shape = model.architecture
    size = (3 * shape.stride, 5 * shape.stride)
    inputs = {"stack": torch.rand(2, shape.context_slices, *size), "task": torch.tensor(0)}
    if noisy:
        inputs["noise"] = torch.randn(2, shape.steps, *size)
    dim = torch.export.Dim
    axes = {0: dim("batch"), 2: shape.stride * dim("rows", min=2), 3: shape.stride * dim("columns", min=2)}
    return _trace(model, inputs, {name: None if name == "task" else axes for name in inputs}, "image")


def _trace(module: torch.nn.Module, inputs: dict[str, torch.Tensor], axes: dict, output: str) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is missing
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module, kwargs=inputs, dynamic_shapes=axes, output_names=[output], opset_version=OPSET, verbose=False
        )
    assert program is not None
    return program.model_proto


def _bind_task(traced: onnx.ModelProto, index: int) -> onnx.ModelProto:
    """Make the task a constant, which folds into every convolution's bias."""
    model = onnx.ModelProto()
    model.CopyFrom(traced)
    model.graph.input.remove(next(value for value in model.graph.input if value.name == "task"))
    model.graph.initializer.append(numpy_helper.from_array(np.array(index, np.int64), "task"))
    model = _tidy(onnxscript.optimizer.optimize(model))
    for value in (*model.graph.input, *model.graph.output):
        for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
            value.type.tensor_type.shape.dim[axis].dim_param = name
    return model


def _tidy(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drop the exporter's stack traces, which hold paths of the machine that ran it."""
    part: Any
    for part in (model, model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")
    model.graph.ClearField("value_info")
    model.ir_version = IR_VERSION
    return model


def to_fp16(fp32: onnx.ModelProto) -> onnx.ModelProto:
    """Every tensor inside becomes FP16, for strongly typed engines. Inputs and the output stay FP32."""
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
    graph.node.append(helper.make_node("Cast", ["image.fp16"], ["image"], to=TensorProto.FLOAT))
    return model


def with_fp16_storage(fp32: onnx.ModelProto) -> onnx.ModelProto:
    """Store weights that FP16 holds exactly as FP16, so that both precisions share them. Loading casts them back."""
    model = onnx.ModelProto()
    model.CopyFrom(fp32)
    for tensor in model.graph.initializer:
        values, name = numpy_helper.to_array(tensor), tensor.name
        if values.dtype == np.float32 and values.ndim > 1 and values.size >= SMALLEST_SHARED_TENSOR:  # noqa: SIM102
            if np.array_equal(halved := values.astype(np.float16), values):
                tensor.CopyFrom(numpy_helper.from_array(halved, f"{name}.stored"))
                model.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    return model
