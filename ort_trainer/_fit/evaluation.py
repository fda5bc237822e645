"""One pass over the evaluation loader: the mean loss, and the user's metrics."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._fit.config import is_metric_object
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.monitor import Figures
from ort_trainer._fit.protocols import Generators, Pair
from ort_trainer._fit.resumable_loader import END
from ort_trainer._fit.signals import Interrupted


def evaluate(context: FitContext, generators: Generators) -> Figures:
    """Returns the figures for the samples of all ranks, and leaves the generators as they were. Raises Interrupted."""
    before = generators.state()
    try:
        return _Evaluation(context).run()
    finally:
        generators.restore(before)


class _Evaluation:
    def __init__(self, context: FitContext) -> None:
        self._context = context
        self._scoring = context.framework.scoring
        metrics = context.config.metrics_by_key
        self._objects = {key: metric for key, metric in metrics.items() if is_metric_object(metric)}
        self._functions = {key: metric for key, metric in metrics.items() if key not in self._objects}
        # An object that does not merge the ranks' states by itself is given the batches of all ranks.
        self._needing_all = {
            key: metric
            for key, metric in self._objects.items()
            if context.ranks.size > 1 and not self._scoring.merges_ranks(metric)
        }
        self._needing_own = {key: metric for key, metric in self._objects.items() if key not in self._needing_all}
        self._pairs: list[Pair] = []  # this rank's, if an object needs those of all
        self._totals = dict.fromkeys(["eval_loss", *self._functions], 0.0)
        self._samples = 0

    def run(self) -> Figures:
        ranks = self._context.ranks
        totals, counts, pair_counts, signals = zip(*ranks.run_on_all(self._tally), strict=True)
        if any(signals):
            self._context.stop.request(max(signals))
            raise Interrupted
        if not any(counts):
            raise ConfigError("eval_loader gave no batches. It must give them each time it is iterated.")
        for index in range(max(pair_counts)):
            shares = self._scoring.gather(self._pairs[index : index + 1])
            pairs = [pair for share in shares for pair in share]
            ranks.run_on_all(functools.partial(self._update, self._needing_all, pairs))
        figures = {key: sum(total[key] for total in totals) / sum(counts) for key in self._totals}
        for key, metric in self._objects.items():
            # The first rank's figures count, so that all ranks decide alike.
            figures |= ranks.run_on_all(functools.partial(self._compute, key, metric))[0]
        return {key: value if math.isfinite(value) else math.nan for key, value in figures.items()}

    def _tally(self) -> tuple[Figures, int, int, int]:
        """Returns this rank's sums, its numbers of samples and of kept pairs, and the signal that ended it or 0."""
        stop = self._context.stop
        signal = 0
        for metric in self._objects.values():
            metric.reset()
        try:
            iterator = stop.load(iter, self._context.config.eval_loader)
            stop.shield_from_workers()
            while (batch := stop.load(next, iterator, END)) is not END:
                stop.shield_from_workers()
                self._add(batch)
        except Interrupted:
            signal = stop.number
        return self._totals, self._samples, len(self._pairs), signal

    def _add(self, batch: Any) -> None:
        trainer = self._context.trainer
        framework = self._context.framework
        samples = framework.count_samples(batch)
        self._samples += samples
        with self._scoring.recording():
            results = trainer.eval_step(batch)
            self._totals["eval_loss"] += samples * framework.loss_in(results, trainer)
            if not (self._functions or self._objects):
                return
            pair = self._scoring.recorded_pair(trainer)
        for key, function in self._functions.items():
            self._totals[key] += samples * self._scoring.apply(key, function, pair)
        self._update(self._needing_own, [pair])
        if self._needing_all:
            self._pairs.append(self._scoring.on_host(pair))

    def _update(self, objects: Mapping[str, Any], pairs: list[Pair]) -> None:
        for pair in pairs:
            for metric in objects.values():
                self._scoring.update(metric, pair)

    def _compute(self, key: str, metric: Any) -> Figures:
        value = metric.compute()
        values = {f"{key}_{part}": one for part, one in value.items()} if isinstance(value, Mapping) else {key: value}
        return {name: self._scoring.as_number(name, one) for name, one in values.items()}
