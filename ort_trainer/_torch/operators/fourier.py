"""The functions of `torch.fft`, for any lengths."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators.complex_parts import joined, parts
from ort_trainer._torch.operators.dft import Parts, Size, Transform, each

aten = torch.ops.aten

# Which side of a transform is real. The other then holds half of the frequencies along the last of its axes.
RealSide = Literal["neither", "input", "output"]


def along_first_axis(x: Parts, length: Size, sign: int, real_side: RealSide) -> Parts:
    """Returns the plain sums, of an input that is cut or padded to fit the length."""
    compat.assume(length >= 1, lambda: "a Fourier transform needs at least one point")
    half = length // 2 + 1
    needed = half if real_side == "output" else length
    if x[0].shape[0] > needed:
        x = each(lambda part: part.narrow(0, 0, needed), x)
    if real_side == "output":  # most frequencies stand for their mirror images too
        index = torch.arange(x[0].shape[0]).view([-1] + [1] * (x[0].dim() - 1))
        weights = ((index != 0) & (index * 2 != length)).to(x[0].dtype)
        x = x[0] * (weights + 1), None if x[1] is None else x[1] * (weights * 2)
    return Transform(length, sign, half if real_side == "input" else length, real_side == "output")(x)


def _transform(
    sign: int,
    real_side: RealSide,
    x: Tensor,
    s: Sequence[Size] | None = None,
    dim: Sequence[int] | None = None,
    norm: str | None = None,
) -> Tensor:
    axes = list(range(-(x.dim() if s is None else len(s)), 0) if dim is None else dim)
    if not (x.is_floating_point() or x.is_complex()):
        x = x.to(torch.get_default_dtype())
    lengths = {axis: x.shape[axis] for axis in axes}
    if real_side == "output":
        lengths[axes[-1]] = 2 * (lengths[axes[-1]] - 1)
    lengths |= {axis: size for axis, size in zip(axes, s or (), strict=False) if size != -1}
    result = parts(x)
    for axis in axes if real_side == "output" else reversed(axes):
        moved = each(functools.partial(torch.movedim, source=axis, destination=0), result)
        moved = along_first_axis(moved, lengths[axis], sign, real_side if axis == axes[-1] else "neither")
        result = each(functools.partial(torch.movedim, source=0, destination=axis), moved)
    if norm == "ortho" or (norm or "backward") == ("backward" if sign > 0 else "forward"):
        points = torch.scalar_tensor(math.prod(lengths.values()), dtype=result[0].dtype)
        factor = points.rsqrt() if norm == "ortho" else points.reciprocal()
        result = each(factor.mul, result)
    return result[0] if real_side == "output" else joined(*result)


def _in_one_axis(sign: int, real_side: RealSide, x: Tensor, n: Size = None, dim: int = -1, norm: Any = None) -> Tensor:
    return _transform(sign, real_side, x, None if n is None else [n], [dim], norm)


def _in_two_axes(
    sign: int, real_side: RealSide, x: Tensor, s: Any = None, dim: Any = (-2, -1), norm: Any = None
) -> Tensor:
    return _transform(sign, real_side, x, s, dim, norm)


def _shift(is_inverse: bool, x: Tensor, dim: Sequence[int] | None = None) -> Tensor:
    for axis in range(x.dim()) if dim is None else dim:
        size = x.shape[axis]
        cut = (size + int(not is_inverse)) // 2
        x = torch.cat(x.split_with_sizes([cut, size - cut], axis)[::-1], axis)
    return x


def _frequencies(is_halved: bool, n: Size, d: Any = 1.0, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    index = torch.arange(n // 2 + 1 if is_halved else n)
    index = index if is_halved else torch.where(index * 2 < n, index, index - n)
    return index.to(dtype or torch.get_default_dtype()) * (1 / (n * d))


_KINDS: dict[str, tuple[int, RealSide]] = {
    "fft": (-1, "neither"),
    "ifft": (1, "neither"),
    "rfft": (-1, "input"),
    "irfft": (1, "output"),
    "hfft": (-1, "output"),
    "ihfft": (1, "input"),
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(aten, f"fft_{name}{suffix}").default: functools.partial(function, *kind)
        for name, kind in _KINDS.items()
        for suffix, function in (("", _in_one_axis), ("2", _in_two_axes), ("n", _transform))
    },
    aten.fft_fftshift.default: functools.partial(_shift, False),
    aten.fft_ifftshift.default: functools.partial(_shift, True),
}

# Their operators take no symbol for a length.
REWRITES: dict[Any, Callable[..., Any]] = {
    torch.fft.fftfreq: functools.partial(_frequencies, False),
    torch.fft.rfftfreq: functools.partial(_frequencies, True),
}
