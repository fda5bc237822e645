"""Runs `torch.cond` and `torch.while_loop` as the Python that they stand for, while a build runs the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    while cond_fn(*carried_inputs):
        carried_inputs = body_fn(*carried_inputs)
    return carried_inputs


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    """Swaps the functions' code, which also reaches a model that has imported them by name."""
    with contextlib.ExitStack() as stack:
        for function, plain in ((torch.cond, _cond), (torch.while_loop, _while_loop)):
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = plain.__code__
        yield
