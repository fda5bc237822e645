"""Trained weights that the forward pass edits, as when it clamps them. Their update starts from the new values."""

import contextlib
from collections.abc import Collection, Iterator

from ort_trainer._runtime.device import Device
from ort_trainer._runtime.runs import Outcome


@contextlib.contextmanager
def applied_edits(names: Collection[str], outcome: Outcome, device: Device) -> Iterator[None]:
    """Gives these weights their new values, and takes that back if the update fails."""
    weights = [outcome.state[name] for name in names]
    backups = [device.empty(weight.shape, weight.dtype) for weight in weights]
    device.copy(backups, weights)
    try:
        device.copy(weights, [outcome.buffers[name] for name in names])
        yield
    except BaseException:
        device.copy(weights, backups)
        raise
