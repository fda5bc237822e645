"""The losses that have a name, for a file: they take labels in the shapes that data sets keep them in."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ort_trainer._base.errors import InputError
from ort_trainer._onnx.labels import IGNORED, are_listed, check_binary, class_axis, require_listed

_BINARY = F.binary_cross_entropy_with_logits
_ELEMENTWISE = (F.mse_loss, F.l1_loss, _BINARY)


def is_named(loss_fn: Any) -> bool:
    return any(loss_fn is loss for loss in (F.cross_entropy, *_ELEMENTWISE))


def is_binary(loss_fn: Any) -> bool:
    return loss_fn is _BINARY


def takes_logits(loss_fn: Any) -> bool:
    return loss_fn is F.cross_entropy or loss_fn is _BINARY


class NamedLoss:
    """Settles how labels are to be read, and remembers that for batches which would leave it open."""

    def __init__(self, loss_fn: Any, classes: Sequence[int]) -> None:
        """`classes` are those that the file lists for the columns of the output, if any."""
        self._loss_fn = loss_fn
        self._classes = tuple(classes) if loss_fn is F.cross_entropy or len(classes) == 2 else ()
        self._labels_are_listed: bool | None = None
        self._axis: int | None = None

    def fitted(
        self, output: Tensor, label: Tensor, dims: Sequence[int | str], features: int | None
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss for batches like this one. The file gives the output `dims`, and its `features` on that axis."""
        classes = self._classes_for(output, label)
        if self._loss_fn is not F.cross_entropy:
            if self._loss_fn is _BINARY and not classes:
                check_binary(label)
            return functools.partial(_elementwise, self._loss_fn, classes=classes)
        if output.dim() < 2 or math.prod(output.shape[1:]) == 1:
            raise InputError(
                f"cross_entropy needs a score for each class, but the model's output has shape {list(output.shape)}. "
                "For one score, use bce_with_logits."
            )
        self._axis = class_axis(output, _fitted_label(output, label), dims, self._axis or features)
        return functools.partial(_cross_entropy, axis=self._axis, classes=classes)

    def check(self, output: Tensor, label: Tensor) -> None:
        """Raises InputError if a later batch has a label that the file does not list."""
        if self._labels_are_listed and self._names_classes(output, label):
            require_listed(label, self._classes)

    def _names_classes(self, output: Tensor, label: Tensor) -> bool:
        if self._loss_fn is _BINARY:
            return output.dim() == 1 or 1 in output.shape[1:]
        return label.shape != output.shape and not label.is_floating_point()

    def _classes_for(self, output: Tensor, label: Tensor) -> tuple[int, ...]:
        """Empty if the labels count columns."""
        if not self._classes or not self._names_classes(output, label):
            return ()
        if self._labels_are_listed is None:
            self._labels_are_listed = are_listed(label, self._classes)
        self.check(output, label)
        return self._classes if self._labels_are_listed else ()


def _columns(label: Tensor, classes: tuple[int, ...]) -> Tensor:
    """Each label's place in the list. One that is not there gets the place after the last, and fails the step."""
    matches = label.unsqueeze(-1) == torch.tensor(classes, dtype=label.dtype)
    return len(classes) - (matches * torch.arange(len(classes), 0, -1)).sum(-1)


def _elementwise(loss_fn: Any, output: Tensor, label: Tensor, classes: tuple[int, ...]) -> Tensor:
    # PyTorch would broadcast [N] against [N, 1], and compare every sample with every label.
    if label.dim() == output.dim() - 1 and output.shape[-1] == 1:
        label = label.unsqueeze(-1)
    elif label.dim() == output.dim() + 1 and label.shape[-1] == 1:
        label = label.squeeze(-1)
    if label.shape != output.shape:
        raise _misfit(output, label, "the same shape")
    if classes:
        label = torch.tensor([0.0, 1.0])[_columns(label, classes)]
    loss: Tensor = loss_fn(output, label.to(output.dtype))
    return loss


def _fitted_label(output: Tensor, label: Tensor) -> Tensor:
    is_column = label.dim() == output.dim() and label.shape != output.shape and label.shape[-1] == 1
    return label.squeeze(-1) if is_column else label


def _cross_entropy(output: Tensor, label: Tensor, axis: int, classes: tuple[int, ...]) -> Tensor:
    if label.dim() == output.dim() and label.shape == output.shape:  # a probability for each class
        return F.cross_entropy(output.movedim(axis, 1), label.to(output.dtype).movedim(axis, 1))
    label = _fitted_label(output, label)
    if output.dim() > 2 and label.dim() == 1 and math.prod(output.shape[2:]) == 1:  # as a last convolution leaves it
        output = output.flatten(1)
        axis = 1
    if label.dim() == output.dim() - 1 and not label.is_floating_point():
        if classes:
            label = torch.where(label == IGNORED, label, _columns(label, classes))
        if axis == 1 and label.shape == (output.shape[0], *output.shape[2:]):
            return F.cross_entropy(output, label)
        if axis != 1 and label.shape == output.shape[:-1]:
            return F.cross_entropy(output.flatten(0, -2), label.flatten())
    raise _misfit(
        output, label, "integers in that shape without the axis of the classes, or probabilities in all of it"
    )


def _misfit(output: Tensor, label: Tensor, wanted: str) -> InputError:
    given = f"{str(label.dtype).removeprefix('torch.')} {list(label.shape)}"
    return InputError(
        f"Input 'label' is {given}. The model's output has shape {list(output.shape)}, and needs {wanted}."
    )
