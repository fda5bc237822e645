"""Operators on integers and booleans, in a wider type where the CUDA provider has no exact kernel for theirs."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ort_trainer._compile.lowering.cuda_kernels import has_kernel, kernel_type
from ort_trainer._graph import OPSET, attribute, operands, produced_by, traits
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._graph.passes import Rewrite

_DOUBLE = ir.DataType.DOUBLE
_WORD = 2**32


def _integer_type(node: ir.Node) -> ir.DataType | None:
    dtype = kernel_type(node)
    return None if dtype is None or dtype.is_floating_point() else dtype


def _computed_in(op: Builder, node: ir.Node, wide: ir.DataType, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
    """Adds the node on these inputs, with its data cast to `wide` and back. Indices, axes and conditions stay."""
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    data_type = schema.inputs[1 if node.op_type == "Where" else 0].type_str
    cast_inputs = list(inputs)
    for index, value in enumerate(inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]  # the last one may repeat
        if value is not None and formal.type_str == data_type:
            cast_inputs[index] = op.cast(value, wide)
    results = op.node(node.op_type, cast_inputs, node.attributes, outputs=len(node.outputs))
    return [
        op.cast(result, kernel_type(node)) if formal.type_str == data_type else result
        for result, formal in zip(results, schema.outputs, strict=False)
    ]


def _widened(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    dtype = _integer_type(node)
    if dtype is None or has_kernel(node.op_type, dtype):
        return None
    return _computed_in(op, node, INT64 if has_kernel(node.op_type, INT64) else _DOUBLE, node.inputs)


def _pad(op: Builder, node: ir.Node) -> ir.Value | list[ir.Value] | None:
    """Pads the high and low words apart, since float64 does not hold every int64, such as a hashed id."""
    if kernel_type(node) != INT64:
        return _widened(op, node)
    x, pads, fill, axes = operands(node, 4)
    high, low = _words(op, x)
    high_fill, low_fill = (None, None) if fill is None else _words(op, fill)
    (high,) = _computed_in(op, node, _DOUBLE, [high, pads, high_fill, axes])
    (low,) = _computed_in(op, node, _DOUBLE, [low, pads, low_fill, axes])
    return op.Add(op.Mul(high, _WORD), low)


def _words(op: Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    high = op.Div(x, _WORD)
    return high, op.Sub(x, op.Mul(high, _WORD))


def _reduction(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Reduces integers in float64, where the provider would use float32."""
    if _integer_type(node) is None or produced_by(node.inputs[0], "Shape"):
        return None
    return _computed_in(op, node, _DOUBLE, node.inputs)


def _scatter(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Scatters integers in float64, since the provider adds their bits as if they were floating."""
    if _integer_type(node) is None or attribute(node, "reduction", "none") == "none":
        return None
    return _computed_in(op, node, _DOUBLE, node.inputs)


_ARITHMETIC = traits.ARITHMETIC | {"Mod", "Neg", "Max", "Min", "Clip", "Relu", "CumSum", "MatMul"}
_SELECTIONS = {"Where", "Tile", "GatherND", "NonZero", "TopK", "ArgMax", "ArgMin"}

RULES: dict[str, Rewrite] = {
    **dict.fromkeys(_ARITHMETIC | traits.COMPARISONS | _SELECTIONS, _widened),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd"), _reduction),
    "Pad": _pad,
    "ScatterElements": _scatter,
}
