"""PyTorch's recurrent layers as ONNX's, a layer and direction at a time. A trace would unroll them at one length.

Packed sequences and projections become further features of the input, so they get the plain layer's kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.compat import assume
from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.packing import Packing

# For each of ONNX's gates, its place among PyTorch's.
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "Tanh": (0,), "Relu": (0,)}
# What padding adds to each of PyTorch's gates. An LSTM then keeps its cell, and a ReLU's state cannot overflow.
_GATES_IN_PADDING = {"LSTM": (-1e4, 1e4, 0.0, 0.0), "Relu": (-1e4,)}


def _plain(kind: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    order = _GATE_ORDER[kind]
    gates = [weight.chunk(len(order)) for weight in weights]
    from_input, from_hidden, *biases = (torch.cat([parts[index] for index in order]) for parts in gates)
    bias = torch.cat(biases) if biases else x.new_zeros(2 * len(from_input))
    results: list[Tensor] = markers.recurrent(x, from_input, from_hidden, bias, state, kind, reverse)
    return results


def _direction(kind: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    """Returns the output sequence, then the final state."""
    if len(weights) % 2 == 0:
        return _plain(kind, x, state, weights, reverse)
    # This LSTM carries its output from before the projection. The first state has none, and so enters as an input.
    from_input, from_hidden, *biases, projection = weights
    hidden, cell = state
    is_first = torch.arange(x.shape[0]) == (x.shape[0] - 1 if reverse else 0)
    x = torch.cat([x, is_first.view(-1, 1, 1) * hidden], 2)
    weights = torch.cat([from_input, from_hidden], 1), from_hidden @ projection, *biases
    output, hidden, cell = _plain(kind, x, [torch.zeros_like(cell), cell], weights, reverse)
    return [torch.nn.functional.linear(output, projection), torch.nn.functional.linear(hidden, projection), cell]


def _packed_direction(
    batch_sizes: Tensor, kind: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    packing = Packing(batch_sizes, x.shape[0], reverse=reverse)
    assume(state[0].shape[0] == packing.count)
    x = packing.padded(x)
    if kind in _GATES_IN_PADDING:
        from_input, *others = weights
        pushes = torch.tensor(_GATES_IN_PADDING[kind], dtype=from_input.dtype)
        column = pushes.repeat_interleave(len(from_input) // len(pushes)).unsqueeze(1)
        weights = torch.cat([from_input, column], 1), *others
        x = torch.cat([x, (~packing.is_step).unsqueeze(2).to(x.dtype)], 2)
    output, _, *cell = _direction(kind, x, state, weights, False)
    return [packing.packed(output), packing.last_steps(output), *cell]


def _layers(
    direction: Callable[..., list[Tensor]], kind: str, x: Tensor, initial: Any, weights: Any, *settings: Any
) -> tuple[Tensor, ...]:
    _has_bias, layers, dropout, training, bidirectional = settings
    initial = list(initial) if kind == "LSTM" else [initial]
    directions = 1 + bidirectional
    finals = []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        if layer and training and dropout:
            x = x * 0 if dropout == 1 else markers.dropout(x, dropout)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * count : (index + 1) * count]
            output, *final = direction(kind, x, [state[index] for state in initial], own, bool(index % directions))
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1)
    return x, *(torch.cat([state.unsqueeze(0) for state in states]) for states in zip(*finals, strict=True))


def _stack(kind: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if x.dim() == 2:  # packed
        batch_sizes, *others = rest
        return _layers(functools.partial(_packed_direction, batch_sizes), kind, x, *others)
    *others, batch_first = rest
    output, *final = _layers(_direction, kind, x.transpose(0, 1) if batch_first else x, *others)
    return output.transpose(0, 1) if batch_first else output, *final


REWRITES: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_stack, "LSTM"),
    torch.gru: functools.partial(_stack, "GRU"),
    torch.rnn_tanh: functools.partial(_stack, "Tanh"),
    torch.rnn_relu: functools.partial(_stack, "Relu"),
}
