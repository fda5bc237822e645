"""Tells what the labels of a named loss mean, and refuses those that could mean two things."""

import reprlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ort_trainer._base.errors import InputError
from ort_trainer._base.validation import warn

IGNORED = -100  # PyTorch's label for a place without a loss
_ROUNDING = 1e-3  # of labels that are mixed or smoothed


def are_listed(label: Tensor, classes: Sequence[int]) -> bool:
    """True if the labels are among the file's classes, and False if they can only be numbers of columns."""
    if _first_unlisted(label, classes) is None:
        return True
    if not ((label == IGNORED) | ((label >= 0) & (label <= len(classes) - 1))).all():
        require_listed(label, classes)
    return False


def require_listed(label: Tensor, classes: Sequence[int]) -> None:
    if (stranger := _first_unlisted(label, classes)) is not None:
        raise InputError(
            f"Input 'label' has {stranger:g}, but the file lists the classes {reprlib.repr(list(classes))}. "
            "Give each label as one of those, not as the number of its column."
        )


def _first_unlisted(label: Tensor, classes: Sequence[int]) -> float | None:
    strangers = label[~torch.isin(label, torch.tensor([*classes, IGNORED]))]
    return strangers[0].item() if len(strangers) else None


def check_binary(label: Tensor) -> None:
    if len(strangers := label[(label - 0.5).abs() > 0.5 + _ROUNDING]):
        raise InputError(
            f"Input 'label' has {strangers[0].item():g}, but bce_with_logits takes labels from 0 to 1. "
            "Give one class as 0 and the other as 1."
        )


def class_axis(output: Tensor, label: Tensor, dims: Sequence[int | str], likely: int | None) -> int:
    """The axis of the classes, by the label. Where that fits several, it is `likely`, or the one of a fixed size."""
    last = output.dim() - 1
    fixed = [axis for axis in range(1, last + 1) if isinstance(dims[axis], int) or axis == likely]
    if label.shape == output.shape:
        axes = _axes_of_probabilities(label)
    else:
        axes = [axis for axis in {1, last} if label.shape == output.shape[:axis] + output.shape[axis + 1 :]]
        if 1 not in fixed and last in fixed:  # a label for each class is a mistake, however well it fits a length
            return last
    if len(axes) <= 1:
        return axes[0] if axes else 1  # the loss describes a label that fits nowhere
    if likely in axes:
        return likely
    if len(candidates := [axis for axis in axes if axis in fixed]) == 1:
        return candidates[0]
    raise InputError(
        f"The model's output has shape {list(output.shape)}, and neither the file nor the label tells whether the "
        f"classes are on axis {' or '.join(map(str, sorted(axes)))}. Give the label as one-hot floats of that shape, "
        "or pass a function as loss_fn, such as lambda y, label: F.cross_entropy(y.movedim(-1, 1), label)."
    )


def _axes_of_probabilities(label: Tensor) -> list[int]:
    """Those along which the label sums to 1, or else to 1 and at padded places to 0, or else all."""
    sums = {axis: label.float().sum(axis) for axis in range(1, label.dim()) if label.shape[axis] > 1}
    is_one = {axis: (total - 1).abs() < 1e-2 for axis, total in sums.items()}
    whole = [axis for axis in sums if is_one[axis].all()]
    padded = [axis for axis in sums if (is_one[axis] | (sums[axis] == 0)).all()]
    if not whole and not padded:
        warn(
            "The label has the shape of the output, so cross_entropy takes it for probabilities, but it does not sum "
            "to 1. For several classes at once, use bce_with_logits."
        )
    return whole or padded or list(sums)
