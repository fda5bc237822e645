"""Reductions that the CUDA provider refuses or gets wrong: of booleans, of one element and of none."""

import onnx_ir as ir

from ort_trainer._graph import attribute, constant_of, is_floating, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite


def _norm(op: Builder, node: ir.Node) -> ir.Value:
    """Spells out a norm, since the provider's norm of a single element is that element, sign included."""
    x, *axes = operands(node)
    if node.op_type == "ReduceL1":
        return op.ReduceSum(op.Abs(x), *axes, **node.attributes)
    return op.Sqrt(op.ReduceSum(op.Mul(x, x), *axes, **node.attributes))


def _any_or_all(op: Builder, node: ir.Node) -> ir.Value | None:
    """Reduces booleans by counting, which unlike a maximum is also right for no elements."""
    x, *axes = operands(node)
    if x.dtype != ir.DataType.BOOL:
        return None
    wants_any = node.op_type == "ReduceMax"
    count = op.ReduceSum(op.cast(x if wants_any else op.Not(x), ir.DataType.FLOAT), *axes, **node.attributes)
    return op.Greater(count, 0.0) if wants_any else op.Equal(count, 0.0)


def _may_reduce_nothing(node: ir.Node) -> bool:
    x, given = operands(node, 2)
    axes = constant_of(given)
    has_axes = axes is not None and axes.size > 0
    if attribute(node, "noop_with_empty_axes", 0) and not has_axes:
        return False
    if x.shape is None:
        return True
    dims = list(x.shape)
    if axes is not None and has_axes and dims:
        dims = [dims[axis] for axis in axes.reshape(-1)]
    return not all(isinstance(dim, int) and dim > 0 for dim in dims)


def _undefined_for_nothing(op: Builder, node: ir.Node) -> ir.Value | None:
    """Gives NaN for the mean of no elements and -inf for the logarithm of their sum, where the provider gives 0."""
    x = operands(node)[0]
    if not is_floating(x) or not _may_reduce_nothing(node):
        return None
    result = op.node(node.op_type, node.inputs, node.attributes)[0]
    one_unless_empty = op.cast(op.Min(op.Size(x), 1), x.dtype)
    if node.op_type == "ReduceMean":
        return op.Div(result, one_unless_empty)
    return op.Add(result, op.Log(one_unless_empty))


def _keeping_dims(op: Builder, node: ir.Node) -> ir.Value | None:
    """Reduces with `keepdims` and then squeezes, since the provider reduces an empty axis only that way."""
    if attribute(node, "keepdims", 1) or not _may_reduce_nothing(node):
        return None
    kept = op.node(node.op_type, node.inputs, {**node.attributes, "keepdims": 1})[0]
    axes = operands(node, 2)[1]
    # Runtimes before 1.27 leave the result empty. Squeeze without axes would pass that on, where Reshape fails.
    return op.Reshape(kept, []) if axes is None else op.Squeeze(kept, axes)


_UNDEFINED = ("ReduceMean", "ReduceLogSum", "ReduceLogSumExp")
_EXTREMES = ("ReduceMax", "ReduceMin")

FOR_STEPS: dict[str, Rewrite] = {
    **dict.fromkeys(_EXTREMES, _any_or_all),
    **dict.fromkeys(_UNDEFINED, _undefined_for_nothing),
}
NORMS: dict[str, Rewrite] = dict.fromkeys(("ReduceL1", "ReduceL2"), _norm)
KEEPING_DIMS: dict[str, Rewrite] = dict.fromkeys(
    ("ReduceSum", "ReduceSumSquare", "ReduceProd", *_EXTREMES, *_UNDEFINED), _keeping_dims
)
