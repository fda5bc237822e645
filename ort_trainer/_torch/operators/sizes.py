"""Python's arithmetic on sizes as ONNX nodes: division rounds down, and fractions are float64."""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from ort_trainer._graph import is_floating
from ort_trainer._torch.operators import division
from ort_trainer._torch.operators.exporter import constant, op

_INT64, _DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE


def is_fraction(x: Any) -> bool:
    return is_floating(x) if isinstance(x, ir.Value) else isinstance(x, float)


def as_type(x: Any, dtype: ir.DataType) -> Any:
    """Returns a number as a value of this type, whether it is known now or only at run time."""
    if not isinstance(x, ir.Value):
        return constant(x, dtype)
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _binary(of_integers: Callable[..., Any], of_fractions: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def translate(a: Any, b: Any) -> Any:
        if is_fraction(a) or is_fraction(b):
            return (of_fractions or of_integers)(as_type(a, _DOUBLE), as_type(b, _DOUBLE))
        return of_integers(as_type(a, _INT64), as_type(b, _INT64))

    return translate


def _modulo(a: Any, b: Any) -> Any:
    return op.Mod(a, division.nonzero(b))


def _floor_divide(a: Any, b: Any) -> Any:
    b = division.nonzero(b)
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _to_integer(rounding: Callable[..., Any]) -> Callable[..., Any]:
    def translate(x: Any, digits: int | None = None) -> Any:
        if digits is not None:
            raise NotImplementedError("round() to a number of digits is not built for numbers that change")
        return op.Cast(rounding(x) if is_fraction(x) else x, to=_INT64)

    return translate


def _item(x: Any) -> Any:
    number = op.Reshape(x, constant([], _INT64))
    if x.dtype == ir.DataType.BOOL:
        return number
    return op.Cast(number, to=_DOUBLE if is_fraction(x) else _INT64)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    operator.add: _binary(op.Add),
    operator.sub: _binary(op.Sub),
    operator.mul: _binary(op.Mul),
    operator.pow: _binary(op.Pow),
    operator.mod: _binary(_modulo, division.float_remainder),
    operator.floordiv: _binary(_floor_divide, division.float_floor),
    operator.truediv: lambda a, b: op.Div(as_type(a, _DOUBLE), as_type(b, _DOUBLE)),
    operator.lshift: _binary(lambda a, bits: op.Mul(a, op.Pow(constant(2, _INT64), bits))),
    operator.rshift: _binary(lambda a, bits: _floor_divide(a, op.Pow(constant(2, _INT64), bits))),
    operator.eq: _binary(op.Equal),
    operator.ne: _binary(lambda a, b: op.Not(op.Equal(a, b))),
    operator.lt: _binary(op.Less),
    operator.le: _binary(op.LessOrEqual),
    operator.gt: _binary(op.Greater),
    operator.ge: _binary(op.GreaterOrEqual),
    math.ceil: _to_integer(op.Ceil),
    math.floor: _to_integer(op.Floor),
    math.trunc: _to_integer(op.Identity),
    round: _to_integer(op.Round),
    torch.sym_max: _binary(op.Max),
    torch.sym_min: _binary(op.Min),
    torch.sym_float: lambda x: op.Cast(x, to=_DOUBLE),
    torch.sym_sqrt: lambda x: op.Sqrt(as_type(x, _DOUBLE)),
    torch.ops.aten._local_scalar_dense.default: _item,
}
