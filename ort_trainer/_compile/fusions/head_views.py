"""Moves the transposes that put heads first down to attention, whose kernel reads either order.

What lies between then works on whole positions, as the projection wrote them, and nothing is copied to reorder it.
"""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._compile.views import View, view_of
from ort_trainer._graph import attribute, constant_of, operands, passes, scalar_of
from ort_trainer._graph.builder import Builder

OPERATORS = ("Transpose", "Split", "Squeeze", "Gather")

_JOINED = 3  # queries, keys and values


def sink_transposes(model: ir.Model) -> None:
    @functools.cache
    def thirds(op: Builder, x: ir.Value, axis: int) -> Sequence[ir.Value]:
        return op.node("Split", [x, [1] * _JOINED], {"axis": axis}, outputs=_JOINED)

    def gather(op: Builder, node: ir.Node) -> ir.Value | None:
        """Takes a third from one Split, whose gradient writes each element once."""
        x, index = operands(node)
        if not (view := _behind(x)) or (position := scalar_of(index)) is None or index.shape != ir.Shape([]):
            return None
        axis = view.order[attribute(node, "axis", 0)]
        if op.dims(view.source)[axis] != _JOINED or not -_JOINED <= position < _JOINED:
            return None
        return _squeezed(op, View(thirds(op, view.source, axis)[int(position)], view.order), axis)

    rules = {"Gather": gather, "RmsNorm": _norm, "Rotary": _rotary, "Split": _split, "Squeeze": _squeeze}
    passes.rewrite(model, rules)


def _behind(x: ir.Value) -> View | None:
    """Looks behind a Transpose of heads, which leaves the features last."""
    if x.shape is None or len(x.shape) < 4 or x.dtype != ir.DataType.FLOAT:
        return None
    view = view_of(x)
    keeps_features = view.order[-1] == len(view.order) - 1
    return view if view.source is not x and view.source.shape is not None and keeps_features else None


def _norm(op: Builder, node: ir.Node) -> ir.Value | None:
    x, scale = operands(node)
    if not (view := _behind(x)):
        return None
    return op.transpose(op.high_level("RmsNorm", view.source, scale, like=view.source, **node.attributes), view.order)


def _rotary(op: Builder, node: ir.Node) -> ir.Value | None:
    x, *tables = operands(node)
    if not (view := _behind(x)):
        return None
    rank = len(view.order)
    tables = [op.reshape(table, [1] * (rank - op.rank(table)) + op.dims(table)) for table in tables]
    tables = [op.transpose(table, map(view.order.index, range(rank))) for table in tables]
    return op.transpose(op.high_level("Rotary", view.source, *tables, like=view.source, **node.attributes), view.order)


def _split(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    x, sizes = operands(node, 2)
    if not (view := _behind(x)) or len(node.outputs) != _JOINED or constant_of(sizes) is None:
        return None
    parts = op.node("Split", [view.source, sizes], {"axis": view.order[attribute(node, "axis", 0)]}, outputs=_JOINED)
    return [op.transpose(part, view.order) for part in parts]


def _squeeze(op: Builder, node: ir.Node) -> ir.Value | None:
    x, axes = operands(node, 2)
    if not (view := _behind(x)) or (axis := scalar_of(axes)) is None or len(view.order) != 5:
        return None
    return _squeezed(op, view, view.order[int(axis)])


def _squeezed(op: Builder, view: View, axis: int) -> ir.Value:
    """Returns the view without this axis of its source."""
    order = [other - (other > axis) for other in view.order if other != axis]
    return op.transpose(op.Squeeze(view.source, [axis]), order)
