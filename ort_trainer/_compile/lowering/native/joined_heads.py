"""Where one projection is split into queries, keys and values, attention reads it and writes its gradient in place."""

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import is_kernel, kernel
from ort_trainer._compile.lowering.views import unreshaped
from ort_trainer._graph import attribute, operands, passes, produced_by
from ort_trainer._graph.builder import Builder

_POSITIONS_FIRST, _JOINED = 1, 2


def read_in_place(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        op.cursor = node
        if is_kernel(node, "Attention") and (joined := _joined(op, node)):
            op.replace(node, [_repeat_on(op, node, joined)])
        elif (
            node.op_type == "Concat" and (backward := _gradient_of_all(op, node)) and (joined := _joined(op, backward))
        ):
            op.replace(node, [op.reshape(_repeat_on(op, backward, joined), op.dims(node.outputs[0]))])
    passes.prune(model)


def _is_in_thirds(op: Builder, node: ir.Node, whole: ir.Value, heads: list[ir.Value]) -> bool:
    """Whether the Split or Concat node relates `whole` to these [batch, length, heads, features] along the heads."""
    batch, length, count, features = op.dims(heads[0])
    if whole.shape is None or not isinstance(count, int) or not isinstance(features, int):
        return False
    is_alike = all(op.dims(x) == op.dims(heads[0]) for x in heads)
    return is_alike and op.dims(whole) == [batch, length, 3 * count * features] and attribute(node, "axis") in (2, -1)


def _joined(op: Builder, node: ir.Node) -> ir.Value | None:
    heads = operands(node, 3)
    parts = list(map(unreshaped, heads))
    split = produced_by(parts[0], "Split")
    if not split or list(split.outputs) != parts or set(attribute(node, "ints")[:3]) != {_POSITIONS_FIRST}:
        return None
    whole, (batch, length, count, features) = operands(split)[0], op.dims(heads[0])
    if not _is_in_thirds(op, split, whole, heads):
        return None
    return op.reshape(whole, [batch, length, op.product([3, count]), features])


def _gradient_of_all(op: Builder, concat: ir.Node) -> ir.Node | None:
    parts = list(map(unreshaped, operands(concat)))
    node = parts[0].producer()
    if node is None or not is_kernel(node, "AttentionGrad") or list(node.outputs) != parts:
        return None
    return node if _is_in_thirds(op, concat, concat.outputs[0], parts) else None


def _repeat_on(op: Builder, node: ir.Node, joined: ir.Value) -> ir.Value:
    inputs, ints = [*[joined] * 3, *node.inputs[3:]], [*[_JOINED] * 3, *attribute(node, "ints")[3:]]
    return kernel(op, node.op_type, inputs, ints=ints, floats=attribute(node, "floats"))[0]
