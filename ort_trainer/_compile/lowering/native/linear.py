"""Products with a matrix. Those of the backward pass leave out the gradient's rows that are all zero."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel, forward_nodes, is_kernel, output_of
from ort_trainer._compile.views import unreshaped, view_of
from ort_trainer._graph import attribute, constant_of, is_used, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.marks import Mark, has_mark
from ort_trainer._graph.passes import Rewrite
from ort_trainer._graph.ports import Role, has_role


class ColumnSums(NamedTuple):
    sums: ir.Value
    live_rows: ir.Value  # a flag for each row that is not all zero


def rules(graph: ir.Graph) -> dict[str, Rewrite]:
    backward = set(graph) - forward_nodes(graph)
    gradient_operands = {
        (node, index)
        for node in backward
        if node.op_type == "Gemm"
        for index, value in enumerate(operands(node, 2))
        if unreshaped(value).producer() in backward or has_role(unreshaped(value), Role.COTANGENT)
    }
    return {"Gemm": functools.partial(_gemm, gradient_operands), "MatMul": _matmul, "ReduceSum": _leading_sum}


def gemm(
    op: Builder, left: ir.Value, right: ir.Value, *, flip_left: bool = False, flip_right: bool = False, **inputs: Any
) -> ir.Value:
    """Adds the kernel Gemm, which may get further `inputs`, and returns its result with its shape."""
    node = add_kernel(op, "Gemm", left=left, right=right, flip_left=flip_left, flip_right=flip_right, **inputs)
    rows = op.dims(left)[1:] if flip_left else op.dims(left)[:-1]
    width = op.dims(right)[0 if flip_right else 1]
    result = output_of(node, "y")
    result.shape = ir.Shape([*rows, width])
    return result


def column_sums(op: Builder, matrix: ir.Value) -> ColumnSums:
    node = add_kernel(op, "ColumnSums", x=matrix)
    result = ColumnSums(output_of(node, "sums"), output_of(node, "live_rows"))
    rows, width = op.dims(matrix)
    result.sums.shape = ir.Shape([width])
    result.live_rows.shape = ir.Shape([rows])
    return result


def skip_unread_sums(model: ir.Model) -> None:
    """Spares a ColumnSums its pass over the live rows where only the flags are read, as for a layer without a bias."""
    for node in model.graph:
        if is_kernel(node, "ColumnSums") and not is_used(output_of(node, "sums")):
            node.attributes.add(ir.AttrInt64("skips_sums", 1))


def _gemm(gradient_operands: Collection[tuple[ir.Node, int]], op: Builder, node: ir.Node) -> ir.Value | None:
    left, right, bias = operands(node, 3)
    flip_left = attribute(node, "transA", 0)
    flip_right = attribute(node, "transB", 0)
    is_plain_bias = bias is None or (op.dims(bias) == op.dims(node.outputs[0])[1:] and attribute(node, "beta", 1) == 1)
    if attribute(node, "alpha", 1) != 1 or not is_plain_bias:
        return None
    # A row that is zero in `left` is zero in the result. With `left` flipped, one that is zero in either adds nothing.
    live_rows = None
    if bias is None and not (flip_left and flip_right):
        if (node, 0) in gradient_operands:
            live_rows = column_sums(op, left).live_rows
        elif flip_left and (node, 1) in gradient_operands:
            live_rows = column_sums(op, right).live_rows
    rounds = has_mark(node, Mark.MAY_ROUND)
    options = {"bias": bias, "live_rows": live_rows, "bfloat16": rounds, "rounds_bias": rounds and bias is not None}
    return gemm(op, left, right, flip_left=flip_left, flip_right=flip_right, **options)


def _matmul(op: Builder, node: ir.Node) -> ir.Value | None:
    left, right = operands(node)
    if op.rank(right) != 2:
        return None
    matrix, order = view_of(right)
    if matrix.shape is None:
        return None
    return gemm(op, left, matrix, flip_right=order == (1, 0), bfloat16=has_mark(node, Mark.MAY_ROUND))


def _leading_sum(op: Builder, node: ir.Node) -> ir.Value | None:
    x, given_axes = operands(node, 2)
    axes = constant_of(given_axes)
    dims = op.dims(x)
    if axes is None or not 0 < axes.size < len(dims) or sorted(axes.flat) != list(range(axes.size)):
        return None
    summed, rest = dims[: axes.size], dims[axes.size :]
    matrix = op.reshape(x, [op.product(summed), op.product(rest)])
    kept = [1] * len(summed) if attribute(node, "keepdims", 1) else []
    return op.reshape(column_sums(op, matrix).sums, [*kept, *rest])
