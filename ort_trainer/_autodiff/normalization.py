"""Softmax and the normalization layers."""

import onnx_ir as ir

from ort_trainer._autodiff.rules import Gradients, gradient_rule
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
    return [op.Mul(grad, op.along_channels(op.Div(scale, deviation), x)), grad_scale, op.channel_sum(grad)]
