"""Python's arithmetic on sizes as ONNX nodes: division rounds down, and fractions are float64."""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ort_trainer._graph import is_floating
from ort_trainer._torch.operators import division
from ort_trainer._torch.operators.emitting import constant, op

_BOOL, _INT64, _DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE
_MAX_DIGITS = 11  # up to which a power of ten has 26 significant bits


def is_fraction(x: Any) -> bool:
    return is_floating(x) if isinstance(x, ir.Value) else isinstance(x, float)


def as_type(x: Any, dtype: ir.DataType) -> Any:
    """Returns a number as a value of this type, whether it is known now or only at run time."""
    if not isinstance(x, ir.Value):
        return constant(x, dtype)
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _arithmetic(of_integers: Callable[..., Any], of_fractions: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def translate(*numbers: Any) -> Any:
        if any(map(is_fraction, numbers)):
            return functools.reduce(of_fractions or of_integers, (as_type(x, _DOUBLE) for x in numbers))
        return functools.reduce(of_integers, (as_type(x, _INT64) for x in numbers))

    return translate


def _modulo(a: Any, b: Any) -> Any:
    return op.Mod(a, division.nonzero(b))


def _floor_divide(a: Any, b: Any) -> Any:
    b = division.nonzero(b)
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _divide(a: Any, b: Any) -> Any:
    return op.Div(as_type(a, _DOUBLE), as_type(b, _DOUBLE))


def _of_fraction(op_type: str) -> Callable[..., Any]:
    return lambda x: getattr(op, op_type)(as_type(x, _DOUBLE))


def _rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x) if is_fraction(x) else x


def _round(x: Any, digits: int | None = None) -> Any:
    if digits is None:
        return op.Round(as_type(x, _DOUBLE)) if is_fraction(x) else x
    if not isinstance(digits, int) or not 0 <= digits <= _MAX_DIGITS:
        raise NotImplementedError(f"round() of a number that changes is built for 0 to {_MAX_DIGITS} digits")
    x, scale = as_type(x, _DOUBLE), constant(10.0**digits, _DOUBLE)
    scaled = op.Mul(x, scale)
    # Python rounds the exact product. Where ours has become a tie, what it has lost decides (Dekker's product).
    spread = op.Mul(x, constant(2.0**27 + 1, _DOUBLE))
    high = op.Sub(spread, op.Sub(spread, x))
    lost = op.Add(op.Sub(op.Mul(high, scale), scaled), op.Mul(op.Sub(x, high), scale))
    is_tie = op.Equal(op.Sub(scaled, op.Floor(scaled)), constant(0.5, _DOUBLE))
    push = op.Mul(op.Mul(op.Sign(lost), op.Cast(is_tie, to=_DOUBLE)), constant(0.5, _DOUBLE))
    return op.Div(op.Round(op.Add(scaled, push)), scale)


def _logical(op_type: str) -> Callable[..., Any]:
    return lambda *conditions: functools.reduce(getattr(op, op_type), (as_type(x, _BOOL) for x in conditions))


def _where(condition: Any, a: Any, b: Any) -> Any:
    dtype = _DOUBLE if is_fraction(a) or is_fraction(b) else _INT64
    return op.Where(condition, as_type(a, dtype), as_type(b, dtype))


def _function(op_type: str) -> Callable[..., Any]:
    return _arithmetic(lambda a, b: getattr(op, op_type)(a, b))


_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}

# By the function's name in `_graph/sizes.py`. The caller casts each result to its type.
TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    "size": lambda x, axis: op.Squeeze(op.Shape(x, start=axis, end=axis + 1)),
    "item": lambda x: op.Reshape(x, constant([], _INT64)),
    **{name: _function(name.title()) for name in ("add", "mul", "pow", "min", "max")},
    **{name: _function(op_type) for name, op_type in _COMPARISONS.items()},
    **{f"bitwise_{name}": _function(f"Bitwise{name.title()}") for name in ("and", "or", "xor")},
    **{name: _of_fraction(name.title()) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    **{name: _logical(name.title()) for name in ("and", "or")},
    "log2": lambda x: _divide(_of_fraction("Log")(x), math.log(2)),
    "ne": _arithmetic(lambda a, b: op.Not(op.Equal(a, b))),
    "not": lambda x: op.Not(x),
    "abs": lambda x: op.Abs(x),
    "mod": _arithmetic(_modulo, division.float_remainder),
    "floordiv": _arithmetic(_floor_divide, division.float_floor),
    "truediv": _divide,
    "ceil": _rounding(_of_fraction("Ceil")),
    "floor": _rounding(_of_fraction("Floor")),
    "round": _round,
    "trunc": lambda x: as_type(x, _INT64),
    "float": lambda x: x,
    "where": _where,
}
