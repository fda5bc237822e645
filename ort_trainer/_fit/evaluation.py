"""The mean loss over an evaluation loader."""

import math
from collections.abc import Callable
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._fit.batches import sample_count
from ort_trainer._fit.resumable_loader import END
from ort_trainer._fit.signals import Interrupted, StopSignals
from ort_trainer._fit.team import Team
from ort_trainer._torch.generators import Generators


def evaluate(
    loader: Any, loss_on: Callable[[Any], float], generators: Generators, stop: StopSignals, team: Team
) -> float | None:
    """Over the samples of all ranks, or None if a stop cut it short. It leaves the generators as they were."""
    before = generators.state()
    try:
        tallies = team.each(lambda: _tally(loader, loss_on, stop))
    finally:
        generators.restore(before)
    if signal := max(signal for _, _, signal in tallies):
        stop.request(signal)
        return None
    if not (count := sum(count for _, count, _ in tallies)):
        raise ConfigError("eval_loader gave no batches. It must give them each time it is iterated.")
    total = sum(total for total, _, _ in tallies)
    return total / count if math.isfinite(total) else math.nan


def _tally(loader: Any, loss_on: Callable[[Any], float], stop: StopSignals) -> tuple[float, int, int]:
    total, count = 0.0, 0
    try:
        iterator = stop.load(iter, loader)
        stop.shield_from_workers()
        while (batch := stop.load(next, iterator, END)) is not END:
            stop.shield_from_workers()
            samples = sample_count(batch)
            total, count = total + loss_on(batch) * samples, count + samples
    except Interrupted:
        return total, count, stop.number
    return total, count, 0
