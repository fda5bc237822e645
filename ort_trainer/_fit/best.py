"""Finds the best weights again for `restore_best`: in the run's folder, or without one in memory."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from ort_trainer._base.interrupts import point_of_no_return, undisturbed
from ort_trainer._engine import snapshot
from ort_trainer._engine.train_state import TrainState
from ort_trainer._fit.catalog import Checkpoint
from ort_trainer._fit.monitor import Figures, Monitor
from ort_trainer._fit.protocols import Framework


@dataclass(frozen=True)
class WeightsCopy:
    step: int
    figures: Figures
    saved: dict[str, Any]  # a state dict without the optimizer


def beats(figures: Figures, held: WeightsCopy | Checkpoint | None, monitor: Monitor) -> bool:
    return monitor.cost(figures) < (math.inf if held is None else monitor.cost(held.figures))


@undisturbed
def copy_weights(state: TrainState, figures: Figures) -> WeightsCopy:
    state.weights.refresh()
    live = snapshot.take(state, copy=False)
    saved = {"model": live["model"], "resume": {**live["resume"], "gradients": {}, "loop": None}}
    return WeightsCopy(int(state.info.optimization_step), figures, copy.deepcopy(saved))


@undisturbed
def load_weights(state: TrainState, framework: Framework, source: WeightsCopy | Checkpoint) -> None:
    """Changes the weights and buffers alone. The optimizer, the counters and the schedule stay as they are."""
    state.weights.refresh()
    point_of_no_return()
    if isinstance(source, WeightsCopy):
        framework.load_weights(state, source.saved)
        return
    with framework.open_checkpoint(source.paths_for(state.ranks.rank)) as saved:
        framework.load_weights(state, saved)
