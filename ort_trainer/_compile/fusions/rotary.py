"""Finds rotary embeddings, and makes a Rotary(x, cos, sin) of each: x * cos + partners(x) * sin.

A feature's partner is its neighbour if `is_interleaved`, and otherwise its like in the other half. The signs go into
the table of sines, so the gradient is a Rotary too. If the tables are narrower than x, its other features stay.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ort_trainer._compile.fusions.matching import Half, either_order, half_of, inputs_of, part_of
from ort_trainer._compile.views import has_shape_of, unreshaped
from ort_trainer._graph import attribute, operands, produced_by
from ort_trainer._graph.builder import Builder

OPERATORS = ("Mul", "Add", "Sub", "Neg", "Concat", "Split", "Slice", "Gather", "Reshape", "Squeeze", "Unsqueeze")

_MAX_RANK = 4


class _Term(NamedTuple):
    """Half of a tensor, times a table and a sign."""

    half: Half
    table: ir.Value
    is_negative: bool


def partners(op: Builder, x: ir.Value, is_interleaved: bool) -> ir.Value:
    """Puts each feature in its partner's place."""
    width = int(str(op.dims(x)[-1]))
    if is_interleaved:
        return op.typed_as(op.Gather(x, op.constant(np.arange(width) ^ 1), axis=-1), x)
    first, second = op.node("Split", [x, [width // 2] * 2], {"axis": -1}, outputs=2)
    return op.typed_as(op.Concat(second, first, axis=-1), x)


def turned_part(op: Builder, x: ir.Value, table: ir.Value) -> ir.Value:
    """Returns the features of x that the table covers."""
    width = op.dims(table)[-1]
    if op.dims(x)[-1] == width:
        return x
    part = op.Slice(x, [0], [width], [-1])
    part.shape = ir.Shape([*op.dims(x)[:-1], width])
    return part


def match_sum(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches x * cos + join(-second, first) * sin, for the halves of x."""
    for plain, mixed in either_order(node.outputs[0], "Add"):
        for swapped, sin in either_order(mixed, "Mul"):
            if (joined := _joined(swapped)) is None:
                continue
            pieces, is_interleaved = joined
            negated = [inputs_of(piece, "Neg")[0] for piece in pieces]
            second, first = (half_of(inner or piece) for inner, piece in zip(negated, pieces, strict=True))
            if not (first and second and _are_in_order(first, second, is_interleaved)):
                continue
            x = first.whole
            cos = next((table for other, table in either_order(plain, "Mul") if other is x), None)
            if cos is not None and has_shape_of(swapped, x) and _fits(node, x, [cos, sin], x.shape[-1]):
                signs = np.array([1 if inner is None else -1 for inner in negated])
                signs = (np.tile if is_interleaved else np.repeat)(signs, x.shape[-1] // 2)
                signed = op.typed_as(op.Mul(sin, op.constant(signs, sin.dtype)), sin)
                return op.high_level("Rotary", x, cos, signed, like=x, is_interleaved=int(is_interleaved))
    return None


def match_halves(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches join(first * cos - second * sin, second * cos + first * sin), whatever the signs."""
    if (joined := _joined(node.outputs[0])) is None:
        return None
    pieces, is_interleaved = joined
    sums = [sorted(_terms(piece), key=lambda term: term.half.is_second) for piece in pieces]
    if not all(len(terms) == 2 and _are_in_order(terms[0].half, terms[1].half, is_interleaved) for terms in sums):
        return None
    (own_first, other_first), (other_second, own_second) = sums
    x = own_first.half.whole
    tables = [term.table for terms in sums for term in terms]
    if own_second.half.whole is not x or not all(has_shape_of(table, tables[0]) for table in tables):
        return None
    if not _fits(node, x, tables, x.shape[-1] // 2):
        return None
    cos = _join_tables(op, [own_first, own_second], is_interleaved)
    sin = _join_tables(op, [other_first, other_second], is_interleaved)
    return op.high_level("Rotary", x, cos, sin, like=x, is_interleaved=int(is_interleaved))


def match_rest(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the Concat of a Rotary on the first features with the other features."""
    if (pieces := _side_by_side(node)) is None or (rotary := produced_by(pieces[0], "Rotary")) is None:
        return None
    turned, cos, sin = operands(rotary)
    first, rest = part_of(turned), part_of(pieces[1])
    if not first or not rest or first.whole is not rest.whole:
        return None
    x = first.whole
    if [*first.features, *rest.features] != list(range(x.shape[-1])):
        return None
    return op.high_level("Rotary", x, cos, sin, like=x, is_interleaved=attribute(rotary, "is_interleaved"))


def _side_by_side(concat: ir.Node | None) -> list[ir.Value] | None:
    """Returns the two inputs of a Concat along the last axis."""
    if concat is None or len(concat.inputs) != 2 or not (shape := concat.outputs[0].shape):
        return None
    return operands(concat) if attribute(concat, "axis") in (-1, len(shape) - 1) else None


def _joined(value: ir.Value) -> tuple[list[ir.Value], bool] | None:
    """Returns the two tensors that the value is joined from, and whether their features alternate."""
    if value.dtype != ir.DataType.FLOAT or not value.shape:
        return None
    if pieces := _side_by_side(produced_by(value, "Concat")):
        return pieces, False
    pairs = unreshaped(value)
    pieces = _side_by_side(produced_by(pairs, "Concat"))
    if not pieces or not all(produced_by(piece, "Unsqueeze") for piece in pieces):
        return None
    stacked = [inputs_of(piece, "Unsqueeze")[0] for piece in pieces]
    is_stack = all(x.shape is not None and pairs.shape == ir.Shape([*x.shape, 2]) for x in stacked)
    return (stacked, True) if is_stack else None


def _are_in_order(first: Half, second: Half, is_interleaved: bool) -> bool:
    return first.is_partner_of(second) and second.is_second and first.is_interleaved == is_interleaved


def _fits(node: ir.Node, x: ir.Value, tables: list[ir.Value], width: int) -> bool:
    """Tells whether the node's result is like x, and the tables have this many features."""
    if not x.shape or len(x.shape) > _MAX_RANK or x.dtype != ir.DataType.FLOAT or not has_shape_of(node.outputs[0], x):
        return False
    return all(table.shape and len(table.shape) <= len(x.shape) and table.shape[-1] == width for table in tables)


def _terms(value: ir.Value) -> Iterator[_Term]:
    """Yields the terms of a sum or difference, as far as they have that form."""
    node = produced_by(value, "Add") or produced_by(value, "Sub")
    for index, product in enumerate(operands(node) if node else ()):
        for factor, table in either_order(product, "Mul"):
            inner = inputs_of(factor, "Neg")[0]
            if has_shape_of(factor, value) and (half := half_of(inner or factor)):
                is_subtracted = index == 1 and produced_by(value, "Sub") is not None
                yield _Term(half, table, is_negative=is_subtracted != (inner is not None))
                break


def _join_tables(op: Builder, terms: list[_Term], is_interleaved: bool) -> ir.Value:
    *leading, half = op.dims(terms[0].table)
    tables = [op.Neg(term.table) if term.is_negative else term.table for term in terms]
    if is_interleaved:
        tables = [op.Unsqueeze(table, [-1]) for table in tables]
    return op.reshape(op.Concat(*tables, axis=-1), [*leading, op.product([2, half])])
