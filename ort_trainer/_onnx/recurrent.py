"""LSTM, GRU and RNN nodes as layers that run one way over the whole sequence, with a bias and a first state."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_trainer._graph import attribute, is_used, operands
from ort_trainer._graph.builder import INT64, Builder

_USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# Added to a gate's input, it opens or closes the gate fully.
_SATURATING = 1e4


def usual_layers(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Rewrites a recurrence, unless it has peepholes, clipping, another layout or unusual activations."""
    direction = attribute(node, "direction", "forward")
    usual = _USUAL_ACTIVATIONS[node.op_type]
    directions = ["forward", "reverse"] if direction == "bidirectional" else [direction]
    activations = [name.capitalize() for name in attribute(node, "activations", usual * len(directions))]
    has_extras = operands(node, 8)[7] or any(attribute(node, name) for name in ("clip", "input_forget", "layout"))
    if has_extras or (node.op_type != "RNN" and activations != usual * len(directions)):
        return None
    layers = []
    for index, way in enumerate(directions):
        attributes = {
            "LSTM": {},
            "GRU": {"linear_before_reset": attribute(node, "linear_before_reset", 0)},
            "RNN": {"activations": activations[index : index + 1]},
        }[node.op_type]
        layers.append(_one_direction(op, node, index, attributes | {"direction": way}))
    joined = enumerate(zip(*layers, strict=True))
    return [op.Concat(*parts, axis=int(index == 0)) if parts[1:] else parts[0] for index, parts in joined]


def _one_direction(op: Builder, node: ir.Node, index: int, attributes: dict[str, Any]) -> list[ir.Value]:
    x, from_input, from_hidden, bias, lengths, *initial = operands(node, 7 if node.op_type == "LSTM" else 6)
    length, batch, _ = op.dims(x)
    directions, rows, width = op.dims(from_hidden)

    def own(value: ir.Value | None, dims: list[Any]) -> ir.Value:
        if value is None:
            return op.zeros([1, *dims], x.dtype)
        return op.reshape(value if directions == 1 else op.Gather(value, [index]), [1, *dims])

    weights = [own(from_input, op.dims(from_input)[1:]), own(from_hidden, [rows, width])]
    weights.append(own(bias, [op.product([2, rows])]))
    initial = [own(state, [batch, width]) for state in initial]
    attributes["hidden_size"] = width

    def layer(x: ir.Value) -> list[ir.Value]:
        return list(op.node(node.op_type, [x, *weights, None, *initial], attributes, outputs=1 + len(initial)))

    if lengths is None:
        return layer(x)
    # Each sequence runs forward with its padding last, where it reaches nothing that counts.
    lengths = op.reshape(op.cast(lengths, INT64), [batch])
    is_reversed = attributes["direction"] == "reverse"
    attributes["direction"] = "forward"
    is_real = op.reshape(op.Less(op.Unsqueeze(op.positions(length), [1]), lengths), [length, batch, 1])

    def turned(sequence: ir.Value) -> ir.Value:
        return op.ReverseSequence(sequence, lengths, batch_axis=1, time_axis=0) if is_reversed else sequence

    x = op.Where(is_real, turned(x), 0.0)
    if any(map(is_used, node.outputs[2:])):
        # One more feature marks the padding, and there shuts the input gate and opens the forget gate: the cell stays.
        x = op.Concat(x, op.cast(op.Not(is_real), x.dtype), axis=2)
        column = np.repeat([-_SATURATING, 0, _SATURATING, 0], int(str(width))).reshape(1, -1, 1)
        weights[0] = op.Concat(weights[0], op.constant(column, x.dtype), axis=2)
    sequence, _, *cell = layer(x)
    sequence = op.Where(is_real, op.reshape(sequence, [length, batch, width]), 0.0)
    last = op.expand(op.reshape(op.Sub(lengths, 1), [1, batch, 1]), [1, batch, width])
    return [op.reshape(turned(sequence), [length, 1, batch, width]), op.GatherElements(sequence, last, axis=0), *cell]
