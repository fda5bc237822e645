"""LSTM, GRU and RNN in one direction: products over all steps, around a kernel that goes step by step."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel, input_of, output_of
from ort_trainer._compile.lowering.native.linear import column_sums, gemm
from ort_trainer._graph import attribute, operands, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite
from ort_trainer._native.table import Cell

_CELLS = {"LSTM": Cell.LSTM, "GRU": Cell.GRU, "Tanh": Cell.TANH, "Relu": Cell.RELU}
_USUAL_ATTRIBUTES = {"hidden_size", "direction", "linear_before_reset", "cell"}


class _Recurrence(NamedTuple):
    kernel: ir.Node
    from_input: ir.Value  # the weight of the input's projection


def _cell_of(node: ir.Node) -> Cell | None:
    """Returns the kernel's kind of cell, if it covers this form of the layer."""
    kind = attribute(node, "cell", node.op_type)
    unusual = set(node.attributes) - _USUAL_ATTRIBUTES
    if kind == "RNN":
        kind = attribute(node, "activations", ["Tanh"])[0]
        unusual.discard("activations")
    bias, lengths, first_hidden, first_cell, peepholes = operands(node, 8)[3:]
    if unusual or attribute(node, "direction") == "bidirectional" or lengths or peepholes:
        return None
    if not (bias and first_hidden) or (kind == "LSTM" and not first_cell):
        return None
    if kind == "GRU" and not attribute(node, "linear_before_reset", 0):
        return None
    return _CELLS.get(kind)


def _add_recurrence(op: Builder, node: ir.Node, cell: Cell) -> _Recurrence:
    def without_direction(value: ir.Value) -> ir.Value:
        return op.reshape(value, op.dims(value)[1:])

    x, from_input, from_hidden, biases, _, first_hidden, first_cell = operands(node, 7)
    from_input = without_direction(from_input)
    input_bias, hidden_bias = op.node("Split", [without_direction(biases)], {"num_outputs": 2}, outputs=2)
    kernel = add_kernel(
        op,
        "Recurrence",
        projected=gemm(op, x, from_input, bias=input_bias, flip_right=True),
        weight=without_direction(from_hidden),
        bias=hidden_bias,
        first_hidden=without_direction(first_hidden),
        first_cell=first_cell and without_direction(first_cell),
        cell=cell,
        reverse=attribute(node, "direction") == "reverse",
    )
    return _Recurrence(kernel, from_input)


def _forward(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    if (cell := _cell_of(node)) is None:
        return None
    kernel = _add_recurrence(op, node, cell).kernel
    direction_axes = {"states": 1, "last_hidden": 0, "last_cell": 0}
    return [op.Unsqueeze(output_of(kernel, name), [axis]) for name, axis in direction_axes.items()]


def _backward(op: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    if (cell := _cell_of(node)) is None:
        return None
    forward, from_input = _add_recurrence(op, node, cell)
    grad_states, grad_last_hidden, grad_last_cell = operands(node)[8:11]
    backward = add_kernel(
        op,
        "RecurrenceGrad",
        last_output="grad_recurrent" if cell is Cell.GRU else "grad_first_cell",
        **{name: output_of(forward, name) for name in ("gates", "memory", "previous")},
        **{name: input_of(forward, name) for name in ("weight", "first_cell")},
        grad_states=grad_states,
        grad_last_hidden=grad_last_hidden,
        grad_last_cell=grad_last_cell,
        cell=cell,
        reverse=attribute(forward, "reverse"),
    )
    x = operands(node)[0]
    length, batch, features = op.dims(x)
    rows = op.product([length, batch])
    wide, units = op.dims(input_of(forward, "weight"))
    input_side = hidden_side = op.reshape(output_of(backward, "grad_projected"), [rows, wide])
    input_sums = hidden_sums = column_sums(op, input_side)
    if cell is Cell.GRU:
        hidden_side = op.reshape(output_of(backward, "grad_recurrent"), [rows, wide])
        hidden_sums = column_sums(op, hidden_side)
    previous = output_of(forward, "previous")
    grads = [
        gemm(op, input_side, from_input, live_rows=input_sums.live_rows),
        gemm(op, input_side, op.reshape(x, [rows, features]), live_rows=input_sums.live_rows, flip_left=True),
        gemm(op, hidden_side, op.reshape(previous, [rows, units]), live_rows=hidden_sums.live_rows, flip_left=True),
        op.Concat(input_sums.sums, hidden_sums.sums, axis=0),
        output_of(backward, "grad_first_hidden"),
        output_of(backward, "grad_first_cell"),
    ]
    return [op.reshape(grad, op.dims(like)) for grad, like in zip(grads, node.outputs, strict=False)]


RULES: dict[str, Rewrite] = {**dict.fromkeys(traits.RECURRENCES, _forward), "RecurrentGrad": _backward}
