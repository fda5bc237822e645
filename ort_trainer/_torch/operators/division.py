"""Rounded division, remainders and shifts as ONNX nodes.

The stock translations round the quotient to float32 first, and give a shifted uint8 a sign.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from ort_trainer._torch.operators.emitting import constant, op, without_gradient

aten = torch.ops.aten
_INT64 = ir.DataType.INT64

Division = Callable[[Any, Any], Any]


def nonzero(divisor: Any) -> Any:
    """Returns the int64 divisor, but fails the run on a zero, as PyTorch does. Dividing could kill the process."""
    return op.Mul(divisor, op.Gather(constant([1], _INT64), op.Cast(op.Equal(divisor, 0), to=_INT64)))


def _integer_fmod(a: Any, b: Any) -> Any:
    return op.Sub(a, op.Mul(op.Div(a, b), b))  # the runtime's own goes through float64


def _integer_floor(a: Any, b: Any) -> Any:
    was_rounded_up = op.Not(op.Equal(op.Mod(a, b), _integer_fmod(a, b)))
    return op.Sub(op.Div(a, b), op.Cast(was_rounded_up, to=_INT64))


def _has_other_sign(rest: Any, b: Any) -> Any:
    return op.Less(op.Mul(op.Sign(rest), b), op.CastLike(0, b))


def float_remainder(a: Any, b: Any) -> Any:
    rest = op.Mod(a, b, fmod=1)
    return op.Where(_has_other_sign(rest, b), op.Add(rest, b), rest)


def float_floor(a: Any, b: Any) -> Any:
    """Divides and rounds down by way of the exact remainder, so that 1.0 // 0.1 is 9."""
    rest = op.Mod(a, b, fmod=1)
    quotient = op.Sub(_whole_times(a, b, rest), op.CastLike(_has_other_sign(rest, b), b))
    return op.Where(op.Equal(b, op.CastLike(0, b)), op.Div(a, b), quotient)


def _whole_times(a: Any, b: Any, rest: Any) -> Any:
    return op.Round(op.Div(op.Sub(a, rest), b))


def _float_trunc(a: Any, b: Any) -> Any:
    quotient = op.Div(a, b)
    return op.Mul(op.Floor(op.Abs(quotient)), op.Sign(quotient))


def _with_zero_gradient(divide: Division) -> Division:
    """Gives the division a gradient of zero. Zeros that went back through it would become NaN where it overflows."""

    def flat(a: Any, b: Any) -> Any:
        zeros = op.Mul(op.Add(op.Sign(a), op.Sign(b)), op.CastLike(0, a))
        return op.Add(divide(without_gradient(a), without_gradient(b)), zeros)

    return flat


def _float_fmod(a: Any, b: Any) -> Any:
    # PyTorch's slope for b comes from the rounded quotient, and Mod's from the exact one. A zero term adds the gap.
    fixed_a, fixed_b = without_gradient(a), without_gradient(b)
    exact = _whole_times(fixed_a, fixed_b, op.Mod(fixed_a, fixed_b, fmod=1))
    is_rounded_away = op.Greater(op.Abs(_float_trunc(fixed_a, fixed_b)), op.Abs(exact))
    zeros = op.Where(is_rounded_away, op.Sub(fixed_b, b), op.CastLike(0, b))
    return op.Add(op.Mod(a, b, fmod=1), op.Mul(zeros, op.Mul(op.Sign(fixed_a), op.Sign(fixed_b))))


def _by_type(of_integers: Division, of_floats: Division) -> Division:
    def translate(a: Any, b: Any) -> Any:
        dtype: Any = (a if isinstance(a, ir.Value) else b).dtype
        a, b = (x if isinstance(x, ir.Value) else constant(x, dtype) for x in (a, b))
        if dtype.is_floating_point():
            return of_floats(a, b)
        # Older runtimes and GPUs cannot divide narrow integers.
        return op.Cast(of_integers(op.Cast(a, to=_INT64), nonzero(op.Cast(b, to=_INT64))), to=dtype)

    return translate


_floor_divide = _by_type(_integer_floor, _with_zero_gradient(float_floor))
_trunc_divide = _by_type(op.Div, _with_zero_gradient(_float_trunc))
_remainder = _by_type(op.Mod, float_remainder)
_fmod = _by_type(_integer_fmod, _float_fmod)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return {None: op.Div, "floor": _floor_divide, "trunc": _trunc_divide}[rounding_mode](a, b)


def _shift(x: Any, bits: Any, *, left: bool) -> Any:
    dtype: Any = (x if isinstance(x, ir.Value) else bits).dtype
    x, bits = (op.Cast(v, to=_INT64) if isinstance(v, ir.Value) else constant(v, _INT64) for v in (x, bits))
    powers = [2**count for count in range(63)] + [-(2**63)]
    leaves_some = op.And(op.GreaterOrEqual(bits, 0), op.Less(bits, 64 if left else 63))
    power = op.Gather(constant(powers, _INT64), op.Mul(bits, op.Cast(leaves_some, to=_INT64)))
    if left:
        return op.Cast(op.Where(leaves_some, op.Mul(x, power), 0), to=dtype)
    sign_bits = op.Neg(op.Cast(op.Less(x, 0), to=_INT64))
    return op.Cast(op.Where(leaves_some, _integer_floor(x, power), sign_bits), to=dtype)


def _shifts(function: Any, symbol: Any, *, left: bool) -> dict[Any, Callable[..., Any]]:
    overloads = (function.Tensor, function.Tensor_Scalar, function.Scalar_Tensor, symbol.Tensor, symbol.Scalar)
    return dict.fromkeys(overloads, lambda x, bits: _shift(x, bits, left=left))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide),
    **dict.fromkeys((aten.floor_divide.default, aten.floor_divide.Scalar), _floor_divide),
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor), _remainder),
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _fmod),
    **_shifts(aten.bitwise_left_shift, aten.__lshift__, left=True),
    **_shifts(aten.bitwise_right_shift, aten.__rshift__, left=False),
}
