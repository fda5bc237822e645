"""Normalization layers and their gradients as standard operators, in as few passes over memory as those allow."""

import onnx_ir as ir

from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite


def _softmax_grad(op: Builder, node: ir.Node) -> ir.Value:
    grad, y = node.inputs
    return op.Mul(op.Sub(grad, op.sum(op.Mul(grad, y), [attribute(node, "axis")], keep=True)), y)


def _layer_norm_grad(op: Builder, node: ir.Node) -> list[ir.Value]:
    grad, x, scale, mean, inverse_deviation = operands(node)
    dims = op.dims(x)
    axis = attribute(node, "axis")
    rows, width = op.product(dims[:axis]), op.product(dims[axis:])
    grad, x = (op.reshape(value, [rows, width]) for value in (grad, x))
    mean, inverse_deviation = (op.reshape(op.cast(value, x.dtype), [rows, 1]) for value in (mean, inverse_deviation))
    normal = op.Mul(op.Sub(x, mean), inverse_deviation)
    weighted = op.Mul(grad, normal)
    # With h = grad * scale: dx = (h - mean(h) - normal * mean(h * normal)) / deviation. Both means are products.
    averaging = op.Div(op.reshape(scale, [width, 1]), op.size(width, x.dtype))
    correction = op.Add(op.Mul(normal, op.MatMul(weighted, averaging)), op.MatMul(grad, averaging))
    grad_x = op.Mul(op.Sub(op.Mul(grad, op.reshape(scale, [width])), correction), inverse_deviation)
    return [op.reshape(grad_x, dims), *(op.reshape(op.sum(value, [0]), op.dims(scale)) for value in (weighted, grad))]


def _channel_count(op: Builder, x: ir.Value) -> ir.Value:
    batch, _, *spatial = op.dims(x)
    return op.size(op.product([batch, *spatial]), x.dtype)


def _batch_norm(op: Builder, node: ir.Node) -> list[ir.Value]:
    # The runtime's own training mode uses one thread, and needs its running statistics to be graph outputs.
    x, scale, bias = operands(node)
    count = _channel_count(op, x)
    mean = op.Div(op.channel_sum(x), count)
    centered = op.Sub(x, op.along_channels(mean, x))
    variance = op.Div(op.channel_sum(op.Mul(centered, centered)), count)
    gain = op.Div(scale, op.Sqrt(op.Add(variance, attribute(node, "epsilon"))))
    return [op.Add(op.Mul(centered, op.along_channels(gain, x)), op.along_channels(bias, x)), mean, variance]


def _batch_norm_grad(op: Builder, node: ir.Node) -> list[ir.Value]:
    grad, x, scale, mean, variance = operands(node)
    count = _channel_count(op, x)
    centered = op.Sub(x, op.along_channels(mean, x))
    deviation = op.Sqrt(op.Add(variance, attribute(node, "epsilon")))
    grad_bias = op.channel_sum(grad)
    grad_scale = op.Div(op.channel_sum(op.Mul(grad, centered)), deviation)
    slope = op.along_channels(op.Div(grad_scale, op.Mul(deviation, count)), x)
    correction = op.Add(op.Mul(centered, slope), op.along_channels(op.Div(grad_bias, count), x))
    return [op.Mul(op.Sub(grad, correction), op.along_channels(op.Div(scale, deviation), x)), grad_scale, grad_bias]


RULES: dict[str, Rewrite] = {
    "SoftmaxGrad": _softmax_grad,
    "LayerNormGrad": _layer_norm_grad,
    "BatchNormTraining": _batch_norm,
    "BatchNormGrad": _batch_norm_grad,
}
