"""Products with a matrix. Those of the backward pass leave out the gradient's rows that are all zero."""

import functools
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import finishing_kernel, forward_nodes, kernel
from ort_trainer._compile.lowering.views import unreshaped, view_of
from ort_trainer._graph import attribute, constant_of, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite


def rules(graph: ir.Graph) -> dict[str, Rewrite]:
    backward = set(graph) - forward_nodes(graph)
    gradient_operands = {
        (node, index)
        for node in backward
        if node.op_type == "Gemm"
        for index, value in enumerate(operands(node, 2))
        if unreshaped(value).producer() in backward
    }
    return {"Gemm": functools.partial(_gemm, gradient_operands), "MatMul": _matmul, "ReduceSum": _leading_sum}


def product(
    op: Builder,
    left: ir.Value,
    right: ir.Value,
    *,
    bias: ir.Value | None = None,
    flags: ir.Value | None = None,
    flip_left: bool = False,
    flip_right: bool = False,
) -> ir.Value:
    result = finishing_kernel(op, "Product", [left, right, bias, flags], ints=[flip_left, flip_right])[0]
    rows = op.dims(left)[1:] if flip_left else op.dims(left)[:-1]
    result.shape = ir.Shape([*rows, op.dims(right)[0 if flip_right else 1]])
    return result


def column_sums(op: Builder, matrix: ir.Value) -> Sequence[ir.Value]:
    """The sum of its rows, and a flag for each row that is not all zero."""
    sums, flags = kernel(op, "ColumnSums", [matrix], 2)
    flags.shape, sums.shape = (ir.Shape([size]) for size in op.dims(matrix))
    return sums, flags


def _gemm(gradient_operands: Collection[tuple[ir.Node, int]], op: Builder, node: ir.Node) -> ir.Value | None:
    left, right, bias = operands(node, 3)
    flip_left, flip_right = attribute(node, "transA", 0), attribute(node, "transB", 0)
    is_plain_bias = bias is None or (op.dims(bias) == op.dims(node.outputs[0])[1:] and attribute(node, "beta", 1) == 1)
    if attribute(node, "alpha", 1) != 1 or not is_plain_bias:
        return None
    # A row that is zero in `left` is zero in the result. With `left` flipped, one that is zero in either adds nothing.
    candidates = [] if bias or (flip_left and flip_right) else [left, right][: 1 + flip_left]
    gradient = next((x for index, x in enumerate(candidates) if (node, index) in gradient_operands), None)
    flags = None if gradient is None else column_sums(op, gradient)[1]
    return product(op, left, right, bias=bias, flags=flags, flip_left=flip_left, flip_right=flip_right)


def _matmul(op: Builder, node: ir.Node) -> ir.Value | None:
    left, right = operands(node)
    if op.rank(right) != 2:
        return None
    matrix, order = view_of(right)
    return product(op, left, matrix, flip_right=order == (1, 0)) if matrix.shape is not None else None


def _leading_sum(op: Builder, node: ir.Node) -> ir.Value | None:
    x, axes = operands(node, 2)
    known, dims = constant_of(axes), op.dims(x)
    if known is None or not 0 < known.size < len(dims) or sorted(known.flat) != list(range(known.size)):
        return None
    matrix = op.reshape(x, [op.product(dims[: known.size]), op.product(dims[known.size :])])
    kept = [1] * known.size * attribute(node, "keepdims", 1)
    return op.reshape(column_sums(op, matrix)[0], [*kept, *dims[known.size :]])
