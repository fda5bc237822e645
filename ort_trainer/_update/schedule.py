"""Drives either kind of learning-rate scheduler, and knows what of it a checkpoint needs."""

import copy
import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ort_trainer._errors import CheckpointError, ConfigError
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._step_info import TrainStepInfo
from ort_trainer._validation import is_number
from ort_trainer.optim.lr_scheduler import _LRScheduler

# The keys of `param_groups` that hold a rate, and those that cyclic schedulers move along with it.
_RATES = ("lr", "initial_lr")
_CYCLED = ("max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")


class Schedule:
    def __init__(self, optim_config: Any, options: ORTTrainerOptions) -> None:
        self.position = 0  # updates so far, as the schedule counts them
        self._options = options
        self._torch_optimizer = optim_config if isinstance(optim_config, torch.optim.Optimizer) else None
        self._scheduler = options.lr_scheduler
        self._is_torch = isinstance(self._scheduler, LRScheduler)
        if self._is_torch and self._scheduler.optimizer is not optim_config:
            raise ConfigError("A torch scheduler must be made from the very optimizer that is given as optim_config.")
        self._initial = self.state()

    def set_rates(self, groups: list[dict[str, Any]], info: TrainStepInfo, step: int) -> None:
        """Evaluates an `optim` scheduler into these copies of the groups' settings."""
        if not isinstance(self._scheduler, _LRScheduler):
            return
        view = dataclasses.replace(info, step=step, optimization_step=self.position)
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

    def advance(self) -> None:
        self.position += 1
        is_ours_to_step = self._is_torch and self._options.lr_scheduler_interval == "update"
        if is_ours_to_step and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"position": self.position}
        # Under an `optim` scheduler, a group's rate is the peak that today's script asks for.
        if self._torch_optimizer is not None and not isinstance(self._scheduler, _LRScheduler):
            groups = self._torch_optimizer.param_groups
            state["groups"] = [{key: group[key] for key in _RATES + _CYCLED if key in group} for group in groups]
        if self._is_torch:
            state["scheduler_name"], state["scheduler"] = type(self._scheduler).__name__, self._scheduler.state_dict()
        return copy.deepcopy(state)

    def check(self, state: dict[str, Any]) -> None:
        """Raises unless `restore` can take this state."""
        ours, theirs = type(self._scheduler).__name__, state.get("scheduler_name")
        way_out = "Make the same as when saving, or pass restore_lr=False to start the schedule again."
        if self._is_torch and theirs not in (None, ours):
            raise CheckpointError(
                f"The checkpoint has the state of a {theirs}, but the scheduler is a {ours}. {way_out}"
            )
        if self._takes_rates(state) and len(state["groups"]) != (count := len(self.state()["groups"])):
            raise CheckpointError(f"The checkpoint has {len(state['groups'])} parameter groups, not {count}. {way_out}")

    def lacks_scheduler(self, state: dict[str, Any]) -> bool:
        return self._is_torch and "scheduler" not in state

    def _takes_rates(self, state: dict[str, Any]) -> bool:
        return "groups" in state and "groups" in self._initial and not self.lacks_scheduler(state)

    def restore(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        if self._is_torch and "scheduler" in state:
            self._scheduler.load_state_dict(state["scheduler"])
        if self._torch_optimizer is not None and self._takes_rates(state):
            for group, saved in zip(self._torch_optimizer.param_groups, state["groups"], strict=False):
                is_cycled = "max_momentum" in saved and "max_momentum" in group
                group.update({key: value for key, value in saved.items() if key in _RATES or is_cycled})
                group.update({key: saved[key] for key in ("max_lr", "min_lr") if key in saved})
        self.position = state["position"]

    def reset(self) -> None:
        self.restore(self._initial)
