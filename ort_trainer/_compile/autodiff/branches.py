"""Gradient rules for the two nodes that a branch is made of. `_graph/branches.py` explains them."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.branches import CHOOSE, GATE
from ort_trainer._graph.builder import Builder


@gradient_rule(GATE)
def _gate(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, flag = operands(node)
    sides = (grad, op.zeros_like(x)) if attribute(node, "side") else (op.zeros_like(x), grad)
    return [op.high_level(CHOOSE, flag, *sides, like=x)]


@gradient_rule(CHOOSE)
def _choose(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [None, grad, grad]  # the gates before the side that is not taken stop it
