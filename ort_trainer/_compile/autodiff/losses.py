"""Fused losses. Others reach the graph as simpler operators."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import DOMAIN, UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Builder


@gradient_rule("SoftmaxCrossEntropyLoss")
def _cross_entropy(op: Builder, node: ir.Node, grad: ir.Value, *scores_grad: ir.Value | None) -> Gradients:
    logits, labels, weights = operands(node, 3)
    if weights is not None or scores_grad or op.rank(logits) != 2:
        raise UnsupportedNodeError("the gradient of SoftmaxCrossEntropyLoss is built only for a matrix, unweighted")
    return [op.high_level("CrossEntropyGrad", logits, labels, grad, like=logits, **node.attributes)]


@gradient_rule("Huber")
def _huber(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    error, delta = operands(node)[0], attribute(node, "delta")
    return [op.Mul(grad, op.high_level("Hardtanh", error, like=error, low=-delta, high=delta))]


@gradient_rule("ProjectedLoss")
def _projected_loss(op: Builder, node: ir.Node, grad: ir.Value, logits_grad: ir.Value | None) -> Gradients:
    assert logits_grad is None, "logits that lead to the loss in another way are not fused"
    x, weight, labels, bias, _ = operands(node)
    # The last input tells lowering which node this one undoes.
    inputs = [x, weight, labels, bias, grad, node.outputs[0]]
    grad_x, grad_weight, grad_bias = op.node("ProjectedLossGrad", inputs, node.attributes, outputs=3, domain=DOMAIN)
    op.typed_as(grad_x, x)
    op.typed_as(grad_weight, weight)
    return [grad_x, grad_weight, None, grad_bias]
