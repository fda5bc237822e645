"""PyTorch operators in terms of simpler ones, where the stock translation has another gradient, value or speed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._export import indexing, losses, markers, pooling, randomness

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


def _cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / (norm - markers.stop(norm) + markers.stop(norm.clamp(min=eps)))  # the bound leaves the slope alone

    a, b = torch.broadcast_tensors(a, b)
    return (unit(a) * unit(b)).sum(dim)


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


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    sees_any = (x != -math.inf).any(dim, keepdim=True)
    return torch.where(sees_any, x, 0.0).softmax(dim, dtype=dtype) * sees_any


def _distances(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    return distances


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear((a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def _over_all_axes_by_default(operator: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if x.dim() == 0:
        return x.clone()
    return NotImplemented if dim else operator(x, list(range(x.dim())), keepdim)


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not dim or not x.dim():  # here the stock translation would forget keepdim
        return aten.linalg_vector_norm(x.reshape(-1), ord, [0], dtype=dtype).view([1] * x.dim() * keepdim)
    if ord in (0, 1, 2) or math.isinf(ord):
        return NotImplemented
    # Zeros are kept out of both powers, whose slopes there are infinite. PyTorch's gradient is 0.
    size = x.to(dtype or x.dtype).abs()
    total = torch.where(size == 0, 0.0 if ord > 0 else math.inf, size.masked_fill(size == 0, 1) ** ord).sum(
        dim, keepdim
    )
    is_zero = (total == 0) if ord > 0 else total.isinf()
    return (total.masked_fill(is_zero, 1) ** (1 / ord)).masked_fill(is_zero, 0)


def _marked_draw(distribution: str, shape: Sequence[int]) -> Tensor:
    marker = markers.uniform_like if distribution == "uniform" else markers.normal_like
    draws: Tensor = marker(torch.zeros(shape, dtype=torch.float32))
    return draws


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **indexing.DECOMPOSITIONS,
    **losses.DECOMPOSITIONS,
    **pooling.DECOMPOSITIONS,
    **{operator: functools.partial(sample, _marked_draw) for operator, sample in randomness.SAMPLERS.items()},
    aten.scaled_dot_product_attention.default: _attention,
    aten.group_norm.default: _group_norm,
    aten._safe_softmax.default: _safe_softmax,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.cdist.default: _distances,
    aten.bilinear.default: _bilinear,
    aten.amax.default: functools.partial(_over_all_axes_by_default, aten.amax.default),
    aten.amin.default: functools.partial(_over_all_axes_by_default, aten.amin.default),
    aten.cosine_similarity.default: _cosine_similarity,
    aten.clamp_min.Tensor: lambda x, bound: x.clamp(min=bound),
    aten.clamp_max.Tensor: lambda x, bound: x.clamp(max=bound),
    aten.clamp_min.default: lambda x, bound: x.clamp(min=bound),
    aten.clamp_max.default: lambda x, bound: x.clamp(max=bound),
    aten.relu6.default: lambda x: aten.hardtanh(x, 0, 6),
    aten.log_sigmoid.default: lambda x: -aten.softplus(-x),
    aten.var.correction: _variance,
    aten.std.correction: functools.partial(_variance, root=True),
}

# For these, PyTorch's own decomposition is used instead of the stock translation.
PREFER_DECOMPOSITION = (
    aten.chunk.default,  # ONNX cuts uneven chunks differently
    aten.split.default,
    aten.split.Tensor,
    aten.unsafe_split.Tensor,
    aten.einsum.default,
    aten.dropout.default,
    aten.roll.default,
    aten.pixel_unshuffle.default,
    aten.grid_sampler.default,
    aten.grid_sampler_2d.default,
    # These would use running statistics in training mode.
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten.native_group_norm.default,
    aten.special_erfcx.default,  # has none, and so is refused: the translation overflows
    *(overload for op in (aten.atleast_1d, aten.atleast_2d, aten.atleast_3d) for overload in (op.default, op.Sequence)),
    aten.im2col.default,
    aten.col2im.default,
)
