"""PyTorch's operators on lists of tensors, such as `_foreach_lerp`, one tensor at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PREFIX = "aten::_foreach_"

# For the others, a tensor has a method of the same name and arguments.
_FOR_ONE: dict[str, Callable[..., Tensor]] = {
    "copy": torch.ops.aten.copy.default,
    "zero": torch.zeros_like,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "pow": torch.pow,
    "maximum": lambda x, other: x.maximum(other) if isinstance(other, Tensor) else x.clamp_min(other),
    "minimum": lambda x, other: x.minimum(other) if isinstance(other, Tensor) else x.clamp_max(other),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
}


def decomposition_of(operator: Any) -> Callable[..., list[Tensor]]:
    name = operator.name().removeprefix(PREFIX).partition(".")[0]
    return functools.partial(_for_each, _FOR_ONE.get(name) or getattr(Tensor, name))


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, Sequence))

    def for_one(arg: Any, index: int) -> Any:
        is_list = isinstance(arg, Sequence) or (isinstance(arg, Tensor) and arg.dim() == 1)
        return arg[index] if is_list else arg

    return [function(*(for_one(arg, index) for arg in args), **kwargs) for index in range(count)]
