"""Finds, for each operator on complex tensors, its form on their real and imaginary parts."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators import indexing, markers
from ort_trainer._torch.operators.complex_formulas import FORMULAS, OF_PARTS, hypot, polar
from ort_trainer._torch.operators.complex_parts import common_type, is_complex, joined, parts, parts_in, product
from ort_trainer._torch.operators.emitting import op
from ort_trainer._torch.operators.ordering import cumulative_product
from ort_trainer._torch.operators.promotion import on_floats
from ort_trainer._torch.operators.randomness import is_random

aten = torch.ops.aten

# The arguments that hold an operator's elements, as opposed to its indices, masks and sizes.
_ELEMENTS = frozenset({"self", "other", "tensors", "src", "source", "values", "value", "fill_value", "s", "weight"})


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def _on_each_part(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Applies an operator that only moves, picks or adds up elements."""
    names = [argument.name for argument in compat.schema_of(operator).arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    elements = {name: x for name, x in given.items() if name in _ELEMENTS and x is not None}
    is_target = operator.overloadpacket in _KEEPING_TYPE
    dtype = given.get("dtype") or common_type(*_flat([given["self"]] if is_target else elements.values()))

    def part_of(z: Any, index: int) -> Any:
        if isinstance(z, list | tuple):
            return [part_of(item, index) for item in z]
        part = parts_in(dtype, z)[index]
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
    dtype = common_type(x, y)
    multiply = torch.mul if operator.overloadpacket is aten.mul else lambda a, b: operator(a, b, *args, **kwargs)
    return joined(*product(multiply, parts_in(dtype, x), parts_in(dtype, y)))


def _layer(operator: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, /, *args: Any) -> Tensor:
    y = _bilinear(operator, x, weight, None, *args)
    positions = 0 if operator is aten.linear.default else weight.dim() - 2
    return y if bias is None else y + bias.view([-1] + [1] * positions)


def _sum(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return _on_each_part(aten.add.Tensor, x, y if alpha == 1 else y * alpha)


def _difference(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return _on_each_part(aten.sub.Tensor, x, y if alpha == 1 else y * alpha)


def _converted(z: Tensor, **options: Any) -> Any:
    return z != 0 if options.get("dtype") == torch.bool else _on_each_part(aten._to_copy.default, z, **options)


def _of_magnitudes(operator: Any, z: Tensor, /, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    return operator(z.to(dtype or z.dtype).abs(), *args, **kwargs)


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
    **FORMULAS,
    aten.add: _sum,
    aten.sub: _difference,
    aten.rsub: lambda x, y, alpha=1: _sum(-x if alpha == 1 else x * -alpha, y),
    aten._to_copy: _converted,
    aten.cumprod: cumulative_product,
    aten.masked_select: indexing.DECOMPOSITIONS[aten.masked_select.default],
}


def decompose(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns NotImplemented unless the call has complex operands or asks for a complex type."""
    if not any(map(is_complex, _flat((*args, *kwargs.values())))) or operator is aten.view_as_real.default:
        return NotImplemented
    packet = operator.overloadpacket
    if operator.namespace == markers.NAMESPACE or is_random(operator):
        return NotImplemented
    if packet in OF_PARTS:
        return OF_PARTS[packet](*parts(args[0]))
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


# Composite operators that return views.
VIEWS: dict[Any, Callable[..., Any]] = {
    aten.real.default: functools.partial(_part, 0),
    aten.imag.default: functools.partial(_part, 1),
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    markers.parts: lambda z: torch.view_as_real(z).unbind(-1),
    aten.view_as_complex.default: lambda x: joined(*x.unbind(-1)),
    aten.complex.default: lambda a, b: joined(*torch.broadcast_tensors(a, b)),
    aten.polar.default: polar,
    aten.angle.default: _angle,
    aten.hypot.default: on_floats(hypot),
}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    markers.join: lambda a, b, dtype: op.Concat(op.Unsqueeze(a, [-1]), op.Unsqueeze(b, [-1]), axis=-1),
    aten.view_as_real.default: lambda z: op.Identity(z),
}
