"""Chooses, for each operator, whether it is recorded whole or in terms of simpler ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators import complex_numbers, doubles, fourier, grouped, lists, spectrograms, stock
from ort_trainer._torch.operators.decompositions import DECOMPOSITIONS, PREFER_DECOMPOSITION
from ort_trainer._torch.operators.translations import TRANSLATIONS
from ort_trainer._torch.tracing.shapes import product
from ort_trainer._torch.tracing.symbols import is_one

aten = torch.ops.aten


@functools.cache
def decompositions_of(operator: Any) -> list[Callable[..., Any]]:
    """Returns the decompositions to try in turn. If all return NotImplemented, the operator is recorded."""
    if operator in fourier.DECOMPOSITIONS or operator in spectrograms.DECOMPOSITIONS:  # they take any numbers
        return [DECOMPOSITIONS[operator]]
    return [functools.partial(complex_numbers.decompose, operator), *_for_real_numbers(operator)]


def _for_real_numbers(operator: Any) -> list[Callable[..., Any]]:
    if operator in _SQUEEZES:
        return [_squeeze]
    if operator.name() in grouped.DECOMPOSITIONS_BY_NAME:
        return [grouped.DECOMPOSITIONS_BY_NAME[operator.name()]]
    if operator.name().startswith(lists.PREFIX):
        return [lists.decomposition_of(operator)]
    ours = [table[operator] for table in (doubles.DECOMPOSITIONS, DECOMPOSITIONS) if operator in table]
    return ours if operator in TRANSLATIONS else [*ours, functools.partial(_unless_translated, operator)]


def _unless_translated(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    decomposition = _pytorch_decomposition(operator)
    return NotImplemented if decomposition is None else decomposition(*args, **kwargs)


@functools.cache
def _pytorch_decomposition(operator: Any) -> Callable[..., Any] | None:
    if operator not in PREFER_DECOMPOSITION and stock.has_translation(operator):
        return None
    decomposition: Callable[..., Any] | None = compat.decomposition_table.get(operator)
    return operator.decompose if compat.is_composite(operator) else decomposition


def parts_of(operator: Any) -> Callable[..., Any]:
    """Returns a composite operator in terms of others that share memory as it does."""
    function: Callable[..., Any] = _OWN_PARTS.get(operator, operator.decompose)
    return function


def _flatten(x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    if x.dim() == 0:
        return x.reshape(1)
    first, last = first % x.dim(), last % x.dim() + 1
    return x if last == first + 1 else x.reshape(*x.shape[:first], product(x.shape[first:last]), *x.shape[last:])


def _squeeze(x: Tensor, axes: int | Sequence[int] | None = None) -> Any:
    """Drops one axis at a time, and only one that is known to have size 1."""
    if isinstance(axes, int):
        return NotImplemented if x.dim() and is_one(x.shape[axes]) else x
    for axis in sorted(
        {axis % x.dim() for axis in (range(x.dim()) if axes is None else axes) if x.dim()}, reverse=True
    ):
        x = x.squeeze(axis)
    return x


_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)

# PyTorch's own code for these would believe that every traced tensor is contiguous.
_WITHOUT_STRIDES: dict[Any, Callable[..., Any]] = {
    aten.flatten.using_ints: _flatten,
    aten.ravel.default: lambda x: aten.contiguous(x).view(-1),
}
_OWN_PARTS = _WITHOUT_STRIDES | complex_numbers.VIEWS
