"""What patterns are written with. Each looks from a value back to the nodes that compute it."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.views import changes_nothing, view_of
from ort_trainer._graph import operands, produced_by, scalar_of
from ort_trainer._graph.builder import Builder, Replacement
from ort_trainer._graph.passes import Rewrite


def first_match(patterns: Sequence[Rewrite]) -> Rewrite:
    """Returns a rewrite that tries these in turn."""

    def rewrite(op: Builder, node: ir.Node) -> Replacement:
        return next(filter(None, (pattern(op, node) for pattern in patterns)), None)

    return rewrite


def inputs_of(value: ir.Value | None, op_type: str) -> list[Any]:
    """Returns two inputs of the value's node, which are None if that is of another type."""
    node = produced_by(value, op_type)
    return operands(node, 2) if node and not node.domain else [None, None]


def either_order(value: ir.Value | None, op_type: str) -> list[list[Any]]:
    """Returns the two inputs of a commutative node in both orders, or nothing if the node is of another type."""
    inputs = inputs_of(value, op_type)
    return [] if inputs[0] is None else [inputs, inputs[::-1]]


def number_of(value: ir.Value | None) -> float | None:
    """Returns the content of a constant with one element and at most one axis."""
    if value is None or value.shape is None or len(value.shape) > 1:
        return None
    return scalar_of(value)


def scaled(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """Returns (x, k) if the node computes x * k for a constant scalar k."""
    if node is None or node.op_type not in ("Mul", "Div"):
        return None
    x, factor = operands(node)
    number = scalar_of(factor)
    if not number or not math.isfinite(number) or factor.shape is None or factor.shape.rank():
        return None
    return x, number if node.op_type == "Mul" else 1 / number


def private_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Returns the node that computes the value, if it has one of these types and only one node reads the value.

    So a fusion can do away with that node. Views that change nothing, alone or together, are looked through.
    """
    if value.shape is None:
        return None
    order = unchanged = list(range(value.shape.rank()))
    while len(value.uses()) == 1 and not value.is_graph_output() and (node := value.producer()) is not None:
        if node.op_type == "Transpose" and value.shape is not None:
            order = [view_of(value).order[axis] for axis in order]
        elif not changes_nothing(node):
            return node if node.op_type in op_types and order == unchanged else None
        value = operands(node)[0]
    return None
