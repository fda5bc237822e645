"""Computes what a tensor holds after a write to one of its views."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.tracing.symbols import is_same
from ort_trainer._torch.tracing.tensor import View

aten = torch.ops.aten


def apply(view: View, base: Tensor) -> Tensor:
    results = view.operator(base, *view.args, **view.kwargs)
    result: Tensor = results if view.position is None else results[view.position]
    return result


def written_back(view: View, base: Tensor, new: Tensor) -> Tensor:
    """Returns `base`, with `new` in the place of this view of it."""
    if view.operator in _INVERSES:
        position = () if view.position is None else (view.position,)
        return _INVERSES[view.operator](base, new, *position, *view.args)
    # Any view of the elements' own positions tells which ones it sees.
    positions = apply(view, torch.arange(base.numel()).view(base.shape))
    return base.reshape(-1).index_put([positions.reshape(-1)], new.reshape(-1)).view(base.shape)


def _piece(base: Tensor, new: Tensor, position: int, lengths: Sequence[Any], axis: int = 0) -> Tensor:
    start = sum(lengths[:position])
    return base.slice_scatter(new, axis, start, start + lengths[position])


def _slice(base: Tensor, new: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    return new if is_same(new.shape[axis], base.shape[axis]) else base.slice_scatter(new, axis, start, end, step)


def _reshaped(base: Tensor, new: Tensor, *_: Any) -> Tensor:
    return new.view(base.shape)


_INVERSES: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((aten.view.default, aten.reshape.default, aten.unsqueeze.default), _reshaped),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _reshaped),
    **dict.fromkeys((aten.alias.default, aten.detach.default, aten.contiguous.default), _reshaped),
    aten.t.default: lambda base, new: new.t(),
    aten.transpose.int: lambda base, new, first, second: new.transpose(first, second),
    aten.permute.default: lambda base, new, order: new.movedim(list(range(len(order))), list(order)),
    aten.slice.Tensor: _slice,
    aten.select.int: lambda base, new, axis, index: base.select_scatter(new, axis, index),
    aten.unbind.int: lambda base, new, position, axis=0: base.select_scatter(new, axis, position),
    aten.split_with_sizes.default: _piece,
    aten.view.dtype: lambda base, new, dtype: new.view(base.dtype),
    aten._conj.default: lambda base, new: new.conj(),
    aten.view_as_real.default: lambda base, new: torch.view_as_complex(new),
    aten.view_as_complex.default: lambda base, new: torch.view_as_real(new),
}
