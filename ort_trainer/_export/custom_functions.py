"""Traces the backward of each `torch.autograd.Function` beside its forward. The export alone would drop it."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _is_setup_context_defined, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from ort_trainer._export import markers

_sites = itertools.count()


class _Context:
    """What a Function may use of its `ctx`."""

    def __init__(self, args: tuple[Any, ...], report: Callable[[str], None]) -> None:
        self.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant_results: tuple[Tensor, ...] = ()
        self._report = report

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant_results = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._report("its autograd.Function works in place. Have it return a new tensor")

    def save_for_forward(self, *tensors: Any) -> None:
        """Only forward-mode differentiation reads these."""

    def set_materialize_grads(self, value: bool) -> None:
        """Zeros always stand in for a missing gradient."""


@contextlib.contextmanager
def traced_backward_passes(report: Callable[[str], None]) -> Iterator[None]:
    tracing_thread = threading.current_thread()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not tracing_thread:
            return super(_SingleLevelFunction, function).apply(*args, **kwargs)
        if function is CheckpointFunction:  # recomputing changes no gradient
            return args[0](*args[2:])
        return _trace(function, args, kwargs, report)

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]


def _trace(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], report: Callable[[str], None]) -> Any:
    context = _Context(args, report)
    detached = tuple(markers.cut(a) if live else a for a, live in zip(args, context.needs_input_grad, strict=True))
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):
            returned = function.forward(*detached, **kwargs)
            function.setup_context(context, detached, returned)
        else:
            returned = function.forward(context, *detached, **kwargs)
    if not torch.is_grad_enabled() or not any(context.needs_input_grad):
        return returned
    results = list(returned) if isinstance(returned, tuple) else [returned]
    varying = [
        index
        for index, result in enumerate(results)
        if isinstance(result, Tensor)
        and result.is_floating_point()
        and not any(result is constant for constant in context._constant_results)
    ]
    incoming = [torch.zeros_like(result) if isinstance(result, Tensor) else None for result in results]
    for index in varying:
        incoming[index] = markers.cotangent(results[index], next(_sites))
    with torch.no_grad():
        outgoing = function.backward(context, *incoming)
    outgoing = outgoing if isinstance(outgoing, tuple | list) else (outgoing,)
    reached = [index for index, live in enumerate(context.needs_input_grad) if live and outgoing[index] is not None]
    if varying and reached:
        attached = markers.attach(
            [results[index] for index in varying],
            [incoming[index] for index in varying],
            [args[index] for index in reached],
            [outgoing[index].to(args[index].dtype) for index in reached],
        )
        for index, result in zip(varying, attached, strict=True):
            results[index] = result
    return tuple(results) if isinstance(returned, tuple) else results[0]
