"""Sees through, merges and removes the nodes that only rearrange a tensor."""

import onnx_ir as ir

from ort_trainer._graph import attribute, constant_of, operands, passes, produced_by
from ort_trainer._graph.builder import Builder

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")

# A tensor as another's axes in some order.
View = tuple[ir.Value, tuple[int, ...]]


def simplify(model: ir.Model) -> None:
    rules = dict.fromkeys(("Reshape", "Flatten", "Expand", "Identity"), _unless_it_changes_the_shape)
    passes.rewrite(model, {**rules, "Slice": _whole_slice, "Transpose": _merge_transposes})


def unreshaped(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type in RESHAPES and not node.domain:
        value = operands(node)[0]
    return value


def view_of(value: ir.Value) -> View:
    """For a value of known rank."""
    assert value.shape is not None
    axes = range(value.shape.rank())
    if (node := produced_by(value, "Transpose")) is None:
        return value, tuple(axes)
    return operands(node)[0], tuple(attribute(node, "perm", axes[::-1]))


def readers(value: ir.Value) -> list[ir.Node]:
    """One entry for each use of its elements."""
    return [use.node for use in value.uses() if use.node.op_type != "Shape"]


def has_shape_of(value: ir.Value, other: ir.Value) -> bool:
    return value.shape is not None and value.shape == other.shape


def _unless_it_changes_the_shape(op: Builder, node: ir.Node) -> ir.Value | None:
    x = operands(node)[0]
    return x if has_shape_of(x, node.outputs[0]) else None


def _whole_slice(op: Builder, node: ir.Node) -> ir.Value | None:
    steps = operands(node, 5)[4]
    is_forward = steps is None or ((known := constant_of(steps)) is not None and (known == 1).all())
    return _unless_it_changes_the_shape(op, node) if is_forward else None


def _merge_transposes(op: Builder, node: ir.Node) -> ir.Value | None:
    x = operands(node)[0]
    if x.shape is None or node.outputs[0].shape is None:
        return None
    (source, inner), (_, outer) = view_of(x), view_of(node.outputs[0])
    return op.transpose(source, [inner[axis] for axis in outer]) if source is not x or outer == inner else None
