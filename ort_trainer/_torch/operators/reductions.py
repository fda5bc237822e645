"""Reductions and running sums in terms of simpler operators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ort_trainer._torch.operators.emitting import constant, op, without_gradient

aten = torch.ops.aten

# How many elements each pass of logcumsumexp joins.
_SCAN_WIDTH = 32


def _variance(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False, root: bool = False
) -> Tensor:
    axes = list(dim or range(x.dim()))
    count = math.prod(x.shape[axis] for axis in axes)
    divisor = (torch.scalar_tensor(count, dtype=x.dtype) - (1 if correction is None else correction)).relu()
    centered = x - x.mean(axes, keepdim=True)
    if root:  # as a norm, whose gradient at zero is 0 and not NaN
        return torch.linalg.vector_norm(centered, 2, axes, keepdim) / divisor.sqrt()
    return (centered * centered).sum(axes, keepdim) / divisor


def _over_all_axes_by_default(operator: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if x.dim() == 0:
        return x.clone()
    return NotImplemented if dim else operator(x, list(range(x.dim())), keepdim)


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not dim or not x.dim():  # here the stock translation would forget keepdim
        return aten.linalg_vector_norm(x.reshape(-1), ord, [0], dtype=dtype).view([1] * x.dim() * keepdim)
    if ord in (0, 1, 2) or math.isinf(ord):
        return NotImplemented
    # Zeros are kept out of both powers, whose slopes there are infinite. PyTorch's gradient is 0.
    size = x.to(dtype or x.dtype).abs()
    powers = torch.where(size == 0, 0.0 if ord > 0 else math.inf, size.masked_fill(size == 0, 1) ** ord)
    total = powers.sum(dim, keepdim)
    is_zero = (total == 0) if ord > 0 else total.isinf()
    return (total.masked_fill(is_zero, 1) ** (1 / ord)).masked_fill(is_zero, 0)


def _with_mean(statistic: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        return statistic(x, dim, correction=correction, keepdim=keepdim), x.mean(list(dim or range(x.dim())), keepdim)

    return both


def _cumulative_sum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if (dtype or x.dtype) != torch.float32:
        return NotImplemented
    return x.float().double().cumsum(dim).float()  # as PyTorch adds; in float32 the errors would pile up


def _log_cumulative_sum_exp(x: Tensor, dim: int) -> Tensor:
    """Joins ever longer runs, each relative to its own maximum. One maximum for all would underflow the early sums."""
    if x.dim() == 0:
        return x.clone()
    x = x.transpose(dim, -1)
    length = x.shape[-1]
    reach = 1
    while reach <= _SCAN_WIDTH or reach < length:
        places = torch.arange(1, length + 1).unsqueeze(1) - torch.arange(_SCAN_WIDTH) * reach
        runs = F.pad(x, (1, 0), value=-math.inf)[..., places.clamp(min=0)]
        is_void = (runs == -math.inf).all(-1, keepdim=True)  # whose gradient would be NaN
        x = runs.masked_fill(is_void, 0).logsumexp(-1).masked_fill(is_void.squeeze(-1), -math.inf)
        reach *= _SCAN_WIDTH
    return x.transpose(dim, -1)


def _log_sum_exp(x: Any, dim: Sequence[int], keepdim: bool = False) -> Any:
    """Subtracts the maximum first. Where a row begins with -inf, the runtime subtracts no negative one."""
    if len(x.shape) == 0:
        return op.Identity(x)
    axes = list(dim or range(len(x.shape)))
    peak = op.ReduceMax(without_gradient(x), axes, keepdims=True)
    peak = op.Where(op.Less(op.Abs(peak), constant(math.inf, x.dtype)), peak, constant(0, x.dtype))
    result = op.Add(op.ReduceLogSumExp(op.Sub(x, peak), axes, keepdims=True), peak)
    return result if keepdim else op.Squeeze(result, axes)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {aten.logsumexp.default: _log_sum_exp}

_deviation = functools.partial(_variance, root=True)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.linalg_vector_norm.default: _vector_norm,
    aten.amax.default: functools.partial(_over_all_axes_by_default, aten.amax.default),
    aten.amin.default: functools.partial(_over_all_axes_by_default, aten.amin.default),
    aten.var.correction: _variance,
    aten.std.correction: _deviation,
    aten.var_mean.correction: _with_mean(_variance),
    aten.std_mean.correction: _with_mean(_deviation),
    aten.cumsum.default: _cumulative_sum,
    aten.logcumsumexp.default: _log_cumulative_sum_exp,
}
