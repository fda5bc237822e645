"""Leaves out forward work on positions that reach no output, such as padding and all but the one that is classified.

Going backwards, each tensor learns which of its rows are live. The others come out of products and attention as zeros.
Only nodes that keep finite numbers finite pass this on, so the dead rows' gradients stay exactly zero.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import FLOAT, forward_nodes, is_absent, is_kernel, kernel
from ort_trainer._compile.lowering.views import RESHAPES, has_shape_of
from ort_trainer._graph import attribute, operands, scalar_of
from ort_trainer._graph.builder import Builder, Dim

_ELEMENTWISE = ("Add", "Sub", "Mul", "Relu", "Tanh", "Sigmoid", "Erf", "Gelu")
_FLAGS = {"Product": 3, "Attention": 6}  # the input that says which rows to compute


class _Rows(NamedTuple):
    """The live ones, of a tensor seen as [batch, length, width]. None stands for all."""

    batch: Dim
    length: Dim
    width: int
    reasons: tuple[int | ir.Value, ...]  # a position, or an attention mask whose visible keys are live


def skip_dead_rows(model: ir.Model) -> None:
    graph = model.graph
    # A backward pass of the user's own, or a subgraph, may read any row of anything.
    has_bodies = any(a.type == ir.AttributeType.GRAPH for node in graph for a in node.attributes.values())
    if has_bodies or any(node.op_type == "CustomGradient" for node in graph):
        return
    forward = forward_nodes(graph)
    live: dict[ir.Value, _Rows | None] = dict.fromkeys(graph.outputs)
    sparse = []
    for node in reversed(graph):
        if node not in forward or node.op_type == "Shape":
            continue
        rows = functools.reduce(_union, [live[value] for value in node.outputs if value in live] or [None])
        passed = dict(_passed_on(node, rows))
        for index, value in enumerate(node.inputs):
            if value is not None:
                live[value] = _union(live[value], passed.get(index)) if value in live else passed.get(index)
        if rows and is_kernel(node, *_FLAGS) and passed.get(0):
            sparse.append((node, rows))
    if sparse:
        _add_flags(graph, sparse[::-1])


def _union(first: _Rows | None, second: _Rows | None) -> _Rows | None:
    if first is None or second is None or first[:3] != second[:3]:
        return None
    return first._replace(reasons=tuple(dict.fromkeys(first.reasons + second.reasons)))


def _size(value: ir.Value | None, axes: slice) -> int | None:
    """The number of elements in these axes, if it is fixed."""
    sizes = [] if value is None or value.shape is None else value.shape[axes]
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) if sizes and len(fixed) == len(sizes) else None


def _passed_on(node: ir.Node, rows: _Rows | None) -> Iterator[tuple[int, _Rows]]:
    """The inputs of which the node needs only some rows, given the live rows of its results."""
    inputs, result, last = operands(node), node.outputs[0], slice(-1, None)
    if is_kernel(node, "Attention"):
        yield from _attended(node, rows)
    elif node.op_type == "Gather" and attribute(node, "axis", 0) == 1:
        x, position, width = inputs[0], scalar_of(inputs[1]), _size(inputs[0], slice(2, None))
        if position is not None and width:
            yield 0, _Rows(x.shape[0], x.shape[1], width, (int(position),))
    elif rows is None:
        return
    elif node.op_type in RESHAPES:
        yield 0, rows
    elif node.op_type in _ELEMENTWISE:
        yield from ((index, rows) for index, x in enumerate(inputs) if has_shape_of(x, result))
    elif is_kernel(node, "Drop"):
        yield from ((0, rows), (2, rows))
    elif is_kernel(node, "LayerNorm"):
        if _size(inputs[1], slice(None)) == rows.width and attribute(node, "floats")[0] > 0:
            yield 0, rows
    elif is_kernel(node, "Product") and not attribute(node, "ints")[1]:
        width = _size(inputs[0], last)
        if width and _size(result, last) == rows.width:
            yield from ((0, rows._replace(width=width)), (4, rows))


def _attended(node: ir.Node, rows: _Rows | None) -> Iterator[tuple[int, _Rows]]:
    mask, heads = operands(node)[3], slice(2, None)
    for index, x in enumerate(operands(node, 3)):
        if not attribute(node, "ints")[index] or not (width := _size(x, heads)):
            continue
        if index and not is_absent(mask):
            yield index, _Rows(x.shape[0], x.shape[1], width, (mask,))
        elif not index and rows and rows[:3] == (x.shape[0], x.shape[1], _size(node.outputs[0], heads)):
            yield index, rows._replace(width=width)


def _add_flags(graph: ir.Graph, sparse: list[tuple[ir.Node, _Rows]]) -> None:
    op = Builder(graph)

    @functools.cache
    def flags_of(batch: Dim, length: Dim, reasons: tuple[int | ir.Value, ...]) -> ir.Value | None:
        terms = [
            op.cast(op.Equal(op.positions(length), op.Mod(reason, op.size(length))), FLOAT)
            if isinstance(reason, int)
            else kernel(op, "VisibleKeys", [reason])[0]
            for reason in reasons
        ]
        flags = op.Expand(op.Max(*terms), op.shape([batch, length]))
        return None if _follows_products(flags) else flags

    for node, rows in sparse:
        op.cursor = node
        if flags := flags_of(rows.batch, rows.length, rows.reasons):
            node.replace_input_with(_FLAGS[node.op_type], flags)
    graph.sort()  # a mask may have been computed after the first product that now needs it


def _follows_products(value: ir.Value) -> bool:
    """If so, it cannot be known before them."""
    seen, pending = set(), [value]
    while pending:
        if (node := pending.pop().producer()) is not None and node not in seen:
            if is_kernel(node, *_FLAGS):
                return True
            seen.add(node)
            pending += filter(None, node.inputs)
    return False
