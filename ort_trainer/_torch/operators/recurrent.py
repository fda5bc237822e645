"""PyTorch's recurrent layers as ONNX's, a layer and direction at a time. A trace would unroll them at one length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers

# For each of ONNX's gates, its place among PyTorch's.
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "Tanh": (0,), "Relu": (0,)}


def _direction(kind: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    order = _GATE_ORDER[kind]
    gates = [weight.chunk(len(order)) for weight in weights]
    from_input, from_hidden, *biases = (torch.cat([parts[index] for index in order]) for parts in gates)
    bias = torch.cat(biases) if biases else x.new_zeros(2 * len(from_input))
    results: list[Tensor] = markers.recurrent(x, from_input, from_hidden, bias, state, kind, reverse)
    return results


def _stack(kind: str, x: Tensor, initial: Any, weights: Any, *settings: Any) -> tuple[Tensor, ...]:
    _has_bias, layers, dropout, training, bidirectional, batch_first = settings
    initial = list(initial) if kind == "LSTM" else [initial]
    if initial[0].shape[-1] != initial[-1].shape[-1]:
        raise NotImplementedError("an LSTM with proj_size is not built. Loop over an LSTMCell and a Linear instead")
    directions = 1 + bidirectional
    finals = []
    count = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        if layer and training and dropout:
            x = x * 0 if dropout == 1 else markers.dropout(x, dropout)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * count : (index + 1) * count]
            output, *final = _direction(kind, x, [state[index] for state in initial], own, bool(index % directions))
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2)
    if batch_first:
        x = x.transpose(0, 1)
    return x, *(torch.stack(states) for states in zip(*finals, strict=True))


REWRITES: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_stack, "LSTM"),
    torch.gru: functools.partial(_stack, "GRU"),
    torch.rnn_tanh: functools.partial(_stack, "Tanh"),
    torch.rnn_relu: functools.partial(_stack, "Relu"),
}
