"""PyTorch's and Python's rules for the types of operands, where the stock exporter has others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# A higher power of any integer but 0, 1 and -1 has overflowed many times over.
_EXPONENT_BITS = 16


def as_tensor(x: Any, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)


def on_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gives a function of one or two operands their common type, which for integers is the default floating one."""

    @functools.wraps(function)
    def call(*operands: Any) -> Tensor:
        dtype = torch.result_type(operands[0], operands[-1])
        if not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        return function(*(as_tensor(x, dtype) for x in operands))

    return call


def _power(base: Any, exponent: Any) -> Any:
    # In ONNX, the result has the type of the base.
    dtype = torch.result_type(base, exponent)
    if not dtype.is_floating_point:
        return _whole_power(as_tensor(base, torch.int64), as_tensor(exponent, torch.int64)).to(dtype)
    if all(isinstance(x, Tensor) and x.dtype == dtype for x in (base, exponent)):
        return NotImplemented
    return aten.pow.Tensor_Tensor(as_tensor(base, dtype), as_tensor(exponent, dtype))


def _whole_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Raises integers to a power by squaring. The runtime would go through float64, which drops the low digits."""
    result = torch.ones_like(exponent)
    square = base
    for bit in range(_EXPONENT_BITS):
        result = torch.where(exponent // 2**bit % 2 == 1, result * square, result)
        square = square * square
    vanishes = ((exponent < 0) & (base.abs() != 1)) | ((exponent >= 64) & (base % 2 == 0))
    return result.masked_fill(vanishes, 0)


def _power_of_tensor(base: Tensor, exponent: Any) -> Any:
    if not isinstance(exponent, int | float):
        return _power(base, exponent)
    if exponent in (0.5, -0.5):  # as PyTorch does, which differs at -inf and -0.0
        return base.sqrt() if exponent > 0 else base.rsqrt()
    if base.is_floating_point() or not isinstance(exponent, int) or exponent < 2:
        return NotImplemented
    # As in _whole_power, with the bits known now.
    half = base if exponent < 4 else base ** (exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    types = {x.dtype for x in tensors}
    if len(types) == 1:
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, types)
    return torch.stack([x.to(dtype) for x in tensors], dim)


def _where(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    """The runtime has no Where that chooses between booleans."""
    if torch.result_type(if_true, if_false) != torch.bool:
        return NotImplemented
    return (condition & as_tensor(if_true, torch.bool)) | (~condition & as_tensor(if_false, torch.bool))


def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    return _where(mask, as_tensor(value, torch.bool), x) if x.dtype == torch.bool else NotImplemented


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill.Tensor: _masked_fill,
    aten.where.self: _where,
    aten.pow.Scalar: _power,
    aten.pow.Tensor_Tensor: _power,
    aten.pow.Tensor_Scalar: _power_of_tensor,
    aten.stack.default: _stack,
}
