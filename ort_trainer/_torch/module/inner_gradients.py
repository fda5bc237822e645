"""Refuses to show the gradient of an output that another output is computed from.

Autograd knows only the part of it that comes from outside the module. The part through the other output stays inside
our backward pass: the weights get it, but a hook, `retain_grad` or `autograd.grad` would miss it.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ort_trainer._base.errors import BackwardError
from ort_trainer._torch.compat import gradient_hooks, tree_leaves, uncompiled, write_count


def watch_outputs(outputs: Sequence[Tensor], feeders: Mapping[int, Sequence[int]]) -> None:
    """`feeders` has the outputs that each is computed from, by position. The last to be computed comes first."""
    watched: dict[int, _Output] = {}
    # Hooks run in this order, so that ours raises before a user's is called without a gradient.
    for position in dict.fromkeys([*feeders, *(feeder for earlier in feeders.values() for feeder in earlier)]):
        hook = functools.partial(_refuse_if_observed, watched, feeders.get(position, ()))
        watched[position] = _Output(outputs[position], outputs[position].register_hook(unserializable_hook(hook)).id)


class _Output:
    """It keeps neither the tensor nor its graph alive."""

    def __init__(self, tensor: Tensor, own_hook: int) -> None:
        self._tensor = weakref.ref(tensor)
        self._writes = write_count(tensor)
        self._hooks = weakref.ref(gradient_hooks(tensor))  # autograd has these even when the tensor is gone
        self._own_hook = own_hook

    def is_observed(self, asked_for: Sequence[object]) -> bool:
        if any(key != self._own_hook for key in self._hooks() or ()):
            return True
        tensor = self._tensor()
        if tensor is None or write_count(tensor) != self._writes:  # after an edit, it is another value
            return False
        return tensor.retains_grad or any(tensor is other for other in asked_for)


@uncompiled
def _refuse_if_observed(watched: Mapping[int, _Output], feeders: Sequence[int], gradient: Tensor | None) -> None:
    if gradient is None or not feeders:
        return
    asked_for = _inputs_of_autograd_grad()
    if any(watched[position].is_observed(asked_for) for position in feeders):
        raise BackwardError(
            "A hook, retain_grad or autograd.grad asks for the gradient of a tensor from which the module has also "
            "computed another output. That part of the gradient stays inside ONNX Runtime. Call the original, "
            "`model.module`, for this, or wrap the layers before and after that tensor apart."
        )


def _inputs_of_autograd_grad() -> list[object]:
    """Autograd does not tell which gradients it captures. On a GPU, its caller is even on another thread."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return tree_leaves([frame.f_locals["inputs"] for frame in frames if frame.f_code is torch.autograd.grad.__code__])
