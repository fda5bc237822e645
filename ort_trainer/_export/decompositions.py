"""PyTorch operators in terms of simpler ones, where the stock translation has another gradient, value or speed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._export import losses, markers, randomness

aten = torch.ops.aten


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.transpose(-1, -2) * (1 / math.sqrt(int(query.shape[-1])) if scale is None else scale)
    sees_any = None
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if attn_mask is not None:
        # A row that may see nothing gives zeros, not NaN. Handling that on the mask spares a pass over the scores.
        is_boolean = attn_mask.dtype == torch.bool
        sees_any = (attn_mask if is_boolean else attn_mask != -math.inf).any(-1, keepdim=True)
        if is_boolean:
            scores = scores + torch.log((attn_mask | ~sees_any).to(scores.dtype))
        else:
            scores = scores + torch.where(sees_any, attn_mask, 0.0)
    weights = scores.softmax(-1)
    if dropout_p:
        weights = weights * 0 if dropout_p == 1 else markers.dropout(weights, dropout_p)
    return weights @ value if sees_any is None else weights @ value * sees_any


def _group_norm(x: Tensor, groups: int, scale: Any = None, bias: Any = None, epsilon: float = 1e-5, *_: Any) -> Tensor:
    rows = x.unflatten(1, (groups, -1))
    y = torch.layer_norm(rows, rows.shape[2:], eps=epsilon).flatten(1, 2)
    along_channels = [-1] + [1] * (x.dim() - 2)
    y = y if scale is None else y * scale.view(along_channels)
    return y if bias is None else y + bias.view(along_channels)


def _with_position(find: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    # Of tied elements, only the one whose position is returned gets the gradient.
    position = find(x, dim, keepdim=True)
    value = x.gather(dim, position)
    return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))


def _clamp_between_tensors(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def _variance(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False, root: bool = False
) -> Tensor:
    axes = list(dim or range(x.dim()))
    count = math.prod(x.shape[axis] for axis in axes)
    divisor = torch.scalar_tensor(count, dtype=x.dtype) - (1 if correction is None else correction)
    centered = x - x.mean(axes, keepdim=True)
    if root:  # as a norm, whose gradient at zero is 0 and not NaN
        return torch.linalg.vector_norm(centered, 2, axes, keepdim) / divisor.sqrt()
    return (centered * centered).sum(axes, keepdim) / divisor


def _one_hot(classes: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        raise ValueError("one_hot needs num_classes, or its width would depend on the data")
    return classes.new_zeros(*classes.shape, num_classes).scatter(-1, classes.unsqueeze(-1), 1)


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.squeeze(dim) for part in x.split_with_sizes([1] * int(x.shape[dim]), dim)]


def _marked_draw(distribution: str, shape: Sequence[int]) -> Tensor:
    marker = markers.uniform_like if distribution == "uniform" else markers.normal_like
    draws: Tensor = marker(torch.zeros(shape, dtype=torch.float32))
    return draws


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **losses.DECOMPOSITIONS,
    **{operator: functools.partial(sample, _marked_draw) for operator, sample in randomness.SAMPLERS.items()},
    aten.scaled_dot_product_attention.default: _attention,
    aten.group_norm.default: _group_norm,
    aten.max.dim: functools.partial(_with_position, torch.argmax),
    aten.min.dim: functools.partial(_with_position, torch.argmin),
    aten.clamp.Tensor: _clamp_between_tensors,
    aten.clamp_min.Tensor: lambda x, bound: _clamp_between_tensors(x, min=bound),
    aten.clamp_max.Tensor: lambda x, bound: _clamp_between_tensors(x, max=bound),
    aten.clamp_min.default: lambda x, bound: x.clamp(min=bound),
    aten.clamp_max.default: lambda x, bound: x.clamp(max=bound),
    aten.relu6.default: lambda x: aten.hardtanh(x, 0, 6),
    aten.log_sigmoid.default: lambda x: -aten.softplus(-x),
    aten.var.correction: _variance,
    aten.std.correction: functools.partial(_variance, root=True),
    aten.one_hot.default: _one_hot,
    aten.unbind.int: _unbind,
}

# For these, PyTorch's own decomposition is used instead of the stock translation.
PREFER_DECOMPOSITION = (
    aten.chunk.default,  # ONNX cuts uneven chunks differently
    aten.split.default,
    aten.split.Tensor,
    aten.unsafe_split.Tensor,
    aten.einsum.default,
    aten.bilinear.default,
    aten.dropout.default,
    aten.roll.default,
    aten.im2col.default,
    aten.col2im.default,
)
