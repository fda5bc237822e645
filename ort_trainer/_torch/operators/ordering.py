"""Running products and extremes, the elements at a rank, and searches in sorted rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.probing import probe
from ort_trainer._torch.operators.promotion import as_tensor

aten = torch.ops.aten

# A scan along an axis that varies has passes for at least this length, or for four times the example's.
_LEAST_REACH = 256
_ANY_REACH = 2**32  # where the length depends on data, and no guard could test it


def _reaches(length: Any) -> list[int]:
    """Returns the distances at which a scan's passes join elements. A longer axis than they cover causes a build."""
    if not isinstance(length, int):
        limit = _ANY_REACH if length.node.hint is None else max(_LEAST_REACH, 4 * length.node.hint)
        compat.assume(length <= limit)
        length = limit
    return [2**power for power in range(max(length - 1, 0).bit_length())]


def _delayed(x: Tensor, steps: int, filler: float) -> Tensor:
    length = x.shape[-1]
    return F.pad(x, (torch.sym_min(steps, length), 0), value=filler).narrow(-1, 0, length)


def _along_last_axis(function: Callable[..., Sequence[Tensor]], x: Tensor, dim: int) -> list[Tensor]:
    """Applies a function that keeps the axis. A scalar counts as a vector."""
    if x.dim() == 0:
        return [result.squeeze(0) for result in function(x.unsqueeze(0))]
    return [result.transpose(dim, -1) for result in function(x.transpose(dim, -1))]


def cumulative_product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    def scan(row: Tensor) -> list[Tensor]:
        for reach in _reaches(row.shape[-1]):
            row = row * _delayed(row, reach, 1)
        return [row]

    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    wide = x.to(dtype).to(torch.float64 if dtype.is_floating_point else dtype)  # as PyTorch multiplies
    return _along_last_axis(scan, wide, dim)[0].to(dtype)


def _keys(x: Tensor, sign: int = 1) -> Tensor:
    """Returns numbers in the order of the elements, or the opposite one. NaN comes last in both."""
    if not x.is_floating_point():
        return x.long() if sign > 0 else -1 - x.long()
    largest = torch.finfo(torch.float64).max
    return (markers.stop(x).double() * sign).clamp(-largest, largest).masked_fill(x.isnan(), math.inf)


def _cumulative_extreme(sign: int, x: Tensor, dim: int) -> list[Tensor]:
    def scan(row: Tensor) -> list[Tensor]:
        keys = _keys(row, sign)
        own = torch.arange(row.shape[-1])
        places = own.expand(row.shape)
        for reach in _reaches(row.shape[-1]):
            earlier = places.index_select(-1, (own - reach).clamp(min=0))
            places = torch.where(keys.gather(-1, earlier) > keys.gather(-1, places), earlier, places)  # the last wins
        return [row.gather(-1, places), places]

    return _along_last_axis(scan, x, dim)


def _picked(choose: Callable[[Tensor], Tensor], x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    """`choose` gives the position of one element in each row."""

    def pick(rows: Tensor) -> list[Tensor]:
        places = choose(rows)
        return [rows.gather(-1, places), places]

    results = _along_last_axis(pick, x, dim)
    return results if keepdim or x.dim() == 0 else [result.squeeze(dim) for result in results]


def _kth(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _picked(lambda rows: _keys(rows).argsort(-1).narrow(-1, k - 1, 1), x, dim, keepdim)


def _middle(rows: Tensor, *, skips_nan: bool) -> Tensor:
    length = rows.shape[-1]
    numbers = (rows == rows).sum(-1, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    return _keys(rows).argsort(-1).gather(-1, middle if skips_nan else torch.where(numbers < length, numbers, middle))


def _median_of_all(x: Tensor, *, skips_nan: bool) -> Tensor:
    median, _ = _picked(functools.partial(_middle, skips_nan=skips_nan), x.flatten())
    if not x.requires_grad:
        return median
    shared = x.masked_fill(x != median, -math.inf).amax()  # equal elements share the gradient
    return torch.where(median.isnan(), median, shared)


def _commonest(rows: Tensor) -> Tensor:
    """Finds the last of the least value among those that occur most often."""
    keys, order = _keys(rows).sort(-1)
    previous = keys.index_select(-1, (torch.arange(rows.shape[-1]) - 1).clamp(min=0))
    runs = (keys != previous).cumsum(-1)
    longest = torch.zeros_like(runs).scatter_add(-1, runs, torch.ones_like(runs)).double().argmax(-1, keepdim=True)
    return order.gather(-1, (runs <= longest).sum(-1, keepdim=True) - 1)


def _search(
    rows: Tensor, sought: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    """Bisects: it finds the binary digits of each count, from the highest."""
    dtype = torch.result_type(rows, sought)
    sought = as_tensor(sought, dtype)
    rows = rows.to(dtype) if sorter is None else rows.to(dtype).gather(-1, sorter)
    keys = _keys(sought.reshape(sought.numel()) if rows.dim() == 1 else sought)
    length = rows.shape[-1]
    bounds = F.pad(_keys(rows), (1, 0))  # so that each count is the position of the last element that it covers
    counts = torch.zeros_like(keys, dtype=torch.int64)
    for reach in reversed(_reaches(length + 1)):
        more = (counts + reach).clamp(max=length)
        last = bounds.gather(-1, more)
        counts = torch.where(last <= keys if right or side == "right" else last < keys, more, counts)
    return counts.view(sought.shape).to(torch.int32 if out_int32 else torch.int64)


@probe
def _equal_numbers_share_a_gradient() -> bool:
    """Tells whether they do in `fmax`, as in PyTorch 2.16. In 2.13, the first gets it all."""
    one = torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True)
    return bool(torch.autograd.grad(torch.fmax(one, one.detach()), one)[0] != 1)


def _extreme_number(is_ahead: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    extreme = torch.where(is_ahead(a, b) | (b != b), a, b)
    if not extreme.is_floating_point() or not _equal_numbers_share_a_gradient():
        return extreme
    return torch.where(a == b, torch.maximum(a, b), extreme)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.cumprod.default: cumulative_product,
    aten.cummax.default: functools.partial(_cumulative_extreme, 1),
    aten.cummin.default: functools.partial(_cumulative_extreme, -1),
    aten.kthvalue.default: _kth,
    aten.median.dim: functools.partial(_picked, functools.partial(_middle, skips_nan=False)),
    aten.nanmedian.dim: functools.partial(_picked, functools.partial(_middle, skips_nan=True)),
    aten.median.default: functools.partial(_median_of_all, skips_nan=False),
    aten.nanmedian.default: functools.partial(_median_of_all, skips_nan=True),
    aten.mode.default: functools.partial(_picked, _commonest),
    **dict.fromkeys((aten.searchsorted.Tensor, aten.searchsorted.Scalar), _search),
    aten.fmax.default: functools.partial(_extreme_number, torch.ge),
    aten.fmin.default: functools.partial(_extreme_number, torch.le),
}
