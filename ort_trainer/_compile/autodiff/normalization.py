"""Softmax and the normalization layers."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import DOMAIN, UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Builder


@gradient_rule("Softmax")
def _softmax(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.high_level("SoftmaxGrad", grad, node.outputs[0], like=grad, axis=attribute(node, "axis", -1))]


@gradient_rule("LogSoftmax")
def _log_softmax(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    total = op.sum(grad, [attribute(node, "axis", -1)], keep=True)
    return [op.Sub(grad, op.Mul(op.Exp(node.outputs[0]), total))]


def _norm_gradients(op: Builder, op_type: str, inputs: list[ir.Value], **attributes: float) -> Gradients:
    _, x, scale = inputs[:3]
    results = op.node(op_type, inputs, attributes, outputs=3, domain=DOMAIN)
    return [op.typed_as(result, like) for result, like in zip(results, (x, scale, scale), strict=True)]


@gradient_rule("LayerNormalization")
def _layer_norm(op: Builder, node: ir.Node, grad: ir.Value, *statistics_grads: ir.Value | None) -> Gradients:
    x, scale = operands(node, 2)
    dims = op.dims(x)
    axis = attribute(node, "axis", -1) % len(dims)
    if any(statistic is not None for statistic in statistics_grads):
        raise UnsupportedNodeError("the loss depends on the statistics that LayerNormalization returns")
    node.resize_outputs(3)
    for statistic, label in zip(node.outputs[1:], ("mean", "inverse_deviation"), strict=True):
        statistic.name = f"{node.outputs[0].name}/{label}"
        statistic.type = ir.TensorType(ir.DataType(attribute(node, "stash_type", 1)))
        statistic.shape = ir.Shape(dims[:axis] + [1] * (len(dims) - axis))
    return _norm_gradients(op, "LayerNormGrad", [grad, x, scale, *node.outputs[1:]], axis=axis)


@gradient_rule("BatchNormTraining")
def _batch_norm(op: Builder, node: ir.Node, grad: ir.Value, *_: None) -> Gradients:
    # Outputs: the result, then the batch's mean and biased variance, which carry no gradient.
    inputs = [grad, *operands(node, 2), *node.outputs[1:]]
    return _norm_gradients(op, "BatchNormGrad", inputs, epsilon=attribute(node, "epsilon"))


@gradient_rule("BatchNormalization")
def _frozen_batch_norm(op: Builder, node: ir.Node, grad: ir.Value, *_: None) -> Gradients:
    if attribute(node, "training_mode", 0):
        raise UnsupportedNodeError("the gradient of BatchNormalization with training_mode is not built")
    x, scale, _bias, mean, variance = operands(node)
    deviation = op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5)))
    grad_scale = op.Div(op.channel_sum(op.Mul(grad, op.Sub(x, op.along_channels(mean, x)))), deviation)
    grad_bias = op.channel_sum(grad)
    grad_x = op.Mul(grad, op.along_channels(op.Div(scale, deviation), x))
    return [grad_x, grad_scale, grad_bias, *_statistics_gradients(op, scale, deviation, grad_scale, grad_bias)]


def _statistics_gradients(
    op: Builder, scale: ir.Value, deviation: ir.Value, grad_scale: ir.Value, grad_bias: ir.Value
) -> Gradients:
    """Returns those of a mean and a variance that are given, and not the batch's own."""
    gain = op.Div(scale, deviation)
    return [op.Neg(op.Mul(grad_bias, gain)), op.Div(op.Mul(grad_scale, gain), op.Mul(deviation, -2.0))]


@gradient_rule("Normalize")
def _normalize(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, scale, shift, _, variance = inputs = operands(node, 5)
    results = op.node("NormalizeGrad", [grad, *inputs], dict(node.attributes), outputs=3, domain=DOMAIN)
    grads = [like and op.typed_as(result, like) for result, like in zip(results, (x, scale, shift), strict=True)]
    if variance is None or attribute(node, "own_statistics"):
        return grads
    deviation = op.Sqrt(op.Add(variance, attribute(node, "epsilon")))
    return [*grads, *_statistics_gradients(op, scale, deviation, *grads[1:])]


def standardized(op: Builder, x: ir.Value, grad: ir.Value, axes: list[int], epsilon: float) -> list[ir.Value]:
    """Returns (x - mean) / deviation over these axes, and the gradient for x if `grad` is the one for that."""
    centered = op.Sub(x, op.ReduceMean(x, axes))
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Mul(centered, centered), axes), epsilon))
    normal = op.Div(centered, deviation)
    correction = op.Add(op.ReduceMean(grad, axes), op.Mul(normal, op.ReduceMean(op.Mul(grad, normal), axes)))
    return [normal, op.Div(op.Sub(grad, correction), deviation)]


@gradient_rule("InstanceNormalization")
def _instance_norm(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, scale = operands(node, 2)
    normal, grad_x = standardized(op, x, grad, list(range(2, op.rank(x))), attribute(node, "epsilon", 1e-5))
    return [op.Mul(grad_x, op.along_channels(scale, x)), op.channel_sum(op.Mul(grad, normal)), op.channel_sum(grad)]


@gradient_rule("MeanVarianceNormalization")
def _mean_variance_norm(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return standardized(op, operands(node)[0], grad, list(attribute(node, "axes", [0, 2, 3])), 1e-18)[1:]


@gradient_rule("LpNormalization")
def _lp_norm(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x = node.inputs[0]
    y = node.outputs[0]
    axes = [attribute(node, "axis", -1)]
    if attribute(node, "p", 2) == 1:
        norm = op.ReduceL1(x, axes)
        slope = op.Sign(x)
    else:
        norm = op.ReduceL2(x, axes)
        slope = y
    inverse = op.Where(op.Equal(norm, 0.0), 0.0, op.Reciprocal(norm))  # the zero vector stays as it is
    return [op.Mul(op.Sub(grad, op.Mul(slope, op.sum(op.Mul(grad, y), axes, keep=True))), inverse)]


@gradient_rule("LRN")
def _local_response_norm(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # y = x * base^-beta, with base = bias + alpha * (the mean of x^2 over neighbouring channels).
    x = operands(node)[0]
    size = attribute(node, "size")
    alpha = attribute(node, "alpha", 1e-4)
    beta = attribute(node, "beta", 0.75)
    dims = op.dims(x)

    def neighbourly_mean(value: ir.Value, before: int) -> ir.Value:
        columns = op.reshape(value, [dims[0], 1, dims[1], op.product(dims[2:])])
        pads = [before, 0, size - 1 - before, 0]
        return op.reshape(op.AveragePool(columns, kernel_shape=[size, 1], pads=pads, count_include_pad=1), dims)

    base = op.Add(op.Mul(neighbourly_mean(op.Mul(x, x), (size - 1) // 2), alpha), attribute(node, "bias", 1.0))
    shared = neighbourly_mean(op.Div(op.Mul(grad, node.outputs[0]), base), size // 2)
    return [op.Sub(op.Mul(grad, op.Pow(base, -beta)), op.Mul(op.Mul(x, shared), 2 * alpha * beta))]
