"""Resizing that reads the pixels that PyTorch reads.

ONNX's Resize divides by a float32 scale where PyTorch multiplies by its reciprocal, and takes the new size from that
scale too. So it is kept only where the two cannot differ, and the pixels are gathered elsewhere.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ort_trainer._torch.operators import markers

aten = torch.ops.aten

_NEAREST = (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_NEAREST_EXACT = (aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d)
_LINEAR = (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)

# Up to this sum of the result's height and width, PyTorch resizes images with another kernel.
_SMALL_IMAGE = 128
_CUBIC_SHARPNESS = -0.75


@dataclass
class _Axis:
    index: int
    before: Any
    after: Any
    factor: float | None

    def positions(self, offset: float, dtype: torch.dtype) -> Tensor:
        """Returns where each new pixel lies among the old ones, from `offset` into the pixel."""
        if self.factor is None:
            step = torch.scalar_tensor(self.before, dtype=dtype) / torch.scalar_tensor(self.after, dtype=dtype)
        else:
            step = torch.scalar_tensor(1 / self.factor, dtype=dtype)
        return (torch.arange(self.after, dtype=dtype) + offset) * step

    def grows_by(self, multiple: int) -> Tensor:
        return torch.scalar_tensor(self.after - multiple * self.before, dtype=torch.int64) == 0

    def read(self, x: Tensor, places: Tensor) -> Tensor:
        return x.index_select(self.index, places.clamp(0, self.before - 1))

    def along(self, x: Tensor, vector: Tensor) -> Tensor:
        return vector.view([-1] + [1] * (x.dim() - self.index - 1))

    def repeats_evenly(self) -> bool:
        factor = self.factor
        if factor is None and isinstance(self.before, int) and isinstance(self.after, int):
            factor = self.after / self.before
        # Where its reciprocal rounds down, PyTorch reads some pixels one place early.
        return factor is not None and factor % 1 == 0 and float(np.float32(1 / factor)) >= 1 / factor


def _axes(x: Tensor, sizes: Sequence[Any] | None, factors: Sequence[float] | None) -> list[_Axis]:
    old = list(enumerate(x.shape))[2:]
    if sizes is not None:
        return [_Axis(index, size, new, None) for (index, size), new in zip(old, sizes, strict=True)]
    assert factors is not None
    axes = []
    for (index, size), factor in zip(old, factors, strict=True):
        new = size * int(factor) if factor % 1 == 0 else torch.sym_int(size * factor)
        axes.append(_Axis(index, size, new, factor))
    return axes


def _nearest(x: Tensor, sizes: Sequence[Any] | None, factors: Sequence[float] | None, *, exact: bool) -> Any:
    axes = _axes(x, sizes, factors)
    if all(axis.repeats_evenly() for axis in axes):
        return _NEAREST[len(axes) - 1].default(x, [axis.after for axis in axes])
    for axis in reversed(axes):
        places = axis.positions(0.5 if exact else 0.0, torch.float32).long()
        if exact or axis.factor is None or not 1 < axis.factor < 3:
            x = axis.read(x, places)
        else:
            x = _read_with_shortcuts(x, axis, places, axes)
    return x


def _read_with_shortcuts(x: Tensor, axis: _Axis, places: Tensor, axes: list[_Axis]) -> Tensor:
    """Reads as PyTorch does, which ignores the factor where a size stays or doubles: in gradients and small images."""
    index = torch.arange(axis.after)
    shortcut = torch.where(axis.grows_by(1), index, torch.where(axis.grows_by(2), index // 2, places))
    if len(axes) == 2:
        is_small = torch.scalar_tensor(axes[0].after + axes[1].after, dtype=torch.int64) <= _SMALL_IMAGE
        places = torch.where(is_small, shortcut, places)
    if not x.is_floating_point():
        return axis.read(x, places)
    for_gradient = axis.read(x, shortcut)
    elsewhere = markers.stop(axis.read(x, places)) + (for_gradient - markers.stop(for_gradient))
    return torch.where(axis.along(x, places == shortcut), for_gradient, elsewhere)


def _linear(x: Tensor, axis: _Axis) -> Tensor:
    positions = (axis.positions(0.5, x.dtype) - 0.5).clamp(min=0)
    positions = torch.where(axis.grows_by(1), torch.arange(axis.after, dtype=x.dtype), positions)
    left = positions.long()
    share = axis.along(x, positions - left)
    return axis.read(x, left) * (1 - share) + axis.read(x, left + 1) * share


def _cubic(x: Tensor, axis: _Axis) -> Tensor:
    positions = axis.positions(0.5, x.dtype) - 0.5
    terms = []
    for offset in range(-1, 3):
        places = positions.floor() + offset
        distance = (positions - places).abs()
        if offset in (0, 1):
            weight = ((_CUBIC_SHARPNESS + 2) * distance - (_CUBIC_SHARPNESS + 3)) * distance * distance + 1
        else:
            weight = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SHARPNESS
        terms.append(axis.read(x, places.long()) * axis.along(x, weight))
    return functools.reduce(torch.add, terms)


def _interpolated(operator: Any, along_axis: Callable[[Tensor, _Axis], Tensor]) -> Callable[..., Any]:
    def resize(x: Tensor, sizes: Sequence[Any] | None, align_corners: bool, factors: Sequence[float] | None) -> Any:
        axes = _axes(x, sizes, factors)
        if align_corners or all(factor % 1 == 0 for factor in factors or ()):  # then the sizes say everything
            return operator.default(x, [axis.after for axis in axes], align_corners)
        return functools.reduce(along_axis, axes, x)

    return resize


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{operator.vec: functools.partial(_nearest, exact=False) for operator in _NEAREST},
    **{operator.vec: functools.partial(_nearest, exact=True) for operator in _NEAREST_EXACT},
    **{operator.vec: _interpolated(operator, _linear) for operator in _LINEAR},
    aten.upsample_bicubic2d.vec: _interpolated(aten.upsample_bicubic2d, _cubic),
}
