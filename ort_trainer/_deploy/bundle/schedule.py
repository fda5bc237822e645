"""A scheduler is Python code, so a bundle holds what it gives for each coming update. A copy of it is run for that."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.validation import is_number
from ort_trainer._engine.schedule import Schedule
from ort_trainer._engine.train_state import Groups, TrainState

_LEAST_UPDATES = 10_000


def steps_itself(options: ORTTrainerOptions) -> bool:
    """Whether there is a scheduler, and its rates follow from the number of updates alone."""
    scheduler = options.lr_scheduler
    if isinstance(scheduler, LRScheduler):
        return options.lr_scheduler_interval == "update" and not isinstance(scheduler, ReduceLROnPlateau)
    return scheduler is not None


def usual_length(progress: TrainState, options: ORTTrainerOptions) -> int:
    """To the end that the scheduler states, if that is far off."""
    scheduler = options.lr_scheduler
    ends = [getattr(scheduler, key, None) for key in ("total_steps", "total_iters", "T_max")]
    return max([_LEAST_UPDATES, *(end - progress.schedule.position for end in ends if isinstance(end, int))])


def coming_settings(progress: TrainState, options: ORTTrainerOptions, settings: Groups, count: int) -> Iterator[Groups]:
    """The groups at each of the next updates. They end early where the scheduler raises, as OneCycleLR does."""
    twin = _Twin(progress, options)
    step = progress.info.step + max(1, progress.window_length - progress.window.count)
    for index in range(count):
        try:
            groups = twin.settings() or [dict(group) for group in settings]
            twin.schedule.set_rates(groups, step + index * progress.window_length)
            twin.advance()
        except Exception:
            if not index:
                raise
            return
        yield groups


def numbers_of(group: dict[str, Any]) -> dict[str, float]:
    """The settings that a scheduler could move."""
    flat = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    return {key: float(value) for key, value in flat.items() if is_number(value) or isinstance(value, torch.Tensor)}


def columns(rows: list[dict[str, float]]) -> dict[str, np.ndarray]:
    """The rate and whatever else changes, each up to its last change."""
    found = {}
    for key in rows[0]:
        values = np.array([row[key] for row in rows], np.float64)
        length = np.flatnonzero(values[1:] != values[:-1]).max(initial=-1) + 2
        if key == "lr" or length > 1:
            found[key] = values[:length]
    return found


def advanced(progress: TrainState, options: ORTTrainerOptions, saved: dict[str, Any], updates: int) -> dict[str, Any]:
    """The state that a saved torch scheduler has after that many more updates."""
    twin = _Twin(progress, options)
    twin.schedule.check(saved)
    twin.schedule.restore(saved)
    try:
        for _ in range(updates):
            twin.advance()
    except Exception as error:
        raise CheckpointError(
            f"The scheduler cannot follow the bundle's {updates} updates ({error!r}). Pass restore_lr=False."
        ) from error
    return twin.schedule.state()


class _Twin:
    """The schedule, on copies of the scheduler and of its optimizer's settings."""

    def __init__(self, progress: TrainState, options: ORTTrainerOptions) -> None:
        original = self._optimizer = progress.info.optimizer_config
        if isinstance(original, torch.optim.Optimizer):
            self._optimizer = copy.copy(original)
            shared = {id(group["params"]): group["params"] for group in original.param_groups}
            self._optimizer.param_groups = copy.deepcopy(original.param_groups, shared)
        scheduler = copy.deepcopy(options.lr_scheduler, {id(original): self._optimizer})
        own = ORTTrainerOptions({"lr_scheduler": scheduler, "lr_scheduler_interval": options.lr_scheduler_interval})
        self._info = dataclasses.replace(progress.info)
        self.schedule = Schedule(self._optimizer, own, self._info)
        self.schedule.position = progress.schedule.position

    def settings(self) -> Groups:
        """Empty for an `optim` config, whose settings no scheduler changes."""
        return [{**group, "lr": float(group["lr"])} for group in getattr(self._optimizer, "param_groups", ())]

    def advance(self) -> None:
        with warnings.catch_warnings(action="ignore"), self.schedule.advancing(True):
            self._info.optimization_step += 1
