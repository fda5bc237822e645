"""The losses that have a name, for a file: they take labels in the shapes that data sets keep them in."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ort_trainer._errors import InputError

_ELEMENTWISE = (F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits)


def is_named(loss_fn: Any) -> bool:
    return any(loss_fn is loss for loss in (F.cross_entropy, *_ELEMENTWISE))


def adapted(loss_fn: Any, *, classes_last: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """`classes_last` settles the axis of the classes where the label's shape leaves that open."""
    if loss_fn is F.cross_entropy:
        return functools.partial(_cross_entropy, classes_last=classes_last)
    return functools.partial(_elementwise, loss_fn)


def _elementwise(loss_fn: Any, output: Tensor, label: Tensor) -> Tensor:
    # PyTorch would broadcast [N] against [N, 1], and compare every sample with every label.
    if label.dim() == output.dim() - 1 and output.shape[-1] == 1:
        label = label.unsqueeze(-1)
    elif label.dim() == output.dim() + 1 and label.shape[-1] == 1:
        label = label.squeeze(-1)
    if label.shape != output.shape:
        raise _misfit(output, label, "the same shape")
    loss: Tensor = loss_fn(output, label.to(output.dtype))
    return loss


def _cross_entropy(output: Tensor, label: Tensor, classes_last: bool) -> Tensor:
    if output.dim() < 2 or math.prod(output.shape[1:]) == 1:
        raise InputError(
            f"cross_entropy needs a score for each class, but the model's output has shape {list(output.shape)}. "
            "For one score, use bce_with_logits."
        )
    if label.dim() == output.dim() and label.shape == output.shape:  # a probability for each class
        axis = -1 if classes_last else 1
        return F.cross_entropy(output.movedim(axis, 1), label.to(output.dtype).movedim(axis, 1))
    if label.dim() == output.dim() and label.shape[-1] == 1:
        label = label.squeeze(-1)
    if output.dim() > 2 and label.dim() == 1 and math.prod(output.shape[2:]) == 1:  # as a last convolution leaves it
        output = output.flatten(1)
    if label.dim() == output.dim() - 1 and not label.is_floating_point():
        if not classes_last and label.shape == (output.shape[0], *output.shape[2:]):
            return F.cross_entropy(output, label)
        if label.shape == output.shape[:-1]:
            return F.cross_entropy(output.flatten(0, -2), label.flatten())
    raise _misfit(
        output, label, "integers in that shape without the axis of the classes, or probabilities in all of it"
    )


def _misfit(output: Tensor, label: Tensor, wanted: str) -> InputError:
    given = f"{str(label.dtype).removeprefix('torch.')} {list(label.shape)}"
    return InputError(
        f"Input 'label' is {given}. The model's output has shape {list(output.shape)}, and needs {wanted}."
    )
