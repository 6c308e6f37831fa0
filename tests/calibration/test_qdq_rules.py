"""What TensorRT demands of Q/DQ graphs. TensorRT-RTX builds many that break these rules, so a build proves nothing."""

import numpy as np
import pytest

from ptrt.runtime.bundle.graphs import QDQ, Graph
from ptrt.runtime.bundle.manifest import Bundle

onnx = pytest.importorskip("onnx")

from ptrt.export.blueprints import whole_model  # noqa: E402

BUNDLE = Bundle()
GRAPHS = [Graph(task, QDQ, noisy) for task in BUNDLE.network.tasks for noisy in (False, True)]
OUTPUT_CHANNEL_AXIS = {"Conv": 0, "ConvTranspose": 1}


class Model:
    def __init__(self, graph):
        self.proto = whole_model(BUNDLE.content(graph))
        self.nodes = self.proto.graph.node
        self.constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in self.proto.graph.initializer}
        self.makers = {name: node for node in self.nodes for name in node.output}

    def of_type(self, *types):
        return [node for node in self.nodes if node.op_type in types]

    def users(self, node):
        return [user for user in self.nodes if node.output[0] in user.input]

    def dequantiser(self, name):
        node = self.makers.get(name)
        return node if node and node.op_type == "DequantizeLinear" else None

    def weights(self, node):
        """The constant behind a Q or DQ node, or None for an activation."""
        maker = self.makers.get(node.input[0])
        return self.constants.get((maker if maker and maker.op_type == "QuantizeLinear" else node).input[0])


@pytest.fixture(scope="module", params=list(filter(BUNDLE.has, GRAPHS)), ids=lambda graph: graph.name)
def model(request):
    return Model(request.param)


def test_no_task_lacks_a_graph():
    assert [task.key for task in BUNDLE.network.tasks if not BUNDLE.has(Graph(task, QDQ))] == []


def test_it_is_valid_standard_onnx_that_tensorrt_10_3_reads(model):
    onnx.checker.check_model(model.proto, full_check=True)
    assert {node.domain for node in model.nodes} == {""}
    assert next(opset.version for opset in model.proto.opset_import if not opset.domain) in (19, 20)


def test_quantisation_is_symmetric_int8_with_constant_positive_scales(model):
    for node in model.of_type("QuantizeLinear", "DequantizeLinear"):
        scale = model.constants[node.input[1]]
        assert np.all(np.isfinite(scale) & (scale > 0)), node.name
        if node.op_type == "QuantizeLinear" or len(node.input) > 2:  # a Q with no zero point gives uint8
            zero = model.constants[node.input[2]]
            assert (zero.dtype, zero.shape, zero.any()) == (np.int8, scale.shape, False), node.name
        if node.op_type == "DequantizeLinear" and node.input[0] in model.constants:
            assert model.constants[node.input[0]].dtype == np.int8, node.name


def test_activations_have_one_scale_and_weights_one_per_output_channel(model):
    for node in model.of_type("DequantizeLinear"):
        scale, weights = model.constants[node.input[1]], model.weights(node)
        if scale.size > 1:
            assert weights is not None, node.name
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
            assert {OUTPUT_CHANNEL_AXIS[user.op_type] for user in model.users(node)} == {axis}, node.name
            assert scale.shape == (weights.shape[axis],), node.name


def test_each_q_feeds_only_dq_of_the_same_scale(model):
    for node in model.of_type("QuantizeLinear"):
        assert {user.op_type for user in model.users(node)} == {"DequantizeLinear"}, node.name
        for user in model.users(node):
            np.testing.assert_array_equal(model.constants[user.input[1]], model.constants[node.input[1]])


def test_a_convolution_is_quantised_on_both_inputs_or_neither_and_never_its_bias(model):
    quantised = 0
    for node in model.of_type(*OUTPUT_CHANNEL_AXIS):
        activations, weights, *bias = (model.dequantiser(name) is not None for name in node.input)
        assert (activations, any(bias)) == (weights, False), node.name
        quantised += weights
    assert quantised > 0
