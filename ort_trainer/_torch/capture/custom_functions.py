"""Traces the backward of each `torch.autograd.Function` beside its forward. The trace alone would drop it."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ort_trainer._torch.compat import redirect_custom_functions, setup_context_of, statically_known_true
from ort_trainer._torch.operators import markers


class _Context:
    """Offers what a Function may use of its `ctx`."""

    def __init__(self, args: tuple[Any, ...], report: Callable[[str], None]) -> None:
        self.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        self.saved_tensors: tuple[Any, ...] = ()
        self.input_grad_buffers = (None,) * len(args)  # so that `backward` returns every gradient
        self._constant_results: tuple[Tensor, ...] = ()
        self._report = report

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant_results = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._report("its autograd.Function works in place. Have it return a new tensor")

    def save_for_forward(self, *tensors: Any) -> None:
        """Does nothing: only forward-mode differentiation reads these."""

    def set_materialize_grads(self, value: bool) -> None:
        """Does nothing: a missing gradient is always zeros."""


def traced_backward_passes(report: Callable[[str], None], *, twice: bool) -> contextlib.AbstractContextManager[None]:
    """With `twice`, each backward can be differentiated in turn."""
    sites = itertools.count()
    depth = 0  # a backward may apply further Functions, and those in turn without end

    def apply(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        nonlocal depth
        if function is CheckpointFunction:  # recomputing changes no gradient
            return args[0](*args[2:])
        depth += 1
        try:
            return _trace(function, *_by_position(function, args, kwargs), report, sites, twice and depth == 1)
        finally:
            depth -= 1

    return redirect_custom_functions(apply)


def _by_position(
    function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Puts the arguments in the order of the gradients that `backward` returns."""
    if setup_context_of(function):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs
    if kwargs:
        bound = inspect.signature(function.forward).bind("context", *args, **kwargs)
        return bound.args[1:], bound.kwargs
    return args, kwargs


def _backward(function: Any, context: _Context, incoming: list[Tensor | None]) -> Any:
    has_vjp = function.vjp is not torch.autograd.Function.vjp  # another name for `backward`
    backward = function.vjp if has_vjp else function.backward
    if getattr(function, "boxed_grads_call", False):
        return backward(context, list(incoming))
    return backward(context, *incoming)


def _trace(
    function: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    report: Callable[[str], None],
    sites: Iterator[int],
    twice: bool,
) -> Any:
    """Runs the Function's forward, then its backward on markers for the incoming gradients, and ties the two."""
    context = _Context(args, report)
    detached = tuple(a.detach().clone() if need else a for a, need in zip(args, context.needs_input_grad, strict=True))
    with torch.no_grad():
        if setup_context := setup_context_of(function):
            returned = function.forward(*detached, **kwargs)
            setup_context(context, detached, returned)
        else:
            returned = function.forward(context, *detached, **kwargs)
    if not torch.is_grad_enabled() or not any(context.needs_input_grad):
        return returned
    results = list(returned) if isinstance(returned, tuple) else [returned]
    differentiable = [
        index
        for index, result in enumerate(results)
        if isinstance(result, Tensor)
        and (result.is_floating_point() or result.is_complex())
        and not any(result is constant for constant in context._constant_results)
    ]
    if all(statically_known_true(results[index].numel() == 0) for index in differentiable):
        return returned  # `checkpoint` in PyTorch 2.11 uses such a Function, whose backward raises
    own = list(results)
    for index in differentiable:
        results[index] = results[index].clone()  # the backward may edit what it has saved
    with torch.no_grad():
        results = _with_backward(function, context, args, results, differentiable, sites)
    if twice:  # PyTorch then runs the backward with gradients, on the real arguments and results
        real = {
            id(saved): x for saved, x in zip((*own, *detached), (*results, *args), strict=True) if saved is not None
        }
        context.saved_tensors = tuple(real.get(id(saved), saved) for saved in context.saved_tensors)
        results = _with_backward(function, context, args, results, differentiable, sites)
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _with_backward(
    function: Any,
    context: _Context,
    args: tuple[Any, ...],
    results: list[Any],
    differentiable: list[int],
    sites: Iterator[int],
) -> list[Any]:
    """Returns the results, tied to the backward. That is traced in the present grad mode."""
    incoming = [torch.zeros_like(result) if isinstance(result, Tensor) else None for result in results]
    placeholders = [markers.cotangent(results[index], next(sites)) for index in differentiable]
    for index, placeholder in zip(differentiable, placeholders, strict=True):
        # With gradients, the placeholder has to pass for a tensor that has one.
        incoming[index] = (
            torch.where(torch.tensor(True), placeholder, results[index]) if torch.is_grad_enabled() else placeholder
        )
    outgoing = _backward(function, context, incoming)
    outgoing = outgoing if isinstance(outgoing, tuple | list) else (outgoing,)
    reached = [index for index, need in enumerate(context.needs_input_grad) if need and outgoing[index] is not None]
    if not reached:
        return results
    with torch.enable_grad():
        attached = markers.attach(
            [results[index] for index in differentiable],
            placeholders,
            [args[index] for index in reached],
            [outgoing[index].to(args[index].dtype) for index in reached],
        )
    by_index = dict(zip(differentiable, attached, strict=True))
    return [by_index.get(index, result) for index, result in enumerate(results)]
