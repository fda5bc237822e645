"""What "best" means for a run, and how long ago it was."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

Figures = dict[str, float]  # of one evaluation, by their keys in the history


class Monitor(NamedTuple):
    name: str = "eval_loss"
    mode: str = "min"

    def cost(self, figures: Mapping[str, Any]) -> float:
        """Returns a number that is lower for a better evaluation, and infinite if the value is absent or not finite."""
        value = figures.get(self.name)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


class Standing(TypedDict):
    """Plain data, never changed once made. Checkpoints hold it, so its keys must stay."""

    monitor: str
    mode: str
    best: float | None
    best_step: int | None
    misses: int  # evaluations since the best


def monitor_of(standing: Mapping[str, Any] | None) -> Monitor:
    return Monitor() if standing is None else Monitor(standing["monitor"], standing["mode"])


def best_cost(standing: Standing) -> float:
    return monitor_of(standing).cost({standing["monitor"]: standing["best"]})


def after_evaluation(standing: Standing, step: int, figures: Mapping[str, Any]) -> Standing:
    if monitor_of(standing).cost(figures) < best_cost(standing):
        return {**standing, "best": figures[standing["monitor"]], "best_step": step, "misses": 0}
    return {**standing, "misses": standing["misses"] + 1}


def standing_from(rows: Iterable[Mapping[str, Any]], monitor: Monitor) -> Standing:
    """Works it out from the history, for a run that has so far monitored something else, or nothing."""
    standing = Standing(monitor=monitor.name, mode=monitor.mode, best=None, best_step=None, misses=0)
    for row in rows:
        if monitor.name in row:
            standing = after_evaluation(standing, row["step"], row)
    return standing


def finite(figures: Mapping[str, Any]) -> Figures:
    return {name: value for name, value in figures.items() if isinstance(value, float) and math.isfinite(value)}
