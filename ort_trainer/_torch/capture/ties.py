"""Has PyTorch rank equal values as a graph does. It promises no order for them, and has one for each device."""

from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.compat import UncompiledDispatchMode

aten = torch.ops.aten


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, ...]:
    return tuple(torch.sort(x, stable=True, dim=dim, descending=descending))


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, 0, k).contiguous() if x.dim() else part for part in _sort(x, dim, largest))


_STABLE: dict[Any, Any] = {aten.sort.default: _sort, aten.sort.stable: _sort, aten.topk.default: _top_k}


class StableRanking(UncompiledDispatchMode):
    """Of equal values, the first comes first."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _STABLE.get(func, func)(*args, **(kwargs or {}))
