"""Functions of complex tensors, from their real and imaginary parts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.complex_parts import common_type, is_complex, joined, parts, parts_in
from ort_trainer._torch.operators.matrices import holds_vectors, identity

aten = torch.ops.aten


def _quotient(x: Any, y: Any, rounding_mode: None = None) -> Tensor:
    dtype = common_type(x, y)
    if is_complex(y):
        return x * (y.to(dtype).reciprocal() if isinstance(y, Tensor) else 1 / y)
    divisor = parts_in(dtype, y)[0]
    return joined(*(part / divisor for part in parts_in(dtype, x)))


def _equal(x: Any, y: Any) -> Any:
    dtype = common_type(x, y)
    pairs = zip(parts_in(dtype, x), parts_in(dtype, y), strict=True)
    real, imaginary = ((0 if a is None else a) == (0 if b is None else b) for a, b in pairs)
    return real & imaginary


def _scale(a: Tensor, b: Tensor) -> Tensor:
    """Returns a divisor after which the squares of both neither overflow nor vanish."""
    limits = torch.finfo(a.dtype)
    return (markers.stop(a).abs() + markers.stop(b).abs()).clamp(limits.tiny, limits.max / 2)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    scale = _scale(a, b)
    a, b = a / scale, b / scale
    return (a * a + b * b + torch.finfo(a.dtype).tiny).sqrt() * scale  # at zero, it and its gradient are 0


def _reciprocal(a: Tensor, b: Tensor) -> Tensor:
    scale = _scale(a, b)
    a, b = a / scale, b / scale
    divisor = (a * a + b * b) * scale
    return joined(a / divisor, -b / divisor)


def polar(radius: Tensor, angle: Tensor) -> Tensor:
    return joined(radius * angle.cos(), radius * angle.sin())


def _sign(a: Tensor, b: Tensor) -> Tensor:
    size = hypot(a, b)
    size = size.masked_fill(size == 0, math.inf)
    return joined(a / size, b / size)


def _tanh(a: Tensor, b: Tensor) -> Tensor:
    limit = math.log(torch.finfo(a.dtype).max) / 2  # where the squares would overflow
    a = a.clamp(-limit, limit)
    divisor = a.sinh() ** 2 + b.cos() ** 2
    return joined(a.sinh() * a.cosh() / divisor, b.sin() * b.cos() / divisor)


def _power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4, -1, -2):
        result = functools.reduce(torch.mul, [base] * abs(int(exponent)))
        return result if exponent > 0 else result.reciprocal()
    dtype = common_type(base, exponent)
    base = base.to(dtype) if isinstance(base, Tensor) else torch.scalar_tensor(base, dtype=dtype)
    is_zero = base == 0
    result = (base.masked_fill(is_zero, 1).log() * exponent).exp()
    # The powers of 0 are 0, 1 or not finite.
    at_zero = torch.zeros_like(base, dtype=dtype.to_real()) ** parts(exponent)[0]
    return torch.where(is_zero, markers.stop(at_zero), result)


def _variance(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    real, imaginary = (aten.var.correction(part, *args, **kwargs) for part in parts(z))
    return real + imaginary


def _solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    """Solves the real system of twice the size."""
    if holds_vectors(b, a):
        return _solve(a, b.unsqueeze(-1)).squeeze(-1)
    if not left:
        return _solve(a.mT, b.mT).mT
    real, imaginary = parts(a)
    doubled = torch.cat([torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)], -2)
    targets = torch.cat(parts(b), -2)
    targets = targets.view((1,) * (a.dim() - b.dim()) + targets.shape)  # so that they are not taken for vectors
    return joined(*torch.linalg.solve(doubled, targets).split_with_sizes([a.shape[-1]] * 2, -2))


# These take the two parts of their only operand.
OF_PARTS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    aten.abs: hypot,
    aten.angle: lambda a, b: torch.atan2(b, a),
    aten._conj: lambda a, b: joined(a, -b),
    aten._conj_physical: lambda a, b: joined(a, -b),
    aten.sgn: _sign,
    aten.reciprocal: _reciprocal,
    aten.exp: lambda a, b: polar(a.exp(), b),
    aten.expm1: lambda a, b: joined(a.expm1() * b.cos() - 2 * (b / 2).sin() ** 2, a.exp() * b.sin()),
    aten.log: lambda a, b: joined(hypot(a, b).log(), torch.atan2(b, a)),
    aten.log1p: lambda a, b: joined((a * (a + 2) + b * b).log1p() / 2, torch.atan2(b, a + 1)),
    aten.sqrt: lambda a, b: polar(hypot(a, b).sqrt(), torch.atan2(b, a) / 2),
    aten.sin: lambda a, b: joined(a.sin() * b.cosh(), a.cos() * b.sinh()),
    aten.cos: lambda a, b: joined(a.cos() * b.cosh(), -a.sin() * b.sinh()),
    aten.sinh: lambda a, b: joined(a.sinh() * b.cos(), a.cosh() * b.sin()),
    aten.cosh: lambda a, b: joined(a.cosh() * b.cos(), a.sinh() * b.sin()),
    aten.tanh: _tanh,
    aten.tan: lambda a, b: _tanh(-b, a) * -1j,
    aten.isnan: lambda a, b: a.isnan() | b.isnan(),
    aten.isinf: lambda a, b: a.isinf() | b.isinf(),
    aten.isfinite: lambda a, b: a.isfinite() & b.isfinite(),
}


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.div: _quotient,
    aten.pow: _power,
    aten.eq: _equal,
    aten.ne: lambda x, y: ~_equal(x, y),
    aten.linalg_solve: _solve,
    aten.linalg_inv: lambda a: _solve(a, identity(a.shape[-1], a).expand(a.shape)),
    aten.exp2: lambda z: (z * math.log(2)).exp(),
    aten.rsqrt: lambda z: z.sqrt().reciprocal(),
    aten.sigmoid: lambda z: ((z / 2).tanh() + 1) / 2,
    aten.log2: lambda z: z.log() / math.log(2),
    aten.log10: lambda z: z.log() / math.log(10),
    aten.var.correction: _variance,
    aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
}
