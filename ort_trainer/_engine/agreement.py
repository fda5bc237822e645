"""Checks that the ranks are copies of each other. Each function gets the same data on every rank."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_trainer._base.errors import CheckpointError, ConfigError
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device

_SAMPLES = 8


class RankState(NamedTuple):
    """Where a rank is as it ends a step. Unless all agree, their weights would part."""

    step: float
    optimization_step: float
    accumulated: float
    closes: float  # whether the step ends its accumulation window
    learning_rate: float  # of all groups together
    loss_scale: float
    norm_limit: float  # the lowest of all groups
    sums_losses: float
    trainable: float = 0  # a checksum of names and shapes


_DIFFERENCES = {
    "closes": "gradient_accumulation_steps",
    "accumulated": "the position in the accumulation window",
    "learning_rate": "the learning rate",
    "loss_scale": "the loss scale",
    "norm_limit": "the norm that gradients are clipped to",
    "sums_losses": "batch.reduction",
    "trainable": "which weights train",
}
_WITHOUT_VALUES = ("closes", "sums_losses", "trainable")


def check_rank_states(states: Sequence[Sequence[float]], after_load: bool) -> None:
    for rank, state in enumerate(states):
        for field, first, other in zip(RankState._fields, states[0], state, strict=True):
            if first != other and not (math.isnan(first) and math.isnan(other)):
                values = "" if field in _WITHOUT_VALUES else f" ({first:.15g} and {other:.15g})"
                raise _difference_error(rank, _DIFFERENCES.get(field, field) + values, after_load)


def outline(tensors: Mapping[str, TensorRef]) -> dict[str, str]:
    """Describes each tensor's type and shape."""
    return {name: f"torch.{ref.dtype.numpy().name} of shape {list(ref.shape)}" for name, ref in tensors.items()}


def check_outlines(outlines: Sequence[Mapping[str, Any]]) -> None:
    first = outlines[0]
    for rank, other in enumerate(outlines):
        for name in (*first, *other):
            if first.get(name) != other.get(name):
                raise ConfigError(
                    f"{name!r} is {first.get(name, 'absent')} on rank 0, but {other.get(name, 'absent')} on rank "
                    f"{rank}. Every rank needs the same model, optimizer and options."
                )


def samples(weights: Mapping[str, TensorRef], device: Device) -> dict[str, list[float]]:
    """Returns a few values of each weight: enough to tell another initialization or checkpoint."""
    return {
        name: device.strided_to_host(weight, weight.size // _SAMPLES + 1).astype(float).tolist()
        for name, weight in weights.items()
        if weight.dtype.is_floating_point()
    }


def check_samples(sampled: Sequence[Mapping[str, list[float]]], after_load: bool) -> None:
    for rank, other in enumerate(sampled):
        for name, values in sampled[0].items():
            # Ranks on unlike processors round their updates differently, which adds up over a long run.
            drift = 1e-5 + 1e-3 * max(filter(math.isfinite, map(abs, values)), default=0)
            if not np.allclose(values, other[name], rtol=0, atol=drift, equal_nan=True):
                raise _difference_error(rank, f"the values of {name!r}", after_load)


def _difference_error(rank: int, difference: str, after_load: bool) -> Exception:
    problem = f"Ranks 0 and {rank} differ in {difference}."
    if after_load:
        return CheckpointError(f"{problem} Every rank must load from the same save.")
    return ConfigError(f"{problem} Once the trainer is made, every rank must make the same changes.")
