"""Complex arithmetic in terms of real tensors, since ONNX Runtime has no complex ones.

Each operator takes its operands apart, computes on the real and imaginary parts, and joins the result. The recorder
drops a join that is only taken apart again. Where a complex tensor remains, it has a last axis for the two parts.
The gradients for those are the parts of PyTorch's complex gradient, so no rule has to know of complex numbers.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators import indexing, markers
from ort_trainer._torch.operators.emitting import op
from ort_trainer._torch.operators.matrices import holds_vectors, identity
from ort_trainer._torch.operators.ordering import cumulative_product
from ort_trainer._torch.operators.promotion import on_floats
from ort_trainer._torch.operators.randomness import is_random

aten = torch.ops.aten

# The arguments that hold an operator's elements, as opposed to its indices, masks and sizes.
_ELEMENTS = frozenset({"self", "other", "tensors", "src", "source", "values", "value", "fill_value", "s", "weight"})


def parts(z: Any) -> tuple[Any, Any]:
    """Returns the real and imaginary parts of a tensor or a number. A real one has None for the second."""
    if isinstance(z, Tensor) and z.is_complex():
        real, imaginary = markers.parts(z)
        return real, imaginary
    return (z.real, z.imag) if isinstance(z, complex) else (z, None)


def joined(real: Tensor, imaginary: Tensor | None) -> Tensor:
    imaginary = real.new_zeros(real.shape) if imaginary is None else imaginary
    result: Tensor = markers.join(real, imaginary, dtype=real.dtype.to_complex())
    return result


def product(multiply: Callable[[Any, Any], Tensor], x: tuple[Any, Any], y: tuple[Any, Any]) -> tuple[Tensor, Any]:
    """Returns the parts of any product that is linear in both factors, from theirs."""
    (a, b), (c, d) = x, y
    if b is None:
        return multiply(a, c), None if d is None else multiply(a, d)
    if d is None:
        return multiply(a, c), multiply(b, c)
    return multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c)


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def _is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


def _common_type(*operands: Any) -> torch.dtype:
    if len(operands) == 2 and any(isinstance(x, Tensor) for x in operands):
        return torch.result_type(*operands)
    types = [x.dtype for x in operands if isinstance(x, Tensor)]
    return functools.reduce(torch.promote_types, types) if types else torch.get_default_dtype().to_complex()


def _parts_in(dtype: torch.dtype, z: Any) -> tuple[Any, Any]:
    real, imaginary = (part.to(dtype.to_real()) if isinstance(part, Tensor) else part for part in parts(z))
    return real, imaginary


def _on_each_part(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Applies an operator that only moves, picks or adds up elements."""
    names = [argument.name for argument in compat.schema_of(operator).arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    elements = {name: x for name, x in given.items() if name in _ELEMENTS and x is not None}
    is_target = operator.overloadpacket in _KEEPING_TYPE
    dtype = given.get("dtype") or _common_type(*_flat([given["self"]] if is_target else elements.values()))

    def part_of(z: Any, index: int) -> Any:
        if isinstance(z, list | tuple):
            return [part_of(item, index) for item in z]
        part = _parts_in(dtype, z)[index]
        return part if part is not None else torch.zeros_like(z, dtype=dtype.to_real()) if isinstance(z, Tensor) else 0

    def apply(index: int) -> Any:
        changed = given | {name: part_of(z, index) for name, z in elements.items()}
        if "dtype" in names:
            changed["dtype"] = dtype.to_real()
        positional = [changed.pop(name) for name in names[: len(args)]]
        return operator(*positional, **changed)

    if not dtype.is_complex:  # PyTorch drops the imaginary part too
        return apply(0)
    real, imaginary = apply(0), apply(1)
    return joined(real, imaginary) if isinstance(real, Tensor) else list(map(joined, real, imaginary))


def _real_valued(operator: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Applies an operator that makes a tensor of real numbers, such as ones, in a complex type."""
    dtype = kwargs.get("dtype") or args[0].dtype
    real: Tensor = operator(*(parts(x)[0] for x in args), **kwargs | {"dtype": dtype.to_real()})
    return joined(real, None) if dtype.is_complex else real


def _bilinear(operator: Any, x: Any, y: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    dtype = _common_type(x, y)
    multiply = torch.mul if operator.overloadpacket is aten.mul else lambda a, b: operator(a, b, *args, **kwargs)
    return joined(*product(multiply, _parts_in(dtype, x), _parts_in(dtype, y)))


def _layer(operator: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, /, *args: Any) -> Tensor:
    y = _bilinear(operator, x, weight, None, *args)
    positions = 0 if operator is aten.linear.default else weight.dim() - 2
    return y if bias is None else y + bias.view([-1] + [1] * positions)


def _sum(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return _on_each_part(aten.add.Tensor, x, y if alpha == 1 else y * alpha)


def _difference(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return _on_each_part(aten.sub.Tensor, x, y if alpha == 1 else y * alpha)


def _quotient(x: Any, y: Any, rounding_mode: None = None) -> Tensor:
    dtype = _common_type(x, y)
    if _is_complex(y):
        return x * (y.to(dtype).reciprocal() if isinstance(y, Tensor) else 1 / y)
    divisor = _parts_in(dtype, y)[0]
    return joined(*(part / divisor for part in _parts_in(dtype, x)))


def _converted(z: Tensor, **options: Any) -> Any:
    return z != 0 if options.get("dtype") == torch.bool else _on_each_part(aten._to_copy.default, z, **options)


def _equal(x: Any, y: Any) -> Any:
    dtype = _common_type(x, y)
    pairs = zip(_parts_in(dtype, x), _parts_in(dtype, y), strict=True)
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


def _polar(radius: Tensor, angle: Tensor) -> Tensor:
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
    dtype = _common_type(base, exponent)
    base = base.to(dtype) if isinstance(base, Tensor) else torch.scalar_tensor(base, dtype=dtype)
    is_zero = base == 0
    result = (base.masked_fill(is_zero, 1).log() * exponent).exp()
    # The powers of 0 are 0, 1 or not finite.
    at_zero = torch.zeros_like(base, dtype=dtype.to_real()) ** parts(exponent)[0]
    return torch.where(is_zero, markers.stop(at_zero), result)


def _of_magnitudes(operator: Any, z: Tensor, /, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    return operator(z.to(dtype or z.dtype).abs(), *args, **kwargs)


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


_OF_PARTS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    aten.abs: hypot,
    aten.angle: lambda a, b: torch.atan2(b, a),
    aten._conj: lambda a, b: joined(a, -b),
    aten._conj_physical: lambda a, b: joined(a, -b),
    aten.sgn: _sign,
    aten.reciprocal: _reciprocal,
    aten.exp: lambda a, b: _polar(a.exp(), b),
    aten.expm1: lambda a, b: joined(a.expm1() * b.cos() - 2 * (b / 2).sin() ** 2, a.exp() * b.sin()),
    aten.log: lambda a, b: joined(hypot(a, b).log(), torch.atan2(b, a)),
    aten.log1p: lambda a, b: joined((a * (a + 2) + b * b).log1p() / 2, torch.atan2(b, a + 1)),
    aten.sqrt: lambda a, b: _polar(hypot(a, b).sqrt(), torch.atan2(b, a) / 2),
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


def _packets(names: str) -> list[Any]:
    return [getattr(aten, name) for name in names.split()]


# They write elements into a copy of their first operand, whose type the result has.
_KEEPING_TYPE = _packets(
    "copy fill masked_fill index_fill index_put index_add index_copy scatter scatter_add slice_scatter select_scatter "
    "diagonal_scatter masked_scatter pad constant_pad_nd full_like new_full"
)
_ON_EACH_PART = _packets(
    "view _unsafe_view expand permute transpose t unsqueeze squeeze slice select split_with_sizes unbind cat stack "
    "index index_select gather embedding where repeat repeat_interleave flip roll tril triu diagonal diag_embed unfold "
    "neg sum mean cumsum trace full scalar_tensor zeros zeros_like new_zeros empty empty_like new_empty"
)
_BY_PACKET: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_KEEPING_TYPE + _ON_EACH_PART, _on_each_part),
    **dict.fromkeys(_packets("ones ones_like new_ones eye"), _real_valued),
    **dict.fromkeys(_packets("mul matmul mm bmm mv dot"), _bilinear),
    **dict.fromkeys(_packets("linear conv1d conv2d conv3d convolution"), _layer),
    aten.linalg_vector_norm: _of_magnitudes,
}
_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.add: _sum,
    aten.sub: _difference,
    aten.rsub: lambda x, y, alpha=1: _sum(-x if alpha == 1 else x * -alpha, y),
    aten.div: _quotient,
    aten.pow: _power,
    aten.eq: _equal,
    aten.ne: lambda x, y: ~_equal(x, y),
    aten._to_copy: _converted,
    aten.cumprod: cumulative_product,
    aten.masked_select: indexing.DECOMPOSITIONS[aten.masked_select.default],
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


def decompose(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns NotImplemented unless the call has complex operands or asks for a complex type."""
    if not any(map(_is_complex, _flat((*args, *kwargs.values())))) or operator in _TAKING_COMPLEX:
        return NotImplemented
    packet = operator.overloadpacket
    if operator.namespace == markers.NAMESPACE or is_random(operator):
        return NotImplemented
    if packet in _OF_PARTS:
        return _OF_PARTS[packet](*parts(args[0]))
    if formula := _FORMULAS.get(operator) or _FORMULAS.get(packet):
        return formula(*args, **kwargs)
    if packet in _BY_PACKET and operator is not aten.view.dtype and "reduce" not in kwargs:
        return _BY_PACKET[packet](operator, *args, **kwargs)
    general = operator.decompose if compat.is_composite(operator) else compat.decomposition_table.get(operator)
    if general is None or (results := general(*args, **kwargs)) is NotImplemented:
        raise NotImplementedError(f"{operator} is not built for complex numbers")
    return results


def _part(index: int, z: Tensor) -> Tensor:
    # PyTorch selects the part, whose gradient would be a slow scatter.
    return torch.view_as_real(z).unbind(-1)[index] if z.is_complex() else z


def _angle(x: Tensor) -> Tensor:
    """Takes a real tensor. Through the sign, a NaN stays one and the gradient is zeros."""
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return (-x.sign()).relu() * math.pi


_TAKING_COMPLEX = (aten.view_as_real.default,)

# Composite operators that return views.
VIEWS: dict[Any, Callable[..., Any]] = {
    aten.real.default: functools.partial(_part, 0),
    aten.imag.default: functools.partial(_part, 1),
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    markers.parts: lambda z: torch.view_as_real(z).unbind(-1),
    aten.view_as_complex.default: lambda x: joined(*x.unbind(-1)),
    aten.complex.default: lambda a, b: joined(*torch.broadcast_tensors(a, b)),
    aten.polar.default: lambda radius, angle: _polar(radius, angle),
    aten.angle.default: _angle,
    aten.hypot.default: on_floats(hypot),
}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    markers.join: lambda a, b, dtype: op.Concat(op.Unsqueeze(a, [-1]), op.Unsqueeze(b, [-1]), axis=-1),
    aten.view_as_real.default: lambda z: op.Identity(z),
}
