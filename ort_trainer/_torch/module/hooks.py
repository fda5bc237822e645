"""Keeps a weight's hooks from running when only an unused output reaches it.

In PyTorch's own graph, the backward pass would never come to that weight. Ours is one node for all outputs, so autograd
does come there, and calls the hooks without a gradient.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ort_trainer._torch.compat import accumulation_hooks, gradient_hooks


def skip_hooks_unless_reached(weight: Tensor) -> None:
    """Acts the next time that autograd comes to the weight. Another part of the graph may still give it a gradient."""
    tables = [hooks for hooks in (gradient_hooks(weight), accumulation_hooks(weight)) if hooks]
    if not tables or any(isinstance(hook, _Once) for hooks in tables for hook in hooks.values()):
        return
    is_reached = True

    def note(gradient: Tensor | None) -> None:
        nonlocal is_reached
        is_reached = gradient is not None
        handle.remove()

    for hooks in tables:
        hooks.update({key: _Once(hooks, key, lambda: is_reached) for key in hooks})
    handle = weight.register_hook(note)  # it runs after the other gradient hooks, and before the accumulation


class _Once:
    """Takes a hook's place for one call."""

    def __init__(self, hooks: dict[int, Any], key: int, is_reached: Callable[[], bool]) -> None:
        self._hooks = hooks
        self._key = key
        self._hook = hooks[key]
        self._is_reached = is_reached

    def __call__(self, tensor: Tensor | None) -> Any:
        if self._key in self._hooks:
            self._hooks[self._key] = self._hook
        return self._hook(tensor) if tensor is not None and self._is_reached() else None
