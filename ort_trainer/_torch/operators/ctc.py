"""The loss of connectionist temporal classification, by the forward-backward algorithm.

A target of L labels has 2L + 1 states: its labels, with blanks around them. All tensors of states are
[frames, batch, states], for the longest target.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._graph import DOMAIN
from ort_trainer._torch.compat import assume
from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.emitting import emit
from ort_trainer._torch.operators.indexing import failing_unless
from ort_trainer._torch.operators.losses import reduced

# The log-probability of what cannot happen. With -inf, the recursion's differences would be NaN.
_NEVER = -1e30
_MEAN = 1


def _log_of(is_possible: Tensor, dtype: torch.dtype) -> Tensor:
    return (~is_possible).to(dtype) * _NEVER


class _Alignments(torch.autograd.Function):
    """The negative log-likelihood of each target. `labels` is padded with blanks, and has a spare column."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, labels: Tensor, lengths: Tensor, is_frame: Tensor, *settings: Any) -> Any:
        blank, zero_infinity = settings
        dtype = log_probs.dtype
        classes = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
        states = torch.arange(classes.shape[1])
        # After its last frame, a sample emits blanks with certainty. So all paths end at the same frame.
        emissions = log_probs.gather(2, classes.expand(log_probs.shape[0], -1, -1)).clamp(min=_NEVER)
        emissions = torch.where(is_frame, emissions, _log_of(states % 2 == 0, dtype))
        # A path may skip the blank between two labels that differ.
        skips_in, skips_out = (
            _log_of(classes != classes.index_select(1, (states + step) % classes.shape[1]), dtype) for step in (-2, 2)
        )
        first = _log_of(states == 0, dtype).expand(classes.shape)
        last = _log_of(states == 2 * lengths.unsqueeze(1), dtype)
        ahead = markers.ctc_arrivals(emissions, first, skips_in, False) + emissions
        is_end = (states // 2 + states % 2) == lengths.unsqueeze(1)  # the last label, and the blank after it
        losses = -(ahead[-1] + _log_of(is_end, dtype)).logsumexp(1)
        is_impossible = losses > -_NEVER / 2
        ctx.save_for_backward(log_probs, classes, is_frame, emissions, ahead, last, skips_out, is_impossible)
        ctx.zero_infinity = zero_infinity
        return losses.masked_fill(is_impossible, 0.0 if zero_infinity else math.inf)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        log_probs, classes, is_frame, emissions, ahead, last, skips_out, is_impossible = ctx.saved_tensors
        shares = (ahead + markers.ctc_arrivals(emissions, last, skips_out, True)).softmax(2)
        expected = torch.zeros_like(log_probs).scatter_add(2, classes.expand(shares.shape), shares)
        grad = grad.masked_fill(is_impossible, 0.0 if ctx.zero_infinity else math.nan)
        # PyTorch adds the probabilities to the true gradient. The gradient of a log_softmax takes them out again.
        slopes = torch.where(is_frame, (log_probs.exp() - expected) * grad.unsqueeze(1), 0.0)
        return slopes, None, None, None, None, None


def _as_lengths(lengths: Any, batch: Any) -> Tensor:
    vector: Tensor = lengths.long() if isinstance(lengths, Tensor) else torch.tensor(lengths, dtype=torch.int64)
    assume(vector.numel() == batch)
    return vector.reshape(batch)


def _padded_labels(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Returns a row for each sample, from such rows or from all targets in one vector."""
    if targets.dim() == 1:
        is_valid = lengths.sum() == targets.shape[0]
        starts = lengths.cumsum(0) - lengths
    else:
        assume(targets.shape[0] == lengths.shape[0])
        is_valid = lengths <= targets.shape[1]
        starts = torch.arange(targets.shape[0]) * targets.shape[1]
    lengths = failing_unless(is_valid & (lengths >= 0), lengths)
    longest = lengths.max().item()
    assume(longest >= 0)
    positions = torch.arange(longest + 1)
    sources = (starts.unsqueeze(1) + positions + 1) * (positions < lengths.unsqueeze(1))
    return torch.cat([torch.full((1,), blank), targets.long().flatten()])[sources]


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    is_batched = log_probs.dim() == 3
    log_probs = log_probs if is_batched else log_probs.unsqueeze(1)
    frames, batch, _ = log_probs.shape
    input_lengths = _as_lengths(input_lengths, batch)
    input_lengths = failing_unless((input_lengths >= 0) & (input_lengths <= frames), input_lengths)
    target_lengths = _as_lengths(target_lengths, batch)
    labels = _padded_labels(targets, target_lengths, blank)
    is_frame = (torch.arange(frames).unsqueeze(1) < input_lengths).unsqueeze(2)
    losses = _Alignments.apply(log_probs, labels, target_lengths, is_frame, blank, zero_infinity)
    if reduction == _MEAN:
        losses = losses / target_lengths.clamp(min=1)
    return reduced(losses if is_batched else losses[0], reduction)


def _arrivals(emissions: Any, first: Any, skips: Any, reverse: bool) -> Any:
    return emit(DOMAIN, "CtcArrivals", [emissions, first, skips], {"reverse": int(reverse), "never": _NEVER})[0]


REWRITES: dict[Any, Callable[..., Any]] = {torch.ctc_loss: _ctc_loss}
TRANSLATIONS: dict[Any, Callable[..., Any]] = {markers.ctc_arrivals: _arrivals}
