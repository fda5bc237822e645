"""Complex arithmetic in terms of real tensors, since ONNX Runtime has no complex ones.

Each operator takes its operands apart, computes on the real and imaginary parts, and joins the result. The recorder
drops a join that is only taken apart again. Where a complex tensor remains, it has a last axis for the two parts.
The gradients for those are the parts of PyTorch's complex gradient, so no rule has to know of complex numbers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers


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


def is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


def common_type(*operands: Any) -> torch.dtype:
    if len(operands) == 2 and any(isinstance(x, Tensor) for x in operands):
        return torch.result_type(*operands)
    types = [x.dtype for x in operands if isinstance(x, Tensor)]
    return functools.reduce(torch.promote_types, types) if types else torch.get_default_dtype().to_complex()


def parts_in(dtype: torch.dtype, z: Any) -> tuple[Any, Any]:
    real, imaginary = (part.to(dtype.to_real()) if isinstance(part, Tensor) else part for part in parts(z))
    return real, imaginary
