"""LSTM, GRU and RNN in one direction: products over all steps, around a kernel that goes step by step."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import kernel
from ort_trainer._compile.lowering.native.linear import column_sums, product
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite

_KINDS = ("LSTM", "GRU", "Tanh", "Relu")
_USUAL_ATTRIBUTES = {"hidden_size", "direction", "linear_before_reset", "cell"}


def _settings(node: ir.Node) -> list[int] | None:
    cell, direction = attribute(node, "cell", node.op_type), attribute(node, "direction", "forward")
    kind = attribute(node, "activations", ["Tanh"])[0] if cell == "RNN" else cell
    unusual = set(node.attributes) - _USUAL_ATTRIBUTES - ({"activations"} if cell == "RNN" else set())
    bias, lengths, first_hidden, first_cell, peepholes = operands(node, 8)[3:]
    if unusual or kind not in _KINDS or direction == "bidirectional" or lengths or peepholes:
        return None
    if not (bias and first_hidden) or (kind == "LSTM" and not first_cell):
        return None
    if kind == "GRU" and not attribute(node, "linear_before_reset", 0):
        return None
    return [_KINDS.index(kind), direction == "reverse"]


def _without_direction(op: Builder, node: ir.Node) -> list[Any]:
    """The two weights, the biases, and the first state and cell."""
    inputs = operands(node, 7)
    return [x and op.reshape(x, op.dims(x)[1:]) for x in (*inputs[1:4], *inputs[5:])]


def _run(op: Builder, node: ir.Node, settings: list[int]) -> Sequence[ir.Value]:
    x = operands(node)[0]
    from_input, from_hidden, biases, first_hidden, first_cell = _without_direction(op, node)
    input_bias, hidden_bias = op.node("Split", [biases], {"num_outputs": 2}, outputs=2)
    projected = product(op, x, from_input, bias=input_bias, flip_right=True)
    inputs = [projected, from_hidden, first_cell, first_hidden, hidden_bias]
    return kernel(op, "Recurrence", inputs, 6, ints=settings)


def _forward(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    if (settings := _settings(node)) is None:
        return None
    states, *last = _run(op, node, settings)[:3]
    return [op.Unsqueeze(states, [1]), *(op.Unsqueeze(state, [0]) for state in last)]


def _backward(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    if (settings := _settings(node)) is None:
        return None
    inputs = operands(node)
    x, (from_input, from_hidden, _, _, first_cell) = inputs[0], _without_direction(op, node)
    gates, memory, previous = _run(op, node, settings)[3:]
    is_gru = _KINDS[settings[0]] == "GRU"
    given = [gates, from_hidden, first_cell, memory, previous, *inputs[8:11]]
    input_side, hidden_grad, cell_grad, *other = kernel(op, "RecurrenceGrad", given, 3 + is_gru, ints=settings)
    rows, (wide, units) = op.product(op.dims(x)[:2]), op.dims(from_hidden)
    sides = [op.reshape(side, [rows, wide]) for side in (input_side, *other)]
    sums, flags = zip(*(column_sums(op, side) for side in sides), strict=True)
    grads = [
        product(op, sides[0], from_input, flags=flags[0]),
        product(op, sides[0], op.reshape(x, [rows, op.dims(x)[2]]), flags=flags[0], flip_left=True),
        product(op, sides[-1], op.reshape(previous, [rows, units]), flags=flags[-1], flip_left=True),
        op.Concat(sums[0], sums[-1], axis=0),
        hidden_grad,
        cell_grad,
    ]
    return [op.reshape(grad, op.dims(like)) for grad, like in zip(grads, node.outputs, strict=False)]


RULES: dict[str, Rewrite] = {**dict.fromkeys(("LSTM", "GRU", "RNN"), _forward), "RecurrentGrad": _backward}
