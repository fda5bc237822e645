"""Moves the scale of a low-rank adapter from its wide result to its narrow middle.

The adapter's second product then gives what is added to the layer's result, and can do that sum itself.
"""

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import scaled
from ort_trainer._compile.views import unreshaped
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder

OPERATORS = ("Mul", "Div", "Gemm", "MatMul")

_LEAST_GROWTH = 2  # of the features, through the product


def match(op: Builder, node: ir.Node) -> ir.Value | None:
    if (found := scaled(node)) is None or found[1] == 1:
        return None
    value, factor = found
    result = unreshaped(value)
    product = result.producer()
    if product is None or product.op_type not in ("Gemm", "MatMul") or attribute(product, "transA"):
        return None
    narrow, weight, bias = operands(product, 3)
    if bias is not None or result.dtype != ir.DataType.FLOAT or weight.shape is None or len(weight.shape) != 2:
        return None
    rank, width = op.dims(weight)[:: -1 if attribute(product, "transB") else 1]
    if not isinstance(rank, int) or not isinstance(width, int) or rank * _LEAST_GROWTH > width:
        return None
    if not _reaches_only(value, result):
        return None
    product.replace_input_with(0, _scale_before(op, product, narrow, factor))
    return value


def _reaches_only(value: ir.Value, source: ir.Value) -> bool:
    """Tells whether the source and each view from there to the value have one reader."""
    while len(value.uses()) == 1 and not value.is_graph_output() and (node := value.producer()):
        if value is source:
            return True
        value = operands(node)[0]
    return False


def _scale_before(op: Builder, product: ir.Node, narrow: ir.Value, factor: float) -> ir.Value:
    cursor, op.cursor = op.cursor, product
    result = op.typed_as(op.Mul(narrow, float(factor)), narrow)
    op.cursor = cursor
    return result
