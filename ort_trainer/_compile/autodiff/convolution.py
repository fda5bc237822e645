"""Convolution, pooling and resizing, in any number of dimensions."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.windows import Window


def _input_grad(op: Builder, grad: ir.Value, weight: ir.Value, x: ir.Value, window: Window, group: int) -> ir.Value:
    shape = op.shape(op.dims(x))
    return op.high_level("ConvInputGrad", grad, weight, shape, like=x, group=group, **window.attributes)


@gradient_rule("Conv")
def _conv(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, weight = operands(node, 2)
    window = Window.of(node, weight)
    group = attribute(node, "group", 1)
    return [
        _input_grad(op, grad, weight, x, window, group),
        op.high_level("ConvWeightGrad", grad, x, like=weight, group=group, **window.attributes),
        op.channel_sum(grad),
    ]


@gradient_rule("ConvTranspose")
def _conv_transpose(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # It is the adjoint of a Conv from its output to its input, so the two tensors swap roles.
    x, weight = operands(node, 2)
    window = Window.of(node, weight)
    group = attribute(node, "group", 1)
    if attribute(node, "output_shape") is not None:
        raise UnsupportedNodeError("the gradient of ConvTranspose with output_shape is not built")
    grad_x = op.Conv(grad, weight, group=group, **window.attributes)
    if any(attribute(node, "output_padding", [])):
        grad_x = op.Slice(grad_x, [0] * window.rank, op.shape(op.dims(x)[2:]), window.axes)
    return [
        grad_x,
        op.high_level("ConvWeightGrad", x, grad, like=weight, group=group, **window.attributes),
        op.channel_sum(grad),
    ]


@gradient_rule("MaxPool")
def _max_pool(op: Builder, node: ir.Node, grad: ir.Value, _: None = None) -> Gradients:
    x = operands(node)[0]
    attributes = {**Window.of(node).attributes, "ceil_mode": attribute(node, "ceil_mode", 0)}
    return [op.high_level("MaxPoolGrad", grad, x, node.outputs[0], like=x, **attributes)]


@gradient_rule("AveragePool")
def _average_pool(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x = operands(node)[0]
    options = {name: attribute(node, name, 0) for name in ("ceil_mode", "count_include_pad")}
    shape = op.shape(op.dims(x))
    return [op.high_level("AveragePoolGrad", grad, shape, like=x, **Window.of(node).attributes, **options)]


@gradient_rule("Resize")
def _resize(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, _, scales, sizes = operands(node, 4)
    if attribute(node, "axes") or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnsupportedNodeError("the gradient of Resize with axes or a crop is not built")
    return [op.high_level("ResizeGrad", grad, op.shape(op.dims(x)), scales, sizes, like=x, **node.attributes)]


@gradient_rule("GlobalAveragePool")
def _global_average_pool(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    dims = op.dims(operands(node)[0])
    return [op.expand(op.Div(grad, op.size(op.product(dims[2:]), grad.dtype)), dims)]


@gradient_rule("GlobalMaxPool")
def _global_max_pool(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # Of tied elements the first wins, as in MaxPool.
    x = operands(node)[0]
    dims = op.dims(x)
    planes = op.reshape(x, [*dims[:2], op.product(dims[2:])])
    winners = op.ArgMax(planes, axis=2)
    grad = op.reshape(grad, [*dims[:2], 1])
    return [op.reshape(op.ScatterElements(op.zeros_like(planes), winners, grad, axis=2), dims)]
