"""Fused losses. Others reach the graph as simpler operators."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import UnsupportedNodeError, operands
from ort_trainer._graph.builder import Builder


@gradient_rule("SoftmaxCrossEntropyLoss")
def _cross_entropy(op: Builder, node: ir.Node, grad: ir.Value, *scores_grad: ir.Value | None) -> Gradients:
    logits, labels, weights = operands(node, 3)
    if weights is not None or scores_grad or op.rank(logits) != 2:
        raise UnsupportedNodeError("the gradient of SoftmaxCrossEntropyLoss is built only for a matrix, unweighted")
    return [op.high_level("CrossEntropyGrad", logits, labels, grad, like=logits, **node.attributes)]
