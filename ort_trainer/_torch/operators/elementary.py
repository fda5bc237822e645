"""Elementary functions that stay right at their edges, where the textbook formula overflows or cancels.

A branch that is not taken still gets a gradient of zero, which an infinite slope would turn into NaN. So each branch
is given harmless operands wherever it is not taken.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.promotion import on_floats

aten = torch.ops.aten

# From here on, 1 - erf(x) has lost digits, and a continued fraction of this depth has them all.
_ERFC_TAIL = 1.5
_ERFC_DEPTH = 20


def _log1p(x: Tensor) -> Tensor:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return rounded.log() + markers.stop(torch.where(x.abs() < 1, lost, 0.0))


def _expm1(x: Tensor) -> Tensor:
    rounded = x.exp()
    lost = (x - rounded.log()) * rounded
    return rounded - 1 + markers.stop(torch.where(x.abs() < 1, lost, 0.0))


def _logaddexp(a: Tensor, b: Tensor, log_of_base: float = 1.0) -> Tensor:
    is_first = a > b
    larger = torch.where(is_first, a, b)
    smaller = torch.where(is_first, b, a)
    gap = torch.where(smaller.abs() == math.inf, -math.inf, smaller - larger)  # equal infinities differ by NaN
    return larger + _log1p((gap * log_of_base).exp()) / log_of_base


def _logarithm(x: Tensor, base: int) -> Tensor:
    """Returns a logarithm that is exact at the powers of the base, where it is often rounded to an exponent."""
    result = x.double().log() / math.log(base)
    if x.dtype != torch.float64:
        return result.to(x.dtype)
    nearest = result.round()
    return result + markers.stop(torch.where((base**nearest == x) & nearest.isfinite(), nearest - result, 0.0))


def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # the second is for -0.0


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    # The smaller over the larger, which neither overflows nor divides by zero on an axis.
    is_steep = y.abs() > x.abs()
    smaller = torch.where(is_steep, x, y)
    larger = torch.where(is_steep, y, x)
    ratio = smaller / torch.where(larger == 0, 1.0, larger)
    ratio = torch.where((x.abs() == math.inf) & (y.abs() == math.inf), x.sign() * y.sign(), ratio)
    angle = torch.where(x * x + y * y == 0, markers.stop(ratio), ratio).atan()  # PyTorch's gradient there is 0
    half_turn = torch.where(_signbit(y), y.new_full((), -math.pi), math.pi)
    return torch.where(is_steep, half_turn / 2 - angle, angle + half_turn * _signbit(x))


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where((x == 0) & ((y <= 0) | (y == math.inf)), 1.0, y).log()


def _xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return x * _log1p(torch.where((x == 0) & ((y <= -1) | (y == math.inf)), 0.0, y))


def _sinc(x: Tensor) -> Tensor:
    angle = torch.where(x == 0, 1.0, x) * math.pi
    return torch.where(x == 0, 1.0, angle.sin() / angle)


def _erfc(x: Tensor) -> Tensor:
    far = x.clamp(_ERFC_TAIL, 30.0)  # beyond which the result is 0 in any type
    fraction = far
    for depth in range(_ERFC_DEPTH, 0, -1):
        fraction = far + depth / 2 / fraction
    return torch.where(x > _ERFC_TAIL, (-far * far).exp() / (fraction * math.sqrt(math.pi)), 1 - x.erf())


def _logit(x: Tensor, eps: float | None = None) -> Any:
    if eps is None:
        return NotImplemented
    if eps < 0:
        return aten.logit(x)
    is_inside = (x >= eps) & (x <= 1 - eps)
    return torch.where(is_inside, x, markers.stop(x).clamp(eps, 1 - eps)).logit()


def _round_to_decimals(x: Tensor, *, decimals: int) -> Any:
    if decimals >= 0:
        return NotImplemented
    unit = 10.0**-decimals  # exact, unlike its reciprocal
    return (x / unit).round() * unit


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    size = markers.stop(x).double().abs()
    is_regular = (size > 0) & (size < math.inf)
    size = torch.where(is_regular, size, 0.5)
    nearest = size.log2().round().clamp(max=1023)
    exponent = nearest + (size >= 2**nearest)
    return (x.double() / 2**nearest / 2 ** (exponent - nearest)).to(x.dtype), exponent.int()


def _unless_whole(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.log1p.default, aten.special_log1p.default), on_floats(_log1p)),
    **dict.fromkeys((aten.expm1.default, aten.special_expm1.default), on_floats(_expm1)),
    **dict.fromkeys((aten.erfc.default, aten.special_erfc.default), on_floats(_erfc)),
    **dict.fromkeys((aten.sinc.default, aten.special_sinc.default), on_floats(_sinc)),
    **dict.fromkeys((aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other), on_floats(_xlogy)),
    **dict.fromkeys(
        (aten.special_xlog1py.default, aten.special_xlog1py.self_scalar, aten.special_xlog1py.other_scalar),
        on_floats(_xlog1py),
    ),
    **dict.fromkeys((aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default), _unless_whole),
    aten.frexp.Tensor: _frexp,
    aten.round.decimals: _round_to_decimals,
    aten.logaddexp.default: on_floats(_logaddexp),
    aten.logaddexp2.default: on_floats(functools.partial(_logaddexp, log_of_base=math.log(2))),
    aten.log2.default: on_floats(functools.partial(_logarithm, base=2)),
    aten.log10.default: on_floats(functools.partial(_logarithm, base=10)),
    aten.logit.default: _logit,
    aten.heaviside.default: lambda x, at_zero: torch.where(x == 0, at_zero, (x > 0).to(x.dtype)),
    aten.atan2.default: on_floats(_atan2),
    aten.signbit.default: on_floats(_signbit),
    # The stock translations of these take a large float64 for infinite.
    aten.isinf.default: on_floats(lambda x: x.abs() == math.inf),
    aten.isposinf.default: lambda x: x == math.inf,
    aten.isneginf.default: lambda x: x == -math.inf,
}
