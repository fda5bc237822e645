"""Triangular systems and the LU factors of a square matrix."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder


def _solved(op: Builder, a: ir.Value, b: ir.Value, *, upper: bool) -> ir.Value:
    return op.high_level("TriangularSolve", a, b, like=b, upper=int(upper))


@gradient_rule("TriangularSolve")
def _triangular_solve(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    upper = attribute(node, "upper")
    grad_b = _solved(op, op.swap(operands(node)[0], 1, 2), grad, upper=not upper)
    return [op.Trilu(op.Neg(op.MatMul(grad_b, op.swap(node.outputs[0], 1, 2))), upper=upper), grad_b]


@gradient_rule("Elimination")
def _elimination(op: Builder, node: ir.Node, grad: ir.Value, *_: None) -> Gradients:
    # For A = P L U, it is P L^-T (tril(L^T dL, -1) + triu(dU U^T)) U^-T.
    factors, order = node.outputs[::2]
    positions = op.positions(op.dims(factors)[1])
    rows = op.Unsqueeze(positions, [1])
    is_lower = op.Greater(rows, positions)
    lower = op.Where(is_lower, factors, op.cast(op.Equal(rows, positions), grad.dtype))
    lower_t = op.typed_as(op.swap(lower, 1, 2), factors)
    of_lower = op.MatMul(lower_t, op.Where(is_lower, grad, 0.0))
    of_upper = op.MatMul(op.Trilu(grad), op.swap(op.Trilu(factors), 1, 2))
    half = _solved(op, lower_t, op.typed_as(op.Where(is_lower, of_lower, of_upper), factors), upper=True)
    whole = op.swap(_solved(op, factors, op.swap(half, 1, 2), upper=True), 1, 2)
    return [op.MatMul(op.cast(op.Equal(rows, op.Unsqueeze(order, [1])), grad.dtype), whole)]
