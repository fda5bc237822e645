"""Finds the norms of the differences between all pairs of rows, as in `cdist`, for a kernel that stores none."""

import onnx_ir as ir

from ort_trainer._graph import attribute, constant_of, operands, passes, produced_by
from ort_trainer._graph.builder import Builder

OPERATORS = frozenset({"Sub", "ReduceL2"})


def fuse_distances(model: ir.Model) -> None:
    if any(node.op_type == "ReduceL2" for node in model.graph):
        passes.rewrite(model, {"ReduceL2": _match})


def _match(op: Builder, node: ir.Node) -> ir.Value | None:
    difference, given = operands(node, 2)
    subtraction, axes = produced_by(difference, "Sub"), constant_of(given)
    if subtraction is None or axes is None or difference.dtype != ir.DataType.FLOAT:
        return None
    sides = operands(subtraction)
    if any(value.shape is None for value in (difference, *sides)) or (rank := op.rank(difference)) < 3:
        return None
    if axes.reshape(-1).tolist() not in ([-1], [rank - 1]):
        return None
    *batch, rows, columns, width = op.dims(difference)
    dims = {side: [1] * (rank - op.rank(side)) + op.dims(side) for side in sides}
    left = next((side for side in sides if dims[side][-3:] == [rows, 1, width]), None)
    right = next((side for side in sides if dims[side][-3:] == [1, columns, width]), None)
    if left is None or right is None or 1 in (rows, columns):
        return None
    count = op.product(batch)
    stacks = [
        op.reshape(op.expand(side, [*batch, *dims[side][-3:]]), [count, length, width])
        for side, length in ((left, rows), (right, columns))
    ]
    distances = op.high_level("Distances", *stacks, like=ir.val("", difference.dtype, ir.Shape([count, rows, columns])))
    return op.reshape(distances, [*batch, rows, columns] + [1] * attribute(node, "keepdims", 1))
