"""PyTorch functions that take a number as a setting, written with arithmetic so that the number may vary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ort_trainer._torch.compat import cross_entropy_loss, huber_loss, leaky_relu, smooth_l1_loss
from ort_trainer._torch.operators.losses import reduced


def _leaky_relu(input: Tensor, negative_slope: Any) -> Tensor:
    return torch.where(input > 0, input, input * negative_slope)


def _softplus(input: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    result: Tensor = functional.softplus(input * beta, 1.0, float(threshold)) / beta
    return result


def _cross_entropy(
    logits: Tensor, target: Tensor, weight: Any, reduction: Any, ignore_index: Any, smoothing: Any
) -> Tensor | None:
    """Interpolates between no label smoothing and full smoothing, since the loss is linear in it."""
    if isinstance(smoothing, int | float) or not 0 <= smoothing <= 1:
        return None
    plain, uniform = (cross_entropy_loss(logits, target, weight, reduction, ignore_index, end) for end in (0.0, 1.0))
    loss: Tensor = plain * (1 - smoothing) + uniform * smoothing
    return loss


def _huber(input: Tensor, target: Tensor, reduction: int, delta: Any) -> Tensor | None:
    if not delta > 0:
        return None
    distance = (input - target).abs()
    return reduced(torch.where(distance < delta, distance.square() / 2, (distance - delta / 2) * delta), reduction)


def _smooth_l1(input: Tensor, target: Tensor, reduction: int, beta: Any) -> Tensor | None:
    loss = _huber(input, target, reduction, beta)
    return None if loss is None else loss / beta


def _margin_ranking(a: Tensor, b: Tensor, target: Tensor, margin: Any, reduction: int) -> Tensor:
    return reduced((target * (b - a) + margin).clamp_min(0), reduction)


def _triplet_margin(anchor: Tensor, positive: Tensor, negative: Tensor, margin: Any, *rest: Any) -> Tensor:
    p, epsilon, swap, reduction = rest
    near, far = (torch.pairwise_distance(anchor, other, p, epsilon) for other in (positive, negative))
    if swap:
        far = torch.minimum(far, torch.pairwise_distance(positive, negative, p, epsilon))
    return reduced((near + margin - far).clamp_min(0), reduction)


# Each returns None if it cannot take the number that varies.
FORMS: dict[Any, Callable[..., Tensor | None]] = {
    leaky_relu: _leaky_relu,
    functional.leaky_relu_: lambda x, slope: x.copy_(_leaky_relu(x.clone(), slope)),
    functional.softplus: _softplus,
    cross_entropy_loss: _cross_entropy,
    huber_loss: _huber,
    smooth_l1_loss: _smooth_l1,
    torch.margin_ranking_loss: _margin_ranking,
    torch.triplet_margin_loss: _triplet_margin,
}
