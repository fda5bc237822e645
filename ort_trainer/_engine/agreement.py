"""Checks that the ranks are copies of each other. Each function gets the same data on every rank."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ort_trainer._base.errors import CheckpointError, ConfigError

_SAMPLES = 8


class Standing(NamedTuple):
    """Where a rank is as it ends a step. Unless all stand alike, their weights would part."""

    step: float
    optimization_step: float
    accumulated: float
    closes_window: float
    learning_rate: float  # of all groups together
    loss_scale: float
    norm_limit: float  # the lowest of all groups
    sums_window: float
    trainable: float = 0  # a checksum of names and shapes


_DIFFERENCES = {
    "closes_window": "gradient_accumulation_steps",
    "accumulated": "the position in the accumulation window",
    "learning_rate": "the learning rate",
    "loss_scale": "the loss scale",
    "norm_limit": "the norm that gradients are clipped to",
    "sums_window": "batch.reduction",
    "trainable": "which weights train",
}
_WITHOUT_VALUES = ("closes_window", "sums_window", "trainable")


def check_standings(standings: Sequence[Sequence[float]], after_load: bool) -> None:
    for rank, standing in enumerate(standings):
        for field, first, other in zip(Standing._fields, standings[0], standing, strict=True):
            if first != other and not (math.isnan(first) and math.isnan(other)):
                values = "" if field in _WITHOUT_VALUES else f" ({first:.15g} and {other:.15g})"
                raise _parting(rank, _DIFFERENCES.get(field, field) + values, after_load)


def outline(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: f"{tensor.dtype} of shape {list(tensor.shape)}" for name, tensor in tensors.items()}


def check_outlines(outlines: Sequence[Mapping[str, Any]]) -> None:
    first = outlines[0]
    for rank, other in enumerate(outlines):
        for name in (*first, *other):
            if first.get(name) != other.get(name):
                raise ConfigError(
                    f"{name!r} is {first.get(name, 'absent')} on rank 0, but {other.get(name, 'absent')} on rank "
                    f"{rank}. Every rank needs the same model, optimizer and options."
                )


def samples(weights: Mapping[str, Tensor]) -> dict[str, list[float]]:
    """A few values of each weight: enough to tell another initialization or checkpoint."""
    flat = {name: weight.detach().reshape(-1) for name, weight in weights.items() if weight.is_floating_point()}
    return {name: values[:: len(values) // _SAMPLES + 1].tolist() for name, values in flat.items()}


def check_samples(sampled: Sequence[Mapping[str, list[float]]], after_load: bool) -> None:
    for rank, other in enumerate(sampled):
        for name, values in sampled[0].items():
            # Ranks on unlike processors round their updates differently, which adds up over a long run.
            drift = 1e-5 + 1e-3 * max(filter(math.isfinite, map(abs, values)), default=0)
            if not np.allclose(values, other[name], rtol=0, atol=drift, equal_nan=True):
                raise _parting(rank, f"the values of {name!r}", after_load)


def _parting(rank: int, difference: str, after_load: bool) -> Exception:
    problem = f"Ranks 0 and {rank} differ in {difference}."
    if after_load:
        return CheckpointError(f"{problem} Every rank must load from the same save.")
    return ConfigError(f"{problem} Once the trainer is made, every rank must make the same changes.")
