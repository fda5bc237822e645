"""Drives the learning-rate scheduler, and knows what of it a checkpoint needs."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_number
from ort_trainer._engine.optimizer import Groups
from ort_trainer._engine.settings import CurrentSettings
from ort_trainer.optim.lr_scheduler import _LRScheduler


class Schedule:
    """The schedule of an `optim` config. A subclass adds the groups and schedulers of a framework's optimizer."""

    def __init__(self, info: TrainStepInfo, settings: CurrentSettings) -> None:
        self.info = info
        self._settings = settings
        self._lead = 0  # over `optimization_step`, so that the schedule follows a user who sets that counter
        self._adopt(settings().scheduler)

    @property
    def position(self) -> int:
        """Updates so far, as the schedule counts them."""
        return max(0, int(self.info.optimization_step) + self._lead)

    @position.setter
    def position(self, position: int) -> None:
        self._lead = position - int(self.info.optimization_step)

    def follows_updates(self) -> bool:
        """Tells whether there is a scheduler, and its rates follow from the number of updates alone."""
        self.refresh()
        return self.scheduler is not None

    def refresh(self) -> None:
        """Notices a scheduler that was assigned to the options."""
        if (scheduler := self._settings().scheduler) is not self.scheduler:
            self._adopt(scheduler)

    def set_rates(self, groups: Groups, step: int) -> None:
        """Evaluates an `optim` scheduler into these copies of the groups' settings."""
        self.refresh()
        if isinstance(self.scheduler, _LRScheduler):
            view = dataclasses.replace(self.info, step=step, optimization_step=self.position)
            for group, rate in zip(groups, self._rates(groups, view), strict=True):
                group["lr"] = rate
            self.scheduler._last_lr = [groups[0]["lr"]]

    def advance(self, undo: list[Callable[[], None]]) -> None:
        """Goes on past an update whose settings have been read. Adds to `undo` whatever takes that back."""

    def end_epoch(self) -> None:
        self.refresh()

    def clone(self) -> Self:
        """Returns a schedule at the same position, on copies of all that advancing it changes."""
        self.refresh()
        clone = copy.copy(self)
        clone.info = dataclasses.replace(self.info)
        clone._copy_scheduler()
        settings = dataclasses.replace(self._settings(), scheduler=clone.scheduler)
        clone._settings = lambda: settings
        return clone

    def moving_groups(self) -> Groups | None:
        """Returns a copy of the groups' settings, or None if advancing never changes them."""
        return None

    def state(self) -> dict[str, Any]:
        self.refresh()
        return {"position": self.position}

    def check(self, state: dict[str, Any]) -> None:
        """Raises unless `restore` can take this state."""

    def lacks_scheduler(self, state: dict[str, Any]) -> bool:
        """Tells whether the scheduler has a state of its own, which this one does not hold."""
        return False

    def restore(self, state: dict[str, Any]) -> None:
        """Takes all but the position, which is set once the counters are."""

    def reset(self) -> None:
        self.restore(self._initial)

    def _adopt(self, scheduler: Any) -> None:
        if not (scheduler is None or isinstance(scheduler, _LRScheduler) or self._can_step(scheduler)):
            raise ConfigError("A torch scheduler must be made from the very optimizer that is given as optim_config.")
        self.scheduler: Any = scheduler
        self._initial = self.state()

    def _can_step(self, scheduler: Any) -> bool:
        return False

    def _copy_scheduler(self) -> None:
        config = self.info.optimizer_config
        self.scheduler = copy.deepcopy(self.scheduler, {id(config): config})

    def _rates(self, groups: Groups, view: TrainStepInfo) -> list[float]:
        return [self._evaluate(view)] * len(groups)

    def _evaluate(self, view: TrainStepInfo) -> float:
        rates = self.scheduler.get_lr(view)
        is_one_number = isinstance(rates, list | tuple) and len(rates) == 1 and is_number(rates[0])
        if not (is_one_number and math.isfinite(rates[0])):
            raise ConfigError(f"{type(self.scheduler).__name__}.get_lr must return a list of one rate, not {rates!r}.")
        return float(rates[0])
