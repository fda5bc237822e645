"""The mean loss over the evaluation loader."""

import math

from ort_trainer._base.errors import ConfigError
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.protocols import Generators
from ort_trainer._fit.resumable_loader import END
from ort_trainer._fit.signals import Interrupted


def evaluate(context: FitContext, generators: Generators) -> float:
    """Returns the mean over the samples of all ranks, and leaves the generators as they were. Raises Interrupted."""
    before = generators.state()
    try:
        totals, counts, signals = zip(*context.ranks.run_on_all(lambda: _tally(context)), strict=True)
    finally:
        generators.restore(before)
    if any(signals):
        context.stop.request(max(signals))
        raise Interrupted
    if not any(counts):
        raise ConfigError("eval_loader gave no batches. It must give them each time it is iterated.")
    mean: float = sum(totals) / sum(counts)
    return mean if math.isfinite(mean) else math.nan


def _tally(context: FitContext) -> tuple[float, int, int]:
    """Returns this rank's sum of losses, its number of samples, and the signal that cut it short or 0."""
    stop = context.stop
    total = 0.0
    count = 0
    try:
        iterator = stop.load(iter, context.config.eval_loader)
        stop.shield_from_workers()
        while (batch := stop.load(next, iterator, END)) is not END:
            stop.shield_from_workers()
            samples = context.framework.count_samples(batch)
            total += samples * context.framework.loss_in(context.trainer.eval_step(batch), context.trainer)
            count += samples
    except Interrupted:
        return total, count, stop.number
    return total, count, 0
