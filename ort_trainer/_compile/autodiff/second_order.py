"""Rules for the composites of a backward pass, which is differentiated too if the forward pass contains it."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule, masked, unbroadcast
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.windows import Window


@gradient_rule("Mask")
def _mask(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, keep = operands(node)
    return [unbroadcast(op, masked(op, grad, keep), x)]


@gradient_rule("ReluGrad")
def _relu_grad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.high_level("ReluGrad", grad, node.inputs[1], like=grad)]


@gradient_rule("WithZeroSlope")
def _with_zero_slope(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # It is its first input. The second gets zeros rather than no gradient, so the weights before it still decay.
    return [grad, op.zeros_like(operands(node)[1])]


@gradient_rule("GatherGrad")
def _gather_grad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Gather(grad, node.inputs[1], axis=attribute(node, "axis"))]


@gradient_rule("ResizeGrad")
def _resize_grad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Resize(grad, None, *node.inputs[2:], **node.attributes)]


@gradient_rule("ConvInputGrad")
def _conv_input_grad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    incoming, weight = operands(node, 2)
    attributes = dict(node.attributes)
    return [
        op.Conv(grad, weight, **attributes),
        op.high_level("ConvWeightGrad", incoming, grad, like=weight, **attributes),
    ]


@gradient_rule("ConvWeightGrad")
def _conv_weight_grad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    incoming, x = operands(node)
    attributes = dict(node.attributes)
    # For a transposed convolution with output_padding, x has room for more windows than `incoming` has.
    window = Window.of(node)
    convolved = op.Slice(
        op.Conv(x, grad, **attributes), [0] * window.rank, op.shape(op.dims(incoming)[2:]), window.axes
    )
    return [convolved, op.high_level("ConvInputGrad", incoming, grad, op.shape(op.dims(x)), like=x, **attributes)]


@gradient_rule("AveragePoolGrad")
def _average_pool_grad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.AveragePool(grad, **node.attributes)]


@gradient_rule("MaxPoolGrad")
def _max_pool_grad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    winners = op.node("MaxPool", [node.inputs[1]], dict(node.attributes), outputs=2)[1]
    return [op.Gather(op.Reshape(grad, [-1]), winners)]
