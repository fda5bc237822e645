"""`clamp`, with the gradient that the installed PyTorch gives at a bound.

Up to PyTorch 2.13, the input gets all of it, as the gradient rule for Clip has it. Since 2.14, a bound that is a
number passes none, and one that is a tensor takes half.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._torch.operators.emitting import constant, op, without_gradient
from ort_trainer._torch.operators.promotion import as_tensor
from ort_trainer._torch.operators.stock import stock_translation
from ort_trainer._torch.releases import installed_release

aten = torch.ops.aten


def _flat_at_bounds(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low = -math.inf if min is None else min
    high = math.inf if max is None else max
    if x.dtype == torch.float32 and all(isinstance(bound, int | float) for bound in (low, high)) and low < high:
        clamped: Tensor = aten.hardtanh(x, low, high)
        return clamped
    if min is not None:
        x = torch.where(x <= low, as_tensor(low, x.dtype), x)
    if max is not None:
        x = torch.where(x >= high, as_tensor(high, x.dtype), x)
    return x


def _between_numbers(x: Tensor, min: Any = None, max: Any = None) -> Any:
    return _flat_at_bounds(x, min, max) if x.is_floating_point() else NotImplemented


def _between_tensors(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    y = x if min is None else torch.maximum(x, min)
    y = y if max is None else torch.minimum(y, max)
    if min is None or max is None:
        return y
    # Bounds that meet share nothing.
    meet = min == max
    clipped = torch.where(x < min, min, torch.where(x > max, max, x))
    return torch.where(meet, clipped, y)


class _FlatClamps(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.clamp, torch.clamp_min, Tensor.clamp, Tensor.clamp_min) and args[0].is_floating_point():
            function = _flat_at_bounds
        return function(*args, **(kwargs or {}))


def with_flat_clamps(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the clamps in one of PyTorch's decompositions pass no gradient at a bound, as its kernel never does."""

    @functools.wraps(decomposition)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _FlatClamps():
            return decomposition(*args, **kwargs)

    return call


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    if not x.dtype.is_floating_point():
        return stock_translation(aten.clamp.default)(x, min, max)
    # For a missing bound the runtime takes the largest finite number, which would hide an infinity.
    low = -math.inf if min is None else min
    high = math.inf if max is None else max
    bounds = [constant(b, x.dtype) if isinstance(b, int | float) else op.CastLike(b, x) for b in (low, high)]
    return op.Clip(x, *bounds)


def _is_nan(x: Any) -> Any:
    return op.Not(op.Equal(x, x))  # IsNaN takes no integers


def _clip_by_tensors(x: Any, min: Any = None, max: Any = None) -> Any:
    # The stock translation takes Max and Min, which would halve the gradient at a bound.
    low, high = min, max
    bounds = [bound for bound in (low, high) if bound is not None]
    if all(len(bound.shape) == 0 for bound in bounds):
        # Clip would ignore a bound that is NaN.
        nans = [op.Where(_is_nan(bound), without_gradient(bound), constant(0, x.dtype)) for bound in bounds]
        return op.Add(_clip(x, low, high), functools.reduce(op.Add, nans))
    if low is not None:
        raised = low if high is None else op.Where(op.Less(low, high), low, without_gradient(low))
        x = op.Where(op.Or(op.Less(x, low), _is_nan(low)), raised, x)
    return x if high is None else op.Where(op.Or(op.Greater(x, high), _is_nan(high)), high, x)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {aten.clamp.default: _clip, aten.clamp.Tensor: _clip_by_tensors}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.clamp_min.default: lambda x, bound: x.clamp(min=bound),
    aten.clamp_min.Tensor: lambda x, bound: x.clamp(min=bound),
    aten.clamp_max.default: lambda x, bound: x.clamp(max=bound),
    aten.clamp_max.Tensor: lambda x, bound: x.clamp(max=bound),
    aten.relu6.default: lambda x: aten.hardtanh(x, 0, 6),
}
if installed_release() >= (2, 14):
    DECOMPOSITIONS |= {aten.clamp.default: _between_numbers, aten.clamp.Tensor: _between_tensors}
