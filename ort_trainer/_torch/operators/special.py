"""Gamma, Bessel and inverse error functions, computed in float64. Their gradients are those of the formulas.

As in `elementary.py`, a branch is given harmless operands wherever it is not taken.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators.promotion import on_floats

aten = torch.ops.aten

# From here on, Stirling's series with these Bernoulli numbers, B2 to B16, has all digits.
_LARGE = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_HUGE = torch.finfo(torch.float64).max
_SINE_TERMS = 11  # of its Taylor series, since older runtimes have no cosine in float64 for its gradient
_MAX_DEGREE = 63
_MIDDLE = 4.0  # of a fit to all positive numbers


def _polynomial(x: Tensor, coefficients: Any) -> Tensor:
    *lower, highest = map(float, coefficients)
    return functools.reduce(lambda total, next_: total * x + next_, reversed(lower), torch.full_like(x, highest))


def _sine_of_half_turns(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sine and cosine of pi * x, up to a common sign."""
    rest = x - x.detach().round()
    terms = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(_SINE_TERMS)]
    sine, cosine = (part * _polynomial(part * part, terms) for part in (rest, 0.5 - rest.abs()))
    return sine, cosine


def _lgamma(x: Tensor) -> Tensor:
    is_negative = x < 0
    positive = torch.where(is_negative, 1 - x, x)
    is_small = positive < _LARGE
    steps = torch.where(is_small, positive, 1.0).unsqueeze(-1) + torch.arange(_LARGE, dtype=x.dtype)
    large = positive + is_small.to(x.dtype) * _LARGE
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    stirling = (large - 0.5) * (large.log() - 1) + (math.log(2 * math.pi) - 1) / 2
    result = stirling + _polynomial(1 / (large * large), terms) / large - steps.log().sum(-1) * is_small
    sine, _ = _sine_of_half_turns(torch.where(is_negative, x, 0.5))
    result = torch.where(is_negative, math.log(math.pi) - sine.abs().log() - result, result)
    return result.masked_fill(x.abs() == math.inf, math.inf)


def _polygamma(order: int, x: Tensor) -> Tensor:
    is_negative = x < 0
    positive = torch.where(is_negative, 1 - x, x)
    shift = _LARGE + order
    steps = positive.unsqueeze(-1) + torch.arange(shift, dtype=x.dtype)
    inverse = 1 / (positive + shift)
    terms = [
        number * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, number in enumerate(_BERNOULLI, 1)
    ]
    tail = (_polynomial(inverse * inverse, terms) * inverse + math.factorial(order) / 2) * inverse ** (order + 1)
    lead = inverse**order * math.factorial(order - 1) if order else inverse.log()
    result = lead + tail + (steps.reciprocal() ** (order + 1)).sum(-1) * math.factorial(order)
    derivative = Polynomial([0, math.pi])  # of pi * cot(pi * x), as a polynomial in the cotangent
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    sine, cosine = _sine_of_half_turns(torch.where(is_negative, x, 0.5))
    reflected = -result - _polynomial(cosine / sine, derivative.coef)
    result = torch.where(is_negative, reflected, result if order % 2 else -result)
    return result if order else torch.where(x == 0, -1 / x, result.masked_fill(sine == 0, math.nan))


@functools.cache
def _series(function: Callable[[Tensor], Tensor], tolerance: float) -> list[float]:
    """Returns the Chebyshev coefficients of a function that is smooth and about 1 in size from -1 to 1."""
    with compat.plain_tensors():
        fit = Chebyshev.interpolate(lambda t: function(torch.from_numpy(t)).numpy(), _MAX_DEGREE)
    return list(map(float, fit.coef[: np.flatnonzero(np.abs(fit.coef) > tolerance)[-1] + 1]))


def _fitted(function: Callable[[Tensor], Tensor], t: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums the function's series by Clenshaw's recurrence, as far as a result of this type needs."""
    first, *others = _series(function, 2e-14 if dtype == torch.float64 else 1e-9)
    later: Any = 0.0
    latest: Any = 0.0
    twice = t * 2
    for coefficient in reversed(others):
        later, latest = twice * later - latest + coefficient, later
    return t * later - latest + first


def _fitted_to_positives(function: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype) -> Tensor:
    return _fitted(function, 1 - 2 * _MIDDLE / (x + _MIDDLE), dtype)


def _of_positives(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda t: function(_MIDDLE * (1 + t) / (1 - t))


# Each is scaled to have limits that are finite and not zero.
_ERFCX = _of_positives(lambda x: torch.special.erfcx(x) * (1 + x))
_I0E = _of_positives(lambda x: torch.special.i0e(x) * (1 + x).sqrt())
_I1E = _of_positives(lambda x: torch.special.i1e(x) * (1 + x) ** 1.5 / x)


def _magnitude(x: Tensor) -> Tensor:
    """Has the slope 1 at zero."""
    return torch.where(x < 0, -x, x)


def _erfcx_of_positive(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _fitted_to_positives(_ERFCX, x, dtype) / (1 + x)


def _erfcx(x: Tensor, dtype: torch.dtype) -> Tensor:
    mirrored = _erfcx_of_positive(_magnitude(x), dtype)
    return torch.where(x < 0, 2 * (torch.where(x < 0, x, 0.0) ** 2).exp() - mirrored, mirrored)


def _log_ndtr(x: Tensor, dtype: torch.dtype) -> Tensor:
    tail = (_erfcx_of_positive(_magnitude(x) * math.sqrt(0.5), dtype) / 2).log() - x * x / 2
    return torch.where(x < 0, tail, (-tail.exp()).log1p())


def _i0e(x: Tensor, dtype: torch.dtype) -> Tensor:
    size = x.abs()
    return _fitted_to_positives(_I0E, size, dtype) / (1 + size).sqrt()


def _i1e(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.clamp(-_HUGE, _HUGE)
    size = x.abs()
    return _fitted_to_positives(_I1E, size, dtype) * (x / (1 + size)) / (1 + size).sqrt()


def _unscaled(bessel: Callable[[Tensor, torch.dtype], Tensor], x: Tensor, dtype: torch.dtype) -> Tensor:
    return bessel(x, dtype) * x.abs().exp()


# erfinv(y) / y is a smooth function of the depth -log(1 - y * y), which float64 lets grow to 745.
_DEPTH_OFFSET = 4.0
_DEPTH_SPAN = math.log(1 + 705 / _DEPTH_OFFSET)


def _erfinv_profile(t: Tensor) -> Tensor:
    depth = ((t + 1) / 2 * _DEPTH_SPAN).expm1() * _DEPTH_OFFSET
    y = (-(-depth).expm1()).sqrt()
    in_tail = -torch.special.ndtri((-depth).exp() / (2 + 2 * y)) * math.sqrt(0.5)
    return torch.where(depth < 1, y.erfinv(), in_tail) / y / (1 + depth).sqrt()


def _erfinv_from(y: Tensor, one_minus_square: Tensor, dtype: torch.dtype) -> Tensor:
    depth = -one_minus_square.log()
    t = (1 + depth / _DEPTH_OFFSET).log() * (2 / _DEPTH_SPAN) - 1
    return y * (1 + depth).sqrt() * _fitted(_erfinv_profile, t.clamp(max=2), dtype).abs()


def _in_float64(function: Callable[[Tensor, torch.dtype], Tensor]) -> Callable[..., Tensor]:
    return on_floats(lambda x: function(x.double(), x.dtype).to(x.dtype))


def _polygamma_of(order: int, x: Tensor) -> Tensor:
    return _in_float64(lambda wide, _: _polygamma(order, wide))(x)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.lgamma.default: _in_float64(lambda x, _: _lgamma(x)),
    aten.digamma.default: functools.partial(_polygamma_of, 0),
    aten.polygamma.default: _polygamma_of,
    aten.special_erfcx.default: _in_float64(_erfcx),
    aten.special_log_ndtr.default: _in_float64(_log_ndtr),
    aten.erfinv.default: _in_float64(lambda y, dtype: _erfinv_from(y, (1 - y) * (1 + y), dtype)),
    aten.special_ndtri.default: _in_float64(
        lambda p, dtype: _erfinv_from(2 * p - 1, 4 * p * (1 - p), dtype) * math.sqrt(2)
    ),
    aten.special_i0e.default: _in_float64(_i0e),
    aten.special_i1e.default: _in_float64(_i1e),
    aten.i0.default: _in_float64(functools.partial(_unscaled, _i0e)),
    aten.special_i1.default: _in_float64(functools.partial(_unscaled, _i1e)),
}
