"""Cross-entropy and its gradient as standard operators. The runtime's own takes label -1 for the last class."""

import onnx_ir as ir

from ort_trainer._compile.lowering.indexing import checked
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite


def _classes(op: Builder, node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """Returns which rows count, and a valid class for each row, both as columns."""
    logits, labels = operands(node, 2)
    labels = op.Unsqueeze(labels, [1])
    counted = op.Not(op.Equal(labels, attribute(node, "ignore_index")))
    return counted, checked(op, op.Mul(labels, op.cast(counted, labels.dtype)), op.size(op.dims(logits)[1]))


def _averaged(op: Builder, node: ir.Node, value: ir.Value, counted: ir.Value) -> ir.Value:
    if attribute(node, "reduction") != "mean":
        return value
    return op.Div(value, op.ReduceSum(op.cast(counted, value.dtype), keepdims=0))


def _cross_entropy(op: Builder, node: ir.Node) -> ir.Value:
    counted, classes = _classes(op, node)
    losses = op.Where(counted, op.Neg(op.GatherElements(op.LogSoftmax(node.inputs[0]), classes, axis=1)), 0.0)
    if attribute(node, "reduction") == "none":
        return op.Squeeze(losses, [1])
    return _averaged(op, node, op.ReduceSum(losses, keepdims=0), counted)


def _cross_entropy_grad(op: Builder, node: ir.Node) -> ir.Value:
    logits, _, grad = operands(node)
    counted, classes = _classes(op, node)
    shares = op.Where(counted, _averaged(op, node, op.Reshape(grad, [-1, 1]), counted), 0.0)
    expected = op.Mul(op.Exp(op.LogSoftmax(logits)), shares)
    return op.ScatterElements(expected, classes, op.Neg(shares), axis=1, reduction="add")


RULES: dict[str, Rewrite] = {"SoftmaxCrossEntropyLoss": _cross_entropy, "CrossEntropyGrad": _cross_entropy_grad}
