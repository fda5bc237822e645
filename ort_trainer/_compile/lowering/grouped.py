"""Grouped products as one product for each group, on rows that are cut apart at run time."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._compile.fusions.grouped import stored_weights
from ort_trainer._graph import Dim, UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._graph.passes import Rewrite


def _group_count(op: Builder, *tensors: ir.Value) -> int:
    counts = [count for tensor in tensors if isinstance(count := op.dims(tensor)[0], int)]
    if not counts:
        raise UnsupportedNodeError("the number of its groups changes with the batch. Pad the offsets to one length")
    return counts[0]


def _zeros(op: Builder, dims: Sequence[Dim], like: ir.Value) -> ir.Value:
    return op.expand(op.constant(0, like.dtype), dims)  # ConstantOfShape lacks bfloat16 at the opset for CUDA


def _split(op: Builder, x: ir.Value, ends: ir.Value, count: int) -> Sequence[ir.Value]:
    """Returns the rows of each group, and then those behind the last."""
    lengths = op.Sub(op.Concat(ends, op.Shape(x, end=1), axis=0), op.Concat([0], ends, axis=0))
    parts = op.node("Split", [x, lengths], outputs=count + 1)
    for part in parts:
        part.shape = ir.Shape([None, op.dims(x)[1]])
    return parts


def _grouped_gemm(op: Builder, node: ir.Node) -> ir.Value:
    x, _, ends = operands(node)
    weights, flips = stored_weights(node)
    count = _group_count(op, weights, ends)
    *groups, rest = _split(op, x, ends, count)
    # The backward pass counts from the end. Merged with those of the forward pass, its copies would all be kept.
    first = 0 if attribute(node, "sparse") is None else -count
    matrices = (op.Gather(weights, op.constant(first + index)) for index in range(count))
    products = [op.Gemm(rows, matrix, transB=flips) for rows, matrix in zip(groups, matrices, strict=True)]
    zeros = _zeros(op, [op.dims(rest)[0], op.dims(weights)[2 - flips]], x)
    return op.Concat(*products, zeros, axis=0)


def _grouped_outer(op: Builder, node: ir.Node) -> ir.Value:
    """Starts each group with a row of zeros, since older runtimes refuse an empty sum."""
    left, right, ends = operands(node)
    count = _group_count(op, ends, node.outputs[0])
    rows = op.dims(left)[0]
    positions = op.positions(rows)
    has_ended = op.LessOrEqual(ends, op.Unsqueeze(positions, [1]))
    places = op.Add(positions, op.sum(op.cast(has_ended, INT64), [1]))
    zero_rows = op.Expand(op.size(rows), op.Add(op.shape([rows]), count + 1))
    sources = op.ScatterElements(zero_rows, op.Add(places, 1), positions)
    padded_ends = op.Add(ends, list(range(1, count + 1)))

    def groups_of(x: ir.Value) -> Sequence[ir.Value]:
        padded = op.Gather(op.Concat(x, _zeros(op, [1, op.dims(x)[1]], x), axis=0), sources)
        return _split(op, padded, padded_ends, count)[:count]

    products = [op.Gemm(a, b, transA=1) for a, b in zip(groups_of(left), groups_of(right), strict=True)]
    return op.reshape(op.Concat(*products, axis=0), [count, op.dims(left)[1], op.dims(right)[1]])


RULES: dict[str, Rewrite] = {"GroupedGemm": _grouped_gemm, "GroupedOuter": _grouped_outer}
