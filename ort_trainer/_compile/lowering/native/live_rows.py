"""Leaves out forward work on positions that reach no output, such as padding and all but the one that is classified.

Going backwards, each tensor learns which of its rows are live. The others come out of products and attention as zeros.
Only nodes that keep finite numbers finite pass this on, so the dead rows' gradients stay exactly zero.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import (
    FLOAT,
    add_kernel,
    forward_nodes,
    input_of,
    input_position,
    is_kernel,
    set_input,
)
from ort_trainer._compile.views import has_shape_of
from ort_trainer._graph import Dim, attribute, dataflow, operands, scalar_of, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._native.table import Layout

_KEEPING_FINITE = (traits.ARITHMETIC - {"Div"}) | {"Relu", "Tanh", "Sigmoid", "Erf", "Gelu"}
_SKIPPING_ROWS = ("Gemm", "Attention")

_Reason = int | ir.Value  # a position, or an attention mask whose visible keys are live


class _Rows(NamedTuple):
    """The live rows of a tensor that is seen as [batch, length, width]. None stands for all."""

    batch: Dim
    length: Dim
    width: int
    reasons: tuple[_Reason, ...]

    @property
    def dims(self) -> tuple[Dim, Dim, int]:
        return self.batch, self.length, self.width


def skip_dead_rows(model: ir.Model) -> None:
    """Gives the input `live_rows` to each forward Gemm and Attention of which only some rows are needed."""
    graph = model.graph
    # A backward pass of the user's own, or a subgraph, may read any row of anything.
    if any(node.op_type == "CustomGradient" or dataflow.subgraphs_of(node) for node in graph):
        return
    forward = forward_nodes(graph)
    live: dict[ir.Value, _Rows | None] = dict.fromkeys(graph.outputs)
    sparse = []
    for node in reversed(graph):
        if node not in forward or node.op_type == "Shape":
            continue
        rows = functools.reduce(_union, [live[value] for value in node.outputs if value in live] or [None])
        needed = dict(_needed_rows(node, rows))
        for position, value in enumerate(node.inputs):
            if value is not None:
                own = needed.get(position)
                live[value] = _union(live.get(value, own), own)
        if rows and is_kernel(node, *_SKIPPING_ROWS) and 0 in needed:  # the rows are those of its first input
            sparse.append((node, rows))
    if sparse:
        _add_flags(graph, sparse[::-1])


def _union(first: _Rows | None, second: _Rows | None) -> _Rows | None:
    if first is None or second is None or first.dims != second.dims:
        return None
    return first._replace(reasons=tuple(dict.fromkeys(first.reasons + second.reasons)))


def _width(value: ir.Value, first_axis: int) -> int | None:
    """Returns the number of elements in the axes from `first_axis` on, if it is fixed."""
    sizes = () if value.shape is None else value.shape[first_axis:]
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) if sizes and len(fixed) == len(sizes) else None


def _needed_rows(node: ir.Node, rows: _Rows | None) -> Iterator[tuple[int, _Rows]]:
    """Yields the positions of the inputs of which the node needs only some rows, given the live rows of its results."""
    if is_kernel(node, "Attention", "Dropout", "LayerNorm", "Gemm"):
        named = _attended_rows(node, rows) if node.op_type == "Attention" else _kernel_rows(node, rows)
        yield from ((input_position(node, name), needed) for name, needed in named)
    elif node.op_type == "Gather" and attribute(node, "axis", 0) == 1:
        x, index = operands(node)
        if (position := scalar_of(index)) is not None and (width := _width(x, 2)):
            yield 0, _Rows(x.shape[0], x.shape[1], width, (int(position),))
    elif rows and node.op_type in traits.VIEWS:
        yield 0, rows
    elif rows and node.op_type in _KEEPING_FINITE:
        yield from ((position, rows) for position, x in enumerate(operands(node)) if has_shape_of(x, node.outputs[0]))


def _kernel_rows(node: ir.Node, rows: _Rows | None) -> Iterator[tuple[str, _Rows]]:
    if rows is None:
        return
    if node.op_type == "Dropout":
        yield "x", rows
        yield "addend", rows
    elif node.op_type == "LayerNorm":
        if _width(input_of(node, "scale"), 0) == rows.width and attribute(node, "epsilon") > 0:
            yield "x", rows
    elif not attribute(node, "flip_left"):
        depth = _width(input_of(node, "left"), -1)
        if depth and _width(node.outputs[0], -1) == rows.width:
            yield "left", rows._replace(width=depth)
            yield "addend", rows


def _attended_rows(node: ir.Node, rows: _Rows | None) -> Iterator[tuple[str, _Rows]]:
    mask = input_of(node, "mask")
    for name in ("q", "k", "v"):
        x = input_of(node, name)
        width = _width(x, 2)
        if attribute(node, f"{name}_layout") == Layout.HEADS_FIRST or not width:
            continue
        batch, length = x.shape[:2]
        if name != "q" and mask is not None:
            yield name, _Rows(batch, length, width, (mask,))
        elif name == "q" and rows and rows.dims == (batch, length, _width(node.outputs[0], 2)):
            yield name, rows._replace(width=width)


def _add_flags(graph: ir.Graph, sparse: list[tuple[ir.Node, _Rows]]) -> None:
    op = Builder(graph)

    def flags_for(length: Dim, reason: _Reason) -> ir.Value:
        if isinstance(reason, int):
            return op.cast(op.Equal(op.positions(length), op.Mod(reason, op.size(length))), FLOAT)
        return add_kernel(op, "VisibleKeys", mask=reason).outputs[0]

    @functools.cache
    def flags_of(batch: Dim, length: Dim, reasons: tuple[_Reason, ...]) -> ir.Value | None:
        flags = op.Expand(op.Max(*(flags_for(length, reason) for reason in reasons)), op.shape([batch, length]))
        sources = dataflow.producers(dataflow.upstream([flags]))
        comes_too_late = any(is_kernel(node, *_SKIPPING_ROWS) for node in sources)
        return None if comes_too_late else flags

    for node, rows in sparse:
        op.cursor = node
        if flags := flags_of(rows.batch, rows.length, rows.reasons):
            set_input(node, "live_rows", flags)
    graph.sort()  # a mask may have been computed after the first product that needs its flags
