"""Fake quantization, with its straight-through gradient. The stock translations go through integers, and pass none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.indexing import along_axis
from ort_trainer._torch.operators.promotion import as_tensor

aten = torch.ops.aten


def _per_tensor(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    scale, zero_point = (markers.stop(as_tensor(value, x.dtype)) for value in (scale, zero_point))
    fixed = markers.stop(x)
    level = (fixed * scale.reciprocal()).round() + zero_point
    is_in_range = (level >= low) & (level <= high)
    quantized: Tensor = (level.clamp(low, high) - zero_point) * scale
    return quantized + torch.where(is_in_range, x - fixed, 0.0)


def _per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int) -> Tensor:
    return _per_tensor(x, along_axis(scale, axis, x), along_axis(zero_point, axis, x), low, high)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.fake_quantize_per_tensor_affine.default: _per_tensor,
    aten.fake_quantize_per_tensor_affine.tensor_qparams: _per_tensor,
    aten.fake_quantize_per_channel_affine.default: _per_channel,
}
