"""Losses in terms of simpler operators. The stock translations drop arguments, label smoothing among them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.compat import assume
from ort_trainer._torch.operators import markers

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _along_classes(weight: Tensor, scores: Tensor) -> Tensor:
    return weight.view([-1] + [1] * max(scores.dim() - 2, 0))


def _negative_log_likelihood(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    axis = min(1, scores.dim() - 1)
    target = target.long() if scores.dim() > 1 else target.long().reshape(())
    # Gathering would take fewer labels than rows. These become guards, so that such a batch is refused.
    for size, wanted in zip(target.shape, (*scores.shape[:axis], *scores.shape[axis + 1 :]), strict=True):
        assume(size == wanted)
    counted = target != ignore_index
    classes = target * counted
    losses = -scores.gather(axis, classes.unsqueeze(axis)).squeeze(axis)
    shares = counted.to(scores.dtype)
    if weight is not None:
        shares = shares * weight.index_select(0, classes.flatten()).view(classes.shape)
        losses = losses * shares
    if smoothing:
        weighted = scores if weight is None else scores * _along_classes(weight, scores)
        losses = losses * (1 - smoothing) - weighted.mean(axis) * smoothing
    losses = torch.where(counted, losses, 0.0)
    return losses.sum() / shares.sum() if reduction == _MEAN else reduced(losses, reduction)


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if logits.dim() == 2 and not target.is_floating_point() and weight is None and not label_smoothing:
        assume(logits.shape[0] == target.shape[0])
        return markers.cross_entropy(logits, target.long(), reduction, ignore_index)
    axis = min(1, logits.dim() - 1)
    scores = logits.log_softmax(axis)
    if not target.is_floating_point():
        return _negative_log_likelihood(scores, target, weight, reduction, ignore_index, label_smoothing)
    if weight is not None:
        scores = scores * _along_classes(weight, scores)
    losses = -(scores * target).sum(axis)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - scores.mean(axis) * label_smoothing
    return reduced(losses, reduction)


def _binary_cross_entropy(
    chance: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    # PyTorch bounds the logarithms at -100 and the slope's divisor at 1e-12, each in its own way. So the value is
    # computed from a constant, and the slope comes in through a term that is zero.
    fixed = markers.stop(chance)
    losses = (target - 1) * torch.log1p(-fixed).clamp(min=-100) - target * torch.log(fixed).clamp(min=-100)
    losses = losses + (chance - fixed) * markers.stop((fixed - target) / ((1 - fixed) * fixed).clamp(min=1e-12))
    return reduced(losses if weight is None else losses * weight, reduction)


def _binary_cross_entropy_with_logits(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    surprise = aten.softplus(-logits)
    losses = (1 - target) * logits
    if pos_weight is not None:
        surprise = surprise * ((pos_weight - 1) * target + 1)
    losses = losses + surprise
    return reduced(losses if weight is None else losses * weight, reduction)


def _gaussian_negative_log_likelihood(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var.unsqueeze(-1) if var.dim() < input.dim() else var
    # PyTorch raises for a negative variance, which here makes the step non-finite. Its bound leaves the slope alone.
    var = (var - var.detach()) * torch.where(var < 0, math.nan, 1.0) + var.clamp(min=eps).detach()
    losses = (var.log() + (input - target) ** 2 / var + full * math.log(math.tau)) / 2
    return reduced(losses, ("none", "mean", "sum").index(reduction))


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    # PyTorch's own decomposition also counts the labels after the first -1.
    if x.dim() == 0:
        return x * 0
    if x.dim() == 1:
        return _multilabel_margin(x[None], target.view(1, -1), _SUM)
    listed = (target < 0).cumsum(-1) == 0
    rows, places = listed.nonzero().unbind(1)  # so the work grows with the labels, not with the square of the classes
    classes = target[rows, places].unsqueeze(1)
    is_other = torch.zeros_like(x).scatter_add(-1, target * listed, listed.to(x.dtype)) == 0
    scores = x.index_select(0, rows)
    margins = torch.where(is_other.index_select(0, rows), 1 - scores.gather(1, classes) + scores, 0.0).relu()
    return reduced(x.new_zeros(x.shape[0]).scatter_add(0, rows, margins.mean(-1)), reduction)


def _mean_squared_error(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return reduced((x - target) ** 2, reduction)


def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    error = x - target
    if error.dtype == torch.float32 and isinstance(delta, int | float):
        return reduced(markers.huber(error, delta), reduction)
    is_far = error.abs() >= delta
    near = error.masked_fill(is_far, 0)  # squaring an infinite error would make its gradient NaN
    return reduced(torch.where(is_far, delta * (error.abs() - delta / 2), near * near / 2), reduction)


def _smooth_absolute_error(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    return _huber(x, target, reduction, beta) / beta if beta else reduced((x - target).abs(), reduction)


# For the trace, by the function that the model calls.
REWRITES: dict[Any, Callable[..., Any]] = {torch.nn.functional.gaussian_nll_loss: _gaussian_negative_log_likelihood}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.nll_loss_nd.default: _negative_log_likelihood,
    aten.nll_loss.default: _negative_log_likelihood,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.binary_cross_entropy_with_logits.default: _binary_cross_entropy_with_logits,
    aten.multilabel_margin_loss.default: _multilabel_margin,
    aten.mse_loss.default: _mean_squared_error,
    aten.huber_loss.default: _huber,
    aten.smooth_l1_loss.default: _smooth_absolute_error,
}
