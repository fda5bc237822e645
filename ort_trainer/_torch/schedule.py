"""The schedule of a `torch.optim` optimizer, whose schedulers change its groups."""

import copy
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._engine.optimizer import Groups
from ort_trainer._engine.schedule import Schedule
from ort_trainer._engine.settings import CurrentSettings
from ort_trainer._torch.compat import mark_stepped, member_schedulers
from ort_trainer._torch.optimizers import optimizer_layers

# The keys of `param_groups` that hold a rate, and those that cyclic schedulers move along with it.
_RATES = ("lr", "initial_lr")
_CYCLED = ("max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")
_WAY_OUT = "Make the same as when saving, or pass restore_lr=False to start the schedule again."


def schedule_for(info: TrainStepInfo, settings: CurrentSettings) -> Schedule:
    if isinstance(info.optimizer_config, torch.optim.Optimizer):
        return TorchSchedule(info, settings)
    return Schedule(info, settings)


class TorchSchedule(Schedule):
    def __init__(self, info: TrainStepInfo, settings: CurrentSettings) -> None:
        self._optimizer = optimizer_layers(info.optimizer_config)[-1]
        super().__init__(info, settings)

    def follows_updates(self) -> bool:
        has_scheduler = super().follows_updates()
        return self._steps_each("update") if self._is_torch() else has_scheduler

    def advance(self, undo: list[Callable[[], None]]) -> None:
        if self.scheduler is not None and self._steps_each("update"):
            undo.append(_bookmark(self.scheduler))
            self._step_scheduler()

    def end_epoch(self) -> None:
        self.refresh()
        if self._steps_each("epoch"):
            self._step_scheduler()

    def moving_groups(self) -> Groups:
        return [{**group, "lr": float(group["lr"])} for group in self._optimizer.param_groups]

    def state(self) -> dict[str, Any]:
        state = super().state()
        # Under an `optim` scheduler, a group's rate is the peak that today's script asks for.
        if self.scheduler is None or self._is_torch():
            groups = self._optimizer.param_groups
            state["groups"] = [{key: group[key] for key in _RATES + _CYCLED if key in group} for group in groups]
        if self._is_torch():
            state["scheduler_name"] = _title(self.scheduler)
            state["scheduler"] = _state_of(self.scheduler)
        return copy.deepcopy(state)

    def check(self, state: dict[str, Any]) -> None:
        ours = _title(self.scheduler)
        theirs = state.get("scheduler_name")
        if self._is_torch() and theirs not in (None, ours):
            raise CheckpointError(
                f"The checkpoint has the state of a {theirs}, but the scheduler is a {ours}. {_WAY_OUT}"
            )
        if not self._takes_rates(state):
            return
        groups = state["groups"]
        count = len(self._optimizer.param_groups)
        if not all(isinstance(group, dict) for group in groups):
            raise CheckpointError(f"The saved schedule has no rates for its groups. {_WAY_OUT}")
        if len(groups) != count:
            raise CheckpointError(f"The checkpoint has {len(groups)} parameter groups, not {count}. {_WAY_OUT}")

    def lacks_scheduler(self, state: dict[str, Any]) -> bool:
        return self._is_torch() and "scheduler" not in state

    def restore(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        if self._is_torch() and "scheduler" in state:
            self._load_scheduler(state["scheduler"])
        if self._takes_rates(state):
            for group, saved in zip(self._optimizer.param_groups, state["groups"], strict=False):
                is_cycled = "max_momentum" in saved and "max_momentum" in group
                group.update({key: value for key, value in saved.items() if key in _RATES or is_cycled})
                group.update({key: saved[key] for key in ("max_lr", "min_lr") if key in saved})

    def _is_torch(self) -> bool:
        return isinstance(self.scheduler, LRScheduler)

    def _can_step(self, scheduler: Any) -> bool:
        return optimizer_layers(scheduler.optimizer)[-1] is self._optimizer

    def _steps_each(self, interval: str) -> bool:
        """Tells whether the trainer steps a torch scheduler at this interval."""
        needs_no_metric = self._is_torch() and not isinstance(self.scheduler, ReduceLROnPlateau)
        return needs_no_metric and self._settings().scheduler_interval == interval

    def _step_scheduler(self) -> None:
        mark_stepped(self.scheduler.optimizer)
        self.scheduler.step()

    def _copy_scheduler(self) -> None:
        original = self._optimizer
        shared = {id(group["params"]): group["params"] for group in original.param_groups}
        self._optimizer = copy.copy(original)
        self._optimizer.param_groups = copy.deepcopy(original.param_groups, shared)
        layers = optimizer_layers(getattr(self.scheduler, "optimizer", original))
        self.scheduler = copy.deepcopy(self.scheduler, dict.fromkeys(map(id, layers), self._optimizer))

    def _rates(self, groups: Groups, view: TrainStepInfo) -> list[float]:
        rates = []
        for group in groups:  # each has a rate of its own
            view.optimizer_config = SimpleNamespace(**group)
            rates.append(self._evaluate(view))
        return rates

    def _takes_rates(self, state: dict[str, Any]) -> bool:
        return "groups" in state and "groups" in self._initial and not self.lacks_scheduler(state)

    def _load_scheduler(self, state: Any) -> None:
        undo = _bookmark(self.scheduler)
        try:
            self.scheduler.load_state_dict(state)
        except Exception as error:
            undo()
            raise CheckpointError(f"The scheduler cannot load the saved state ({error!r}). {_WAY_OUT}") from error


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
    """Returns a function that puts the scheduler and its groups back. It is shallow, as every update makes one."""
    groups = scheduler.optimizer.param_groups
    family = [scheduler]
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
