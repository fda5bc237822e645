"""Tensors made from numbers. The stock translations round those numbers to float32 first."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._torch.operators.emitting import NO_DTYPE, constant, op
from ort_trainer._torch.operators.sizes import as_type, is_fraction
from ort_trainer._torch.operators.stock import stock_translation

aten = torch.ops.aten
_INT64, _DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE


def _arange(start: Any, end: Any, step: Any = 1, dtype: int = NO_DTYPE, **_: Any) -> Any:
    numbers = (start, end, step)
    if not any(map(is_fraction, numbers)):
        whole = op.Range(*(as_type(x, _INT64) for x in numbers))
        return whole if dtype in (NO_DTYPE, _INT64) else op.Cast(whole, to=dtype)
    if dtype != NO_DTYPE and ir.DataType(dtype).is_integer():
        return stock_translation(aten.arange.start_step)(start, end, step, dtype=dtype)
    start, end, step = (as_type(x, _DOUBLE) for x in numbers)
    count = op.Ceil(op.Div(op.Sub(end, start), step))
    # The runtime's Range would add up the steps, and their errors with them.
    values = op.Add(start, op.Mul(op.Range(constant(0, _DOUBLE), count, constant(1, _DOUBLE)), step))
    return op.Cast(values, to=ir.DataType.FLOAT if dtype == NO_DTYPE else dtype)


def linspace(start: Any, end: Any, steps: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Returns the points, rounded where PyTorch's kernel rounds, since they are often cut to indices."""
    dtype = dtype or torch.get_default_dtype()
    step_type = dtype if dtype.is_floating_point else torch.float64
    first, last = (torch.scalar_tensor(x, dtype=dtype).to(step_type) for x in (start, end))
    step = ((last - first) / torch.sym_max(steps - 1, 1)).double()
    index = torch.arange(steps)
    rising = first.double() + step * index.double()
    falling = last.double() - step * (steps - 1 - index).double()
    return torch.where(index < torch.sym_max(steps // 2, 1), rising, falling).to(dtype)


def _eye(rows: Any, columns: Any = None, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    # PyTorch's decomposition compares the narrowest integers that fit, which older runtimes cannot.
    is_diagonal = torch.arange(rows).unsqueeze(1) == torch.arange(rows if columns is None else columns)
    return is_diagonal.to(dtype or torch.get_default_dtype())


def _with_exact_number(operator: Any, position: int) -> Callable[..., Any]:
    def translate(*args: Any, **options: Any) -> Any:
        given = list(args)
        dtype = options.get("dtype", NO_DTYPE)
        if dtype == NO_DTYPE:
            dtype = getattr(given[0], "dtype", None)
        if isinstance(given[position], float) and dtype == _DOUBLE:
            given[position] = constant(given[position], _DOUBLE)
        return stock_translation(operator)(*given, **options)

    return translate


# Each with the position of its number.
_FILLS = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.fill.Scalar: 1,
    aten.new_full.default: 2,
    aten.masked_fill.Scalar: 2,
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.linspace.default: linspace,
    aten.eye.default: _eye,
    aten.eye.m: _eye,
}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.arange.default: lambda end, **options: _arange(0, end, **options),
    aten.arange.start: _arange,
    aten.arange.start_step: _arange,
    **{operator: _with_exact_number(operator, position) for operator, position in _FILLS.items()},
}
