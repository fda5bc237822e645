"""Where one projection is split into queries, keys and values, attention reads it and writes its gradient in place."""

import math

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel, arguments_of, input_of, is_kernel, output_of
from ort_trainer._compile.views import unreshaped
from ort_trainer._graph import attribute, operands, passes, produced_by
from ort_trainer._graph.builder import Builder
from ort_trainer._native.table import Layout

_HEADS = ("q", "k", "v")
_LAYOUTS = ("q_layout", "k_layout", "v_layout")
_JOINED = {Layout.POSITIONS_FIRST: Layout.JOINED, Layout.SEQUENCE_FIRST: Layout.JOINED_SEQUENCE_FIRST}


def read_in_place(model: ir.Model) -> None:
    """Removes the Split before each such Attention, and the Concat after its gradient."""
    op = Builder(model.graph)
    for node in list(model.graph):
        op.cursor = node
        if is_kernel(node, "Attention") and (joined := _joined_heads(op, node)):
            op.replace(node, _repeat_on(op, node, joined).outputs)
        elif (backward := _gradient_of_all(op, node)) and (joined := _joined_heads(op, backward)):
            kernel = _repeat_on(op, backward, joined)
            op.replace(node, [op.reshape(output_of(kernel, "grad_q"), op.dims(node.outputs[0]))])
            op.replace(backward, [None] * len(_HEADS) + [output_of(kernel, "grad_mask")])
    passes.prune(model)
    if any(attribute(node, "learns_mask") for node in model.graph):
        model.graph.sort()  # the mask's gradient may have been read before the Concat


def _is_in_thirds(op: Builder, node: ir.Node, whole: ir.Value, heads: list[ir.Value]) -> bool:
    """Tells whether a Split or Concat relates `whole` to these [batch, length, heads, features] along the heads.

    Batch and length may be in either order.
    """
    batch, length, count, features = op.dims(heads[0])
    if whole.shape is None or not isinstance(count, int) or not isinstance(features, int):
        return False
    dims = op.dims(whole)
    rest = [size for size in dims[2:] if isinstance(size, int)]
    if dims != [batch, length, *rest] or attribute(node, "axis") not in (2, 2 - len(dims)):
        return False
    return math.prod(rest) == 3 * count * features and all(op.dims(x) == op.dims(heads[0]) for x in heads)


def _joined_heads(op: Builder, node: ir.Node) -> ir.Value | None:
    """Returns the tensor that the kernel's q, k and v are split from, in the joined layout."""
    layout, *others = {attribute(node, name) for name in _LAYOUTS}
    if others or layout not in _JOINED:
        return None
    heads = [input_of(node, name) for name in _HEADS]
    parts = list(map(unreshaped, heads))
    split = produced_by(parts[0], "Split")
    if split is None or list(split.outputs) != parts:
        return None
    whole = operands(split)[0]
    if not _is_in_thirds(op, split, whole, heads):
        return None
    batch, length, count, features = op.dims(heads[0])
    return op.reshape(whole, [batch, length, op.product([3, count]), features])


def _gradient_of_all(op: Builder, concat: ir.Node) -> ir.Node | None:
    """Returns the AttentionGrad, if this is a Concat of its three results."""
    if concat.op_type != "Concat":
        return None
    parts = list(map(unreshaped, operands(concat)))
    node = parts[0].producer()
    if node is None or not is_kernel(node, "AttentionGrad") or list(node.outputs[: len(_HEADS)]) != parts:
        return None
    return node if _is_in_thirds(op, concat, concat.outputs[0], parts) else None


def _repeat_on(op: Builder, node: ir.Node, joined: ir.Value) -> ir.Node:
    arguments = arguments_of(node)
    arguments |= dict.fromkeys(_HEADS, joined) | dict.fromkeys(_LAYOUTS, _JOINED[arguments["q_layout"]])
    return add_kernel(op, node.op_type, **arguments)
