"""PyTorch operators in terms of simpler ones, where the stock translation has another gradient, value or speed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.compat import decomposition_table
from ort_trainer._torch.operators import (
    clamping,
    complex_numbers,
    elementary,
    embeddings,
    folds,
    fourier,
    grids,
    grouped,
    indexing,
    losses,
    markers,
    matrices,
    ordering,
    orthogonal,
    packing,
    pooling,
    promotion,
    quantization,
    randomness,
    ranges,
    reductions,
    resizing,
    special,
    spectrograms,
)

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
    # The pattern in `_compile/fusions/attention.py` makes one node of this again, as it does of a model's own formula.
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
    width = -1 if scale is None else scale.shape[0] // groups  # the kernel needs a fixed number of channels
    rows = x.unflatten(1, (groups, width))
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


def _gated_halves(x: Tensor, dim: int = -1) -> Tensor:
    """The stock translation leaves it unknown that the halves have one size."""
    axis = dim % x.dim()
    values, gates = x.unflatten(axis, (2, x.shape[axis] // 2)).unbind(axis)
    return values * gates.sigmoid()


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    sees_any = (x != -math.inf).any(dim, keepdim=True)
    return torch.where(sees_any, x, 0.0).softmax(dim, dtype=dtype) * sees_any


def _distances(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    return distances


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear((a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def _conv3d(x: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any) -> Any:
    """The stock translation makes up a bias of the wrong shape."""
    return aten.conv3d.default(x, weight, weight.new_zeros(weight.shape[0]), *args) if bias is None else NotImplemented


def _marked_draw(distribution: str, shape: Sequence[int]) -> Tensor:
    marker = markers.uniform_like if distribution == "uniform" else markers.normal_like
    draws: Tensor = marker(torch.zeros(shape, dtype=torch.float32))
    return draws


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **clamping.DECOMPOSITIONS,
    **complex_numbers.DECOMPOSITIONS,
    **elementary.DECOMPOSITIONS,
    **grids.DECOMPOSITIONS,
    **grouped.DECOMPOSITIONS,
    **embeddings.DECOMPOSITIONS,
    **folds.DECOMPOSITIONS,
    **fourier.DECOMPOSITIONS,
    **indexing.DECOMPOSITIONS,
    **losses.DECOMPOSITIONS,
    **packing.DECOMPOSITIONS,
    **matrices.DECOMPOSITIONS,
    **ordering.DECOMPOSITIONS,
    **orthogonal.DECOMPOSITIONS,
    **pooling.DECOMPOSITIONS,
    **promotion.DECOMPOSITIONS,
    **quantization.DECOMPOSITIONS,
    **ranges.DECOMPOSITIONS,
    **reductions.DECOMPOSITIONS,
    **resizing.DECOMPOSITIONS,
    **special.DECOMPOSITIONS,
    **spectrograms.DECOMPOSITIONS,
    aten.multi_margin_loss.default: clamping.with_flat_clamps(decomposition_table[aten.multi_margin_loss.default]),
    **{operator: functools.partial(sample, _marked_draw) for operator, sample in randomness.SAMPLERS.items()},
    aten.scaled_dot_product_attention.default: _attention,
    aten.group_norm.default: _group_norm,
    aten._safe_softmax.default: _safe_softmax,
    aten.conv3d.default: _conv3d,
    aten.glu.default: _gated_halves,
    aten.cdist.default: _distances,
    aten.bilinear.default: _bilinear,
    aten.cosine_similarity.default: _cosine_similarity,
    aten.log_sigmoid.default: lambda x: -aten.softplus(-x),
}

# For each sampler that writes into its first argument, what it writes.
IN_PLACE_DRAWS: dict[Any, Callable[..., Any]] = {
    operator: functools.partial(sample, _marked_draw) for operator, sample in randomness.IN_PLACE_SAMPLERS.items()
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
    # These would use running statistics in training mode.
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten.native_group_norm.default,
    *(overload for op in (aten.atleast_1d, aten.atleast_2d, aten.atleast_3d) for overload in (op.default, op.Sequence)),
    # These are other names, whose translations would miss the casts of the usual ones.
    *(overload for op in (aten.divide, aten.multiply, aten.subtract) for overload in (op.Tensor, op.Scalar)),
    *(op.Tensor for op in (aten.greater, aten.greater_equal, aten.less, aten.less_equal)),
    *(op.default for op in (aten.concat, aten.concatenate, aten.special_erf)),
)
