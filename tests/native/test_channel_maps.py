"""Normalizations, their activations and the layout around them, against the same graphs on standard operators."""

import math

import numpy as np
import pytest

from ort_trainer._compile.step import compile_step
from ort_trainer._compile.views import channels_first_order
from ort_trainer._graph import DOMAIN
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.guards import ShapeGuards
from ort_trainer._graph.target import Target
from tests.native.graphs import assert_trains_alike, build, dropout, normal


def batch_norm(op, x, scale, shift):
    results = op.node("BatchNormTraining", [x, scale, shift], {"epsilon": 0.1}, outputs=3, domain=DOMAIN)
    y, _, _ = (op.typed_as(result, like) for result, like in zip(results, (x, scale, scale), strict=True))
    return y


def frozen_batch_norm(op, x, scale, shift):
    return op.BatchNormalization(x, scale, shift, op.Neg(shift), op.Mul(scale, scale), epsilon=0.1)


def scales(op, x, scale, shift):
    return op.Add(op.Mul(x, op.along_channels(scale, x)), op.along_channels(shift, x))


def group_norm(op, x, scale, shift):
    batch, channels, *sizes = op.dims(x)
    groups = math.gcd(channels, 4)
    rows = op.reshape(x, [batch, groups, channels // groups, *sizes])
    ones = op.constant(np.ones(op.dims(rows)[2:]), x.dtype)
    return scales(op, op.reshape(op.LayerNormalization(rows, ones, axis=2, epsilon=0.1), op.dims(x)), scale, shift)


def instance_norm(op, x, scale, shift):
    return op.InstanceNormalization(x, scale, shift, epsilon=0.1)


def hardtanh(op, x, low=0.0, high=6.0):
    return op.high_level("Hardtanh", x, like=x, low=low, high=high)


NORMS = [batch_norm, frozen_batch_norm, group_norm, instance_norm, scales]
ACTIVATIONS = {
    "none": lambda op, x: x,
    "relu": lambda op, x: op.Relu(x),
    "hardtanh": lambda op, x: hardtanh(op, x, -0.5, 1.0),
    "clip": lambda op, x: op.Clip(x, -0.5, 1.0),
    "leaky": lambda op, x: op.LeakyRelu(x, alpha=0.2),
    "silu": lambda op, x: op.Mul(op.Sigmoid(x), x),
    "hardswish": lambda op, x: op.HardSwish(x),
    "gated_hardswish": lambda op, x: op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5)),
    "ramp_times_x": lambda op, x: op.Mul(x, op.Div(hardtanh(op, op.Add(x, 3.0)), 6.0)),
    "product_over_six": lambda op, x: op.Div(op.Mul(x, hardtanh(op, op.Add(x, 3.0))), 6.0),
    "gelu": lambda op, x: op.Gelu(x),
    "tanh_gelu": lambda op, x: op.Gelu(x, approximate="tanh"),
}


def step_nodes(forward, arrays):
    """Returns the types of the nodes of a training step in which the first array is data."""
    model, _ = build(lambda op, *inputs: [op.ReduceMean(op.Flatten(forward(op, *inputs)), [0, 1], keepdims=0)], arrays)
    trained = frozenset(map(str, range(1, len(arrays))))
    graph = ForwardGraph(model, ShapeGuards(), output_count=1, loss_index=0, trainable=trained)
    return [node.op_type for node in compile_step(graph, Target(native=True), last_pass="lower").model.graph]


@pytest.mark.parametrize("index", range(len(ACTIVATIONS) + 3))
def test_convolutions_apply_the_norm_and_activation_before_them(index):
    activation = list(ACTIVATIONS.values())[index % len(ACTIVATIONS)]
    groups, kernel = [(1, 1), (24, 3), (1, 3)][index % 3]

    def forward(op, x, first, scale, shift, second):
        hidden = activation(op, NORMS[index % len(NORMS)](op, op.Conv(x, first), scale, shift))
        return op.Conv(op.Pad(hidden, [0, 0, 1, 0, 0, 0, 1, 2]), second, group=groups)

    arrays = [
        normal(3, 5, 9, 10),
        normal(24, 5, 1, 1),
        normal(24),
        normal(25)[1:],
        normal(24, 24 // groups, kernel, kernel),
    ]
    kernels = assert_trains_alike(forward, arrays)
    assert kernels.count("NormalizeGrad") == 1
    assert "Normalize" not in kernels
    assert "Pad" not in step_nodes(forward, arrays)


@pytest.mark.parametrize("shape", [(2, 1, 1), (5, 3, 4, 2, 3), (2, 130, 7), (3, 8, 3001)])
@pytest.mark.parametrize("norm", NORMS[:4])
def test_norms_alone_take_either_layout(norm, shape):
    arrays = [normal(*shape) + 2, normal(shape[1]), -normal(shape[1])]
    assert "NormalizeGrad" in assert_trains_alike(lambda op, *inputs: op.Gelu(norm(op, *inputs)), arrays)
    assert "Transpose" not in step_nodes(norm, arrays)

    def after_a_permute(op, x, *factors):
        return op.Tanh(norm(op, op.transpose(x, channels_first_order(len(shape))), *factors))

    assert "NormalizeGrad" in assert_trains_alike(after_a_permute, [np.moveaxis(arrays[0], 1, -1).copy(), *arrays[1:]])


@pytest.mark.parametrize("norm", NORMS[:2])
def test_norms_of_matrices_with_frozen_weights(norm):
    arrays = [normal(700, 33), normal(33), -normal(33)]
    assert "Normalize" in assert_trains_alike(norm, arrays, fixed=(1, 2))
    assert "NormalizeGrad" in assert_trains_alike(lambda op, *inputs: op.Relu(norm(op, *inputs)), arrays, fixed=(1, 2))


@pytest.mark.parametrize("name", ["relu", "silu", "product_over_six"])
def test_a_value_inside_may_have_other_readers(name):
    def forward(op, x, weight, scale):
        normalized = batch_norm(op, op.Conv(x, weight), scale, scale)
        hidden = ACTIVATIONS[name](op, normalized)
        return op.Concat(normalized, hidden, op.Conv(hidden, weight), axis=1)

    assert_trains_alike(forward, [normal(2, 16, 5, 4), normal(16, 16, 1, 1), normal(16)])


def residual_block(op, x, weight, scale):
    def layer(x):
        return batch_norm(op, op.Conv(x, weight, pads=[1] * 4), scale, scale)

    return op.Relu(op.Add(layer(op.Relu(layer(x))), x))


def squeeze_and_excitation(op, x, weight, scale):
    gate = op.HardSigmoid(op.Conv(op.GlobalAveragePool(x), weight, pads=[1] * 4))
    per_sample = op.ReduceMean(x, [1, 2, 3])
    return op.Mul(op.Conv(op.Mul(gate, x), weight), per_sample)


def layer_scale(op, x, weight, scale):
    rows = op.LayerNormalization(op.Transpose(x, perm=[0, 2, 3, 1]), scale)
    return op.Add(x, op.Transpose(op.Mul(scale, rows), perm=[0, 3, 1, 2]))


def dense_block(op, x, weight, scale):
    joined = op.Concat(x, op.Elu(op.Conv(x, weight, scale, pads=[1] * 4)), axis=1)
    middle = op.Slice(op.Pad(joined, [0, 1, 0, 2, 0, 0, 1, 0], mode="reflect"), [5, 1], [21, 7], [1, -1])
    return op.MaxPool(
        op.AveragePool(op.Pad(middle, [0, 0, 1, 0, 0, 0, 0, 1]), kernel_shape=[2, 2]), kernel_shape=[2, 2]
    )


def across_channels(op, x, weight, scale):
    centered = op.Sub(x, op.ReduceMean(x, [1]))
    return op.Mul(op.Softmax(op.Div(centered, op.along_channels(op.Exp(scale), x)), axis=1), op.ReduceMean(x, [-1]))


def other_layouts(op, x, weight, scale):
    flat = op.reshape(x, [*op.dims(x)[:2], 7 * 6])
    rows = op.Mul(op.ReduceSum(flat, [2], keepdims=0), scale)
    columns = op.ReduceMax(x, [2], keepdims=0)
    return op.Add(op.Add(dropout(op, x), op.Unsqueeze(rows, [2, 3])), op.Unsqueeze(columns, [2]))


@pytest.mark.parametrize(
    "block", [residual_block, squeeze_and_excitation, layer_scale, dense_block, across_channels, other_layouts]
)
def test_blocks_keep_the_channels_last(block):
    def forward(op, x, weight, scale):
        return op.GlobalAveragePool(op.Conv(block(op, op.Conv(x, weight), weight, scale), weight))

    arrays = [normal(3, 16, 9, 8), normal(16, 16, 3, 3) / 8, normal(16)]
    assert_trains_alike(forward, arrays)
    if block is not other_layouts:
        assert step_nodes(forward, arrays).count("Transpose") == 1  # of the input
