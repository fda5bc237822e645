"""Tells what the labels of a named loss mean, and refuses those that could mean two things."""

import reprlib
from collections.abc import Sequence

import numpy as np

from ort_trainer._base.errors import InputError
from ort_trainer._base.validation import warn

IGNORED = -100  # PyTorch's label for a place without a loss
_ROUNDING = 1e-3  # of labels that are mixed or smoothed


def are_listed(label: np.ndarray, classes: Sequence[int]) -> bool:
    """Returns True if the labels are among the file's classes, and False if they can only be numbers of columns."""
    if not _unlisted(label, classes).size:
        return True
    if not ((label == IGNORED) | ((label >= 0) & (label <= len(classes) - 1))).all():
        require_listed(label, classes)
    return False


def require_listed(label: np.ndarray, classes: Sequence[int]) -> None:
    if (strangers := _unlisted(label, classes)).size:
        raise InputError(
            f"Input 'label' has {strangers[0].item():g}, but the file lists the classes {reprlib.repr(list(classes))}. "
            "Give each label as one of those, not as the number of its column."
        )


def require_binary(label: np.ndarray) -> None:
    if (strangers := label[np.abs(label - 0.5) > 0.5 + _ROUNDING]).size:
        raise InputError(
            f"Input 'label' has {strangers[0].item():g}, but bce_with_logits takes labels from 0 to 1. "
            "Give one class as 0 and the other as 1."
        )


def class_axis(shape: tuple[int, ...], label: np.ndarray, dims: Sequence[int | str], likely: int | None) -> int:
    """Returns the axis of the classes in an output of this shape, which the file gives as `dims`.

    The label decides. Where it fits several axes, the answer is `likely`, or else the one of a fixed size.
    """
    last = len(shape) - 1
    fixed = [axis for axis in range(1, last + 1) if isinstance(dims[axis], int) or axis == likely]
    if label.shape == shape:
        axes = _axes_of_probabilities(label)
    else:
        axes = [axis for axis in {1, last} if label.shape == shape[:axis] + shape[axis + 1 :]]
        if 1 not in fixed and last in fixed:  # a label for each class is a mistake, however well it fits a length
            return last
    if len(axes) <= 1:
        return axes[0] if axes else 1  # the loss describes a label that fits nowhere
    if likely in axes:
        return likely
    if len(candidates := [axis for axis in axes if axis in fixed]) == 1:
        return candidates[0]
    raise InputError(
        f"The model's output has shape {list(shape)}, and neither the file nor the label tells whether the "
        f"classes are on axis {' or '.join(map(str, sorted(axes)))}. Give the label as one-hot floats of that shape, "
        "or pass a function as loss_fn, such as lambda y, label: F.cross_entropy(y.movedim(-1, 1), label)."
    )


def _unlisted(label: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    strangers: np.ndarray = label[~np.isin(label, [*classes, IGNORED])]
    return strangers


def _axes_of_probabilities(label: np.ndarray) -> list[int]:
    """Returns the axes along which the label sums to 1, or else to 1 and at padded places to 0, or else all."""
    sums = {axis: label.sum(axis, np.float64) for axis in range(1, label.ndim) if label.shape[axis] > 1}
    is_one = {axis: np.abs(total - 1) < 1e-2 for axis, total in sums.items()}
    whole = [axis for axis in sums if is_one[axis].all()]
    padded = [axis for axis in sums if (is_one[axis] | (sums[axis] == 0)).all()]
    if not whole and not padded:
        warn(
            "The label has the shape of the output, so cross_entropy takes it for probabilities, but it does not sum "
            "to 1. For several classes at once, use bce_with_logits."
        )
    return whole or padded or list(sums)
