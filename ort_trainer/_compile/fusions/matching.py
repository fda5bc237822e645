"""What patterns are written with. Each looks from a value back to the nodes that compute it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_trainer._compile.views import changes_nothing, view_of
from ort_trainer._graph import attribute, constant_of, operands, produced_by, scalar_of
from ort_trainer._graph.builder import Builder, Replacement
from ort_trainer._graph.passes import Rewrite


class Part(NamedTuple):
    """Some features of a tensor, which are the positions along its last axis."""

    whole: Any
    features: range


class Half(NamedTuple):
    """The first or second half of a tensor's features, or every other one."""

    whole: Any
    is_second: bool
    is_interleaved: bool

    def is_partner_of(self, other: "Half") -> bool:
        return self == other._replace(is_second=not other.is_second)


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


def averaged(value: ir.Value | None) -> ir.Value | None:
    """Returns x, if the value is its mean over the last axis."""
    if (node := produced_by(value, "ReduceMean")) is None or not attribute(node, "keepdims", 1):
        return None
    x, given_axes = operands(node, 2)
    axes = constant_of(given_axes)
    return x if axes is not None and x.shape and axes.tolist() in ([-1], [len(x.shape) - 1]) else None


def part_of(value: ir.Value) -> Part | None:
    """Looks behind a Slice or Split along a last axis of fixed size."""
    node = produced_by(value, "Slice") or produced_by(value, "Split")
    if node is None or not (shape := operands(node)[0].shape) or not isinstance(width := shape[-1], int):
        return None
    whole, *bounds, steps = operands(node, 5)
    last_axis = (-1, len(shape) - 1)
    if node.op_type == "Split":
        sizes = [part.shape[-1] if part.shape else None for part in node.outputs[: (value.index() or 0) + 1]]
        fixed = [size for size in sizes if isinstance(size, int)]
        is_known = attribute(node, "axis", 0) in last_axis and fixed == sizes
        return Part(whole, range(sum(fixed[:-1]), sum(fixed))) if is_known else None
    start, stop, axis = map(scalar_of, bounds)
    step = 1 if steps is None else scalar_of(steps)
    if start is None or stop is None or step is None or step < 1 or axis not in last_axis:
        return None
    return Part(whole, range(width)[int(start) : int(stop) : int(step)])


def half_of(value: ir.Value) -> Half | None:
    """Looks behind x[..., :n], x[..., ::2], x.unflatten(-1, (n, 2))[..., 0] and their partners."""
    if (found := _from_pairs(value)) is not None:
        return found
    if (part := part_of(value)) is None or not (width := part.whole.shape[-1]) or width % 2:
        return None
    halves = [range(width // 2), range(width // 2, width), range(0, width, 2), range(1, width, 2)]
    if part.features not in halves:
        return None
    is_interleaved, is_second = divmod(halves.index(part.features), 2)
    return Half(part.whole, bool(is_second), bool(is_interleaved))


def _from_pairs(value: ir.Value) -> Half | None:
    if not value.shape or not isinstance(count := value.shape[-1], int):
        return None
    if (gather := produced_by(value, "Gather")) and attribute(gather, "axis", 0) in (-1, len(value.shape)):
        pairs, index = gather.inputs[0], scalar_of(gather.inputs[1])
    elif (column := inputs_of(value, "Squeeze")[0]) and (part := part_of(column)) and len(part.features) == 1:
        pairs, index = part.whole, part.features[0]
    else:
        return None
    whole = inputs_of(pairs, "Reshape")[0]
    if pairs is None or whole is None or index not in (0, 1) or pairs.shape != ir.Shape([*value.shape, 2]):
        return None
    return Half(whole, index == 1, True) if whole.shape == ir.Shape([*value.shape[:-1], 2 * count]) else None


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
