"""Float64 forms of the operators whose ONNX ones have float32 attributes or statistics, or no float64 kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _layer_norm(
    x: Tensor, shape: Sequence[int], scale: Any = None, bias: Any = None, epsilon: float = 1e-5, *_: Any
) -> Tensor:
    axes = list(range(-len(shape), 0))
    centered = x - x.mean(axes, keepdim=True)
    y = centered / ((centered * centered).mean(axes, keepdim=True) + epsilon).sqrt()
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * slope)


def _elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    negative = torch.where(x > 0, 0.0, x)  # or an overflow on the other side would spoil the gradient
    return torch.where(x > 0, x, torch.expm1(negative * input_scale) * alpha) * scale


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    is_linear = x * beta > threshold
    return torch.where(is_linear, x, torch.log1p(torch.where(is_linear, 0.0, x * beta).exp()) / beta)


def _if_float64(function: Callable[..., Tensor], x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return function(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.layer_norm.default: functools.partial(_if_float64, _layer_norm),
    aten.leaky_relu.default: functools.partial(_if_float64, _leaky_relu),
    aten.elu.default: functools.partial(_if_float64, _elu),
    aten.softplus.default: functools.partial(_if_float64, _softplus),
}
