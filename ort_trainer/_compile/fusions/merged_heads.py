"""Gives four axes to the tensors of an attention whose heads are merged with the batch, as for `torch.bmm`."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import scaled
from ort_trainer._compile.views import view_of
from ort_trainer._graph import Dim, operands, produced_by
from ort_trainer._graph.builder import Builder

_FLIPPED = (0, 2, 1)
SEQUENCE_FIRST = (1, 0, 2)


def regrouped(node: ir.Node | None) -> ir.Value | None:
    """Returns the input of a Reshape that merges or splits batch and heads, and keeps the last two axes."""
    if node is None or node.op_type != "Reshape":
        return None
    x: ir.Value = operands(node)[0]
    before, after = x.shape, node.outputs[0].shape
    if before is None or after is None or {len(before), len(after)} != {3, 4} or before.has_unknown_dim():
        return None
    return x if before[-2:] == after[-2:] else None


def batch_and_heads(op: Builder, tensors: Sequence[ir.Value]) -> list[Dim]:
    """Returns the first two axes of any of these that has four, or has had them. Otherwise, a sample has one head."""
    for x in (*tensors, *(regrouped(x.producer()) for x in tensors)):
        if x is not None and op.rank(x) == 4:
            return op.dims(x)[:2]
    return [op.dims(tensors[0])[0], 1]


def with_heads(op: Builder, x: ir.Value, leading: list[Dim]) -> ir.Value:
    """Splits the first of three axes, before any transposition, so that the kernel can read what lies behind that."""
    node = x.producer()
    source = regrouped(node)
    if op.rank(x) == 4:
        return x if source is None else with_heads(op, source, leading)
    rows, columns = op.dims(x)[1:]
    if source is not None:
        return op.reshape(source, [*leading, rows, columns])
    if node is not None and (found := scaled(node)) and found[0].shape is not None:
        inner = with_heads(op, found[0], leading)
        return op.typed_as(op.node(node.op_type, [inner, node.inputs[1]])[0], inner)
    behind, order = view_of(x)
    if behind.shape is not None and order == _FLIPPED:
        return op.swap(with_heads(op, behind, leading), 2, 3)
    if behind.shape is not None and order in (SEQUENCE_FIRST, (1, 2, 0)):
        length, _, features = op.dims(behind)
        heads = op.reshape(behind, [length, *leading, features])
        return op.transpose(heads, (1, 2, 0, 3) if order == SEQUENCE_FIRST else (1, 2, 3, 0))
    return op.reshape(x, [*leading, rows, columns])


def mask_with_heads(op: Builder, mask: ir.Value, leading: list[Dim]) -> ir.Value:
    """Takes a mask on scores of three axes, whose first is merged from `leading` or else has size 1."""
    dims = op.dims(mask)
    return mask if len(dims) < 3 or dims[0] == 1 else op.reshape(mask, [*leading, *dims[1:]])


def match_result(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the Transpose that puts the merged result's positions first again, and moves it before the merge."""
    if node.outputs[0].shape is None or view_of(node.outputs[0]).order != SEQUENCE_FIRST:
        return None
    result = regrouped(operands(node)[0].producer())
    if result is None or not produced_by(result, "FusedAttention"):
        return None
    return op.reshape(op.transpose(result, (2, 0, 1, 3)), op.dims(node.outputs[0]))
