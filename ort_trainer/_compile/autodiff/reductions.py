"""Reductions and running sums."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, constant_axes, gradient_rule, masked, sign
from ort_trainer._graph import attribute, constant_of, operands
from ort_trainer._graph.builder import Builder


def _axes(op: Builder, node: ir.Node) -> list[int]:
    x, given = operands(node, 2)
    axes = [] if given is None or op.rank(x) == 0 else constant_axes(op, given, x)
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        return list(range(op.rank(x)))
    return axes


def _aligned(op: Builder, node: ir.Node, reduced: ir.Value) -> ir.Value:
    """Puts the reduced axes back, at size 1, into a value that is shaped like the node's result."""
    if attribute(node, "keepdims", 1) and constant_of(operands(node, 2)[1]) is None and reduced.shape is not None:
        return reduced
    axes = _axes(op, node)
    return op.reshape(reduced, [1 if axis in axes else dim for axis, dim in enumerate(op.dims(operands(node)[0]))])


@gradient_rule("ReduceSum")
def _sum(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.expand(_aligned(op, node, grad), op.dims(operands(node)[0]))]


@gradient_rule("ReduceMean")
def _mean(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    dims = op.dims(operands(node)[0])
    return _sum(op, node, op.Div(grad, op.size(op.product(dims[axis] for axis in _axes(op, node)), grad.dtype)))


@gradient_rule("ReduceMax", "ReduceMin")
def _extreme(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # Ties share the gradient equally, as in torch.amax.
    winners = op.cast(op.Equal(node.inputs[0], _aligned(op, node, node.outputs[0])), grad.dtype)
    return [op.Mul(winners, op.Div(_aligned(op, node, grad), op.sum(winners, _axes(op, node), keep=True)))]


@gradient_rule("ReduceProd")
def _product(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # The product of the others is y / x only without zeros: it is 0 if another one is zero.
    x = operands(node)[0]
    axes = _axes(op, node)
    is_zero = op.cast(op.Equal(x, 0.0), x.dtype)
    nonzero = op.Add(x, is_zero)
    others = op.Div(op.ReduceProd(nonzero, axes, keepdims=1, noop_with_empty_axes=1), nonzero)
    no_other_zero = op.Equal(op.sum(is_zero, axes, keep=True), is_zero)
    return [op.Mul(_aligned(op, node, grad), masked(op, others, no_other_zero))]


@gradient_rule("ReduceL1")
def _l1(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Mul(_aligned(op, node, grad), sign(op, operands(node)[0]))]


@gradient_rule("ReduceSumSquare")
def _sum_of_squares(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Mul(node.inputs[0], _aligned(op, node, op.Mul(grad, 2.0)))]


@gradient_rule("ReduceLogSum")
def _log_sum(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return _sum(op, node, op.Div(grad, op.Exp(node.outputs[0])))


@gradient_rule("ReduceL2")
def _l2(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # PyTorch's subgradient at the zero vector is 0.
    norm = node.outputs[0]
    return [op.Mul(node.inputs[0], _aligned(op, node, op.Where(op.Equal(norm, 0.0), 0.0, op.Div(grad, norm))))]


@gradient_rule("ReduceLogSumExp")
def _log_sum_exp(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    softmax = op.Exp(op.Sub(node.inputs[0], _aligned(op, node, node.outputs[0])))
    return [op.Mul(softmax, _aligned(op, node, grad))]


@gradient_rule("CumSum")
def _cumulative_sum(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    exclusive = attribute(node, "exclusive", 0)
    reverse = attribute(node, "reverse", 0)
    return [op.CumSum(grad, node.inputs[1], exclusive=exclusive, reverse=1 - reverse)]
