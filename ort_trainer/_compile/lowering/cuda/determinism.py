"""Scatters whose sums do not depend on the order in which a GPU's threads arrive.

The provider adds with atomic instructions, even when it is asked to be deterministic. Here each term is first rounded
to a whole number of steps, a step being 2**-28 of the largest term for its place. That is finer than float32, and
float64 adds 2**25 such numbers exactly, hence in any order.
"""

import ml_dtypes
import onnx_ir as ir

from ort_trainer._graph import attribute, is_floating, operands, passes, produced_by
from ort_trainer._graph.builder import Builder

_STEPS = 2.0**28
_DOUBLE = ir.DataType.DOUBLE


def fix_order(model: ir.Model) -> list[ir.Node]:
    """Rewrites the scatters that add in float32 or less. Returns the others whose result depends on the order."""
    unordered = []

    def rewrite(op: Builder, node: ir.Node) -> ir.Value | None:
        if not _depends_on_order(node):
            return None
        adds_elements = node.op_type == "ScatterElements" and attribute(node, "reduction") == "add"
        if adds_elements and node.outputs[0].dtype != _DOUBLE:
            return _exact_sum(op, node)
        unordered.append(node)
        return None

    passes.rewrite(model, dict.fromkeys(("ScatterElements", "ScatterND"), rewrite))
    return unordered


def _depends_on_order(node: ir.Node) -> bool:
    _, indices, terms = operands(node)
    if attribute(node, "reduction") not in ("add", "mul"):
        return False
    if cast := produced_by(terms, "Cast"):
        terms = cast.inputs[0]
    if node.op_type == "ScatterElements" and indices.shape and indices.shape[attribute(node, "axis", 0)] == 1:
        return False  # no place gets two terms
    return is_floating(terms)  # integers add exactly as they are


def _exact_sum(op: Builder, node: ir.Node) -> ir.Value:
    base, indices, terms = operands(node)
    axis = attribute(node, "axis", 0)

    def scattered(values: ir.Value, reduction: str) -> ir.Value:
        zeros = op.ConstantOfShape(op.Shape(base), value=ir.tensor([0], dtype=values.dtype))
        return op.ScatterElements(zeros, indices, values, axis=axis, reduction=reduction)

    limits = ml_dtypes.finfo(terms.dtype.numpy())
    largest = op.cast(scattered(op.Abs(terms), "max"), _DOUBLE)
    # Within these limits, zeros stay zero and an infinity stays infinite.
    step = op.Div(op.Clip(largest, float(limits.tiny), float(limits.max)), _STEPS)
    counts = op.Round(op.Div(op.cast(terms, _DOUBLE), op.GatherElements(step, indices, axis=axis)))
    return op.Add(base, op.cast(op.Mul(scattered(counts, "add"), step), base.dtype))
