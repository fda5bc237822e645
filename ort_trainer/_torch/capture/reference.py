"""PyTorch's results for one batch, which the check compares a program with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ort_trainer._runtime.split_program import input_label
from ort_trainer._torch.capture.functional_model import FunctionalModel, Result
from ort_trainer._torch.capture.rng import Draws
from ort_trainer._torch.tensors import as_real


@dataclass
class Results:
    values: dict[str, Tensor]  # each under the words that a message has for it
    gradients: dict[str, Tensor]


@dataclass
class Reference(Results):
    draws: Draws


def take_reference(functional: FunctionalModel, state: Mapping[str, Tensor], result: Result, draws: Draws) -> Reference:
    """Collects what a run on this `state` has given, and takes the gradients out of it."""
    gradients = {name: tensor.grad.to_dense() for name, tensor in state.items() if tensor.grad is not None}
    for name in gradients:
        state[name].grad = None
    leaves = result.input_leaves
    gradients |= {input_label(index): leaf.grad.to_dense() for index, leaf in leaves.items() if leaf.grad is not None}
    values = named_values(functional, [*result.outputs, *result.inputs], result.loss_index, result.state)
    return Reference(values, {name: as_real(gradient) for name, gradient in gradients.items()}, draws)


def named_values(
    functional: FunctionalModel, outputs: Sequence[Tensor], loss: int | None, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    values = {"the loss" if index == loss else f"output {index}": value for index, value in enumerate(outputs)}
    if functional.training:
        for name in filter(functional.may_write, state):
            kind = "parameter" if name in functional.module_state.parameters else "buffer"
            values[f"the {kind} {name!r}"] = state[name]
    return {name: as_real(torch.as_tensor(value).detach().cpu()) for name, value in values.items()}
