"""Computes in float32 the float64 nodes for which the CPU has no kernel."""

import onnx_ir as ir

from ort_trainer._graph import is_used, passes, traits
from ort_trainer._graph.builder import Builder

_DOUBLE = ir.DataType.DOUBLE
_FLOAT = ir.DataType.FLOAT

_WITHOUT_KERNEL = {
    *traits.CONVOLUTIONS,
    *traits.RECURRENCES,
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "MaxUnpool", "Col2Im", "Resize"),
    *("Celu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Mish", "PRelu", "Selu", "Softsign", "ThresholdedRelu"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Det", "LRN"),
}


def round_where_needed(model: ir.Model) -> list[str]:
    """Returns the operators that it has moved to float32."""
    nodes = [node for node in model.graph if node.op_type in _WITHOUT_KERNEL and _reads_doubles(node)]
    if nodes:
        passes.rewrite(model, {node.op_type: _in_float32 for node in nodes})
    return sorted({node.op_type for node in nodes})


def _reads_doubles(node: ir.Node) -> bool:
    return not node.domain and node.inputs[0] is not None and node.inputs[0].dtype == _DOUBLE


def _in_float32(op: Builder, node: ir.Node) -> list[ir.Value | None] | None:
    if not _reads_doubles(node):
        return None
    inputs = [op.cast(x, _FLOAT) if x is not None and x.dtype == _DOUBLE else x for x in node.inputs]
    results = op.node(node.op_type, inputs, dict(node.attributes), outputs=len(node.outputs))
    return [op.Cast(new, to=_DOUBLE) if is_used(old) else None for old, new in zip(node.outputs, results, strict=True)]
