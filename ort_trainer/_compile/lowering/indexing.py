"""Index checks, and scatters that add. The runtime's scatter takes about 8 ns an element, on one thread."""

import onnx_ir as ir

from ort_trainer._graph import attribute, operands, produced_by
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite

# Up to this many rows, multiplying by one-hot rows beats the scatter.
_FEW_ROWS = 512
# From this many rows on, filling and copying a table of zeros costs more than the scatter itself.
_MANY_ROWS = 8192


def checked(op: Builder, indices: ir.Value, size: ir.Value) -> ir.Value:
    """Makes each negative index too large. The runtime would wrap the first kind, but fails on the second."""
    if expansion := produced_by(indices, "Expand"):  # as for a scatter of whole rows
        column, shape = operands(expansion)
        return op.Expand(checked(op, column, size), shape)
    return op.Where(op.Less(indices, 0), op.cast(size, indices.dtype), indices)


def _add_at(op: Builder, base: ir.Value, indices: ir.Value, updates: ir.Value, axis: int) -> ir.Value:
    dims = op.dims(updates)
    column = op.reshape(indices, [dim if index == axis else 1 for index, dim in enumerate(dims)])
    return op.ScatterElements(base, op.expand(column, dims), updates, axis=axis, reduction="add")


def _gather_grad(op: Builder, node: ir.Node) -> ir.Value:
    grad, indices, _ = operands(node)
    dims = op.dims(node.outputs[0])
    axis = attribute(node, "axis")
    rows = dims[0]
    if axis == 0 and len(dims) == 2 and isinstance(rows, int):
        if 0 < rows <= _FEW_ROWS and grad.dtype == ir.DataType.FLOAT:
            one_hot = op.Equal(op.Unsqueeze(op.Mod(indices, rows), [1]), list(range(rows)))
            return op.Gemm(op.cast(one_hot, grad.dtype), grad, transA=1)
        if rows >= _MANY_ROWS:
            return _sparse_table(op, grad, indices, rows)
    return _add_at(op, op.zeros(dims, grad.dtype), indices, grad, axis)


def _sparse_table(op: Builder, grad: ir.Value, indices: ir.Value, rows: int) -> ir.Value:
    """Adds up in a short table whose first row stays zero, then writes the long one in a single pass."""
    count = op.dims(grad)[0]
    slots = op.ScatterElements(op.zeros([rows], indices.dtype), indices, op.Add(op.positions(count), 1))
    short = op.Pad(op.zeros_like(grad), [1, 0, 0, 0])
    return op.Gather(_add_at(op, short, op.Gather(slots, indices), grad, 0), slots)


def as_rows(op: Builder, scatter: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Returns a ScatterND's data as a matrix, the numbers of the rows that it picks, and its updates as such rows."""
    data, indices, updates = operands(scatter)
    dims, (*index_dims, depth) = op.dims(data), op.dims(indices)
    assert isinstance(depth, int)
    rows, width, count = op.product(dims[:depth]), op.product(dims[depth:]), op.product(index_dims)
    row_numbers = op.GatherND(op.reshape(op.positions(rows), dims[:depth]), indices)
    return op.reshape(data, [rows, width]), op.reshape(row_numbers, [count]), op.reshape(updates, [count, width])


def _scatter_nd(op: Builder, node: ir.Node) -> ir.Value | None:
    # The runtime's ScatterND shares rows out among threads, so repeated indices race and lose updates.
    if attribute(node, "reduction", "none") != "add":
        return None
    return op.reshape(_add_at(op, *as_rows(op, node), 0), op.dims(operands(node)[0]))


RULES: dict[str, Rewrite] = {
    "CheckRange": lambda op, node: checked(op, *operands(node)),
    "GatherGrad": _gather_grad,
    "ScatterND": _scatter_nd,
}
