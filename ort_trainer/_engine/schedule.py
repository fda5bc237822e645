"""Drives either kind of learning-rate scheduler, and knows what of it a checkpoint needs."""

import contextlib
import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ort_trainer._base.errors import CheckpointError, ConfigError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_number
from ort_trainer._torch.compat import mark_stepped, member_schedulers
from ort_trainer.optim.lr_scheduler import _LRScheduler

# The keys of `param_groups` that hold a rate, and those that cyclic schedulers move along with it.
_RATES = ("lr", "initial_lr")
_CYCLED = ("max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")
_WAY_OUT = "Make the same as when saving, or pass restore_lr=False to start the schedule again."
_NOTHING = contextlib.nullcontext()


class Schedule:
    def __init__(self, optim_config: Any, options: ORTTrainerOptions, info: TrainStepInfo) -> None:
        self._options, self._info = options, info
        self._lead = 0  # over `optimization_step`, so that the schedule follows a user who sets that counter
        self._torch_optimizer = optim_config if isinstance(optim_config, torch.optim.Optimizer) else None
        self._adopt(options.lr_scheduler)

    @property
    def position(self) -> int:
        """Updates so far, as the schedule counts them."""
        return max(0, int(self._info.optimization_step) + self._lead)

    @position.setter
    def position(self, position: int) -> None:
        self._lead = position - int(self._info.optimization_step)

    def _adopt(self, scheduler: Any) -> None:
        if isinstance(scheduler, LRScheduler) and scheduler.optimizer is not self._torch_optimizer:
            raise ConfigError("A torch scheduler must be made from the very optimizer that is given as optim_config.")
        self._scheduler: Any = scheduler
        self._is_torch = isinstance(scheduler, LRScheduler)
        self._initial = self.state()

    def refresh(self) -> None:
        """Notices a scheduler that was assigned to the options."""
        if self._options.lr_scheduler is not self._scheduler:
            self._adopt(self._options.lr_scheduler)

    def set_rates(self, groups: list[dict[str, Any]], step: int) -> None:
        """Evaluates an `optim` scheduler into these copies of the groups' settings."""
        self.refresh()
        if not isinstance(self._scheduler, _LRScheduler):
            return
        view = dataclasses.replace(self._info, step=step, optimization_step=self.position)
        rate = None
        for group in groups:
            if self._torch_optimizer is not None:  # whose groups each have a rate of their own
                view.optimizer_config, rate = SimpleNamespace(**group), None
            group["lr"] = rate = self._evaluate(view) if rate is None else rate
        self._scheduler._last_lr = [groups[0]["lr"]]

    def _evaluate(self, view: TrainStepInfo) -> float:
        rates = self._scheduler.get_lr(view)
        if not (
            isinstance(rates, list | tuple) and len(rates) == 1 and is_number(rates[0]) and math.isfinite(rates[0])
        ):
            raise ConfigError(f"{type(self._scheduler).__name__}.get_lr must return a list of one rate, not {rates!r}.")
        return float(rates[0])

    def advancing(self, update_is_due: bool) -> contextlib.AbstractContextManager[None]:
        """Surrounds an update whose settings have been read, and steps a torch scheduler if it is applied."""
        is_ours_to_step = self._is_torch and self._options.lr_scheduler_interval == "update"
        if update_is_due and is_ours_to_step and not isinstance(self._scheduler, ReduceLROnPlateau):
            return self._stepped_ahead()
        return _NOTHING

    def end_epoch(self) -> None:
        self.refresh()
        is_ours_to_step = self._is_torch and self._options.lr_scheduler_interval == "epoch"
        if is_ours_to_step and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._step_scheduler()

    def _step_scheduler(self) -> None:
        mark_stepped(self._scheduler.optimizer)
        self._scheduler.step()

    @contextlib.contextmanager
    def _stepped_ahead(self) -> Iterator[None]:
        # A scheduler may raise, as OneCycleLR does past its end. Its step can be taken back; an update cannot.
        undo, updates = _bookmark(self._scheduler), self._info.optimization_step
        try:
            self._step_scheduler()
            yield
        finally:
            if self._info.optimization_step == updates:
                undo()

    def state(self) -> dict[str, Any]:
        self.refresh()
        state: dict[str, Any] = {"position": self.position}
        # Under an `optim` scheduler, a group's rate is the peak that today's script asks for.
        if self._torch_optimizer is not None and not isinstance(self._scheduler, _LRScheduler):
            groups = self._torch_optimizer.param_groups
            state["groups"] = [{key: group[key] for key in _RATES + _CYCLED if key in group} for group in groups]
        if self._is_torch:
            state["scheduler_name"], state["scheduler"] = _title(self._scheduler), _state_of(self._scheduler)
        return copy.deepcopy(state)

    def check(self, state: dict[str, Any]) -> None:
        """Raises unless `restore` can take this state."""
        ours, theirs = _title(self._scheduler), state.get("scheduler_name")
        if self._is_torch and theirs not in (None, ours):
            raise CheckpointError(
                f"The checkpoint has the state of a {theirs}, but the scheduler is a {ours}. {_WAY_OUT}"
            )
        if not self._takes_rates(state):
            return
        groups, count = state["groups"], len(self.state()["groups"])
        if not all(isinstance(group, dict) for group in groups):
            raise CheckpointError(f"The saved schedule has no rates for its groups. {_WAY_OUT}")
        if len(groups) != count:
            raise CheckpointError(f"The checkpoint has {len(groups)} parameter groups, not {count}. {_WAY_OUT}")

    def lacks_scheduler(self, state: dict[str, Any]) -> bool:
        return self._is_torch and "scheduler" not in state

    def _takes_rates(self, state: dict[str, Any]) -> bool:
        return "groups" in state and "groups" in self._initial and not self.lacks_scheduler(state)

    def restore(self, state: dict[str, Any]) -> None:
        """Takes all but the position, which is set once the counters are."""
        state = copy.deepcopy(state)
        if self._is_torch and "scheduler" in state:
            self._load_scheduler(state["scheduler"])
        if self._torch_optimizer is not None and self._takes_rates(state):
            for group, saved in zip(self._torch_optimizer.param_groups, state["groups"], strict=False):
                is_cycled = "max_momentum" in saved and "max_momentum" in group
                group.update({key: value for key, value in saved.items() if key in _RATES or is_cycled})
                group.update({key: saved[key] for key in ("max_lr", "min_lr") if key in saved})

    def _load_scheduler(self, state: Any) -> None:
        undo = _bookmark(self._scheduler)
        try:
            self._scheduler.load_state_dict(state)
        except Exception as error:
            undo()
            raise CheckpointError(f"The scheduler cannot load the saved state ({error!r}). {_WAY_OUT}") from error

    def reset(self) -> None:
        self.restore(self._initial)


def _title(scheduler: Any) -> str:
    members = ", ".join(map(_title, member_schedulers(scheduler)))
    return type(scheduler).__name__ + (f"({members})" if members else "")


def _state_of(scheduler: Any) -> dict[str, Any]:
    state: dict[str, Any] = scheduler.state_dict()
    if type(scheduler).load_state_dict is not LRScheduler.load_state_dict:
        return state
    # No file can hold a function, and this kind of load leaves the attributes that it is not given.
    return {key: value for key, value in state.items() if not inspect.isroutine(value)}


def _bookmark(scheduler: Any) -> Callable[[], None]:
    """A function that puts the scheduler and its optimizer's groups back. Shallow, as every update makes one."""
    groups, family = scheduler.optimizer.param_groups, [scheduler]
    for member in family:
        family += member_schedulers(member)
    tables = [(table, table.copy()) for table in (*groups, *(member.__dict__ for member in family))]
    tensors = [(group["lr"], group["lr"].clone()) for group in groups if isinstance(group["lr"], torch.Tensor)]

    def undo() -> None:
        for table, contents in tables:
            table.clear()
            table.update(contents)
        for rate, value in tensors:  # these are changed in place
            rate.copy_(value)

    return undo
