"""The arguments of `fit`, checked before any slow work."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_integer, suggestion, warn
from ort_trainer._fit.monitor import Monitor
from ort_trainer._fit.protocols import Framework

# How far a run is: (updates, micro-batches beyond) and (epochs, batches beyond). Checkpoints hold these plain tuples.
RunPosition = tuple[tuple[int, int], tuple[int, int]]


class EarlyStop(TypedDict):
    """Where a call ran out of patience. That is its goal from then on, also once a later call has gone further."""

    terms: tuple[Any, ...]  # tells the call from the script's others
    position: RunPosition


def is_metric_object(metric: object) -> bool:
    return all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))


@dataclass(frozen=True)
class FitConfig:
    loader: Iterable[Any]
    epochs: int | None
    max_steps: int | None
    eval_loader: Iterable[Any] | None
    eval_every: int | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every: int | None
    keep: int | None
    resume: bool
    on_step: Callable[[TrainStepInfo, float], object] | None
    progress: bool
    tensorboard: bool | str | os.PathLike[str]
    metrics: Mapping[str, Any] | None
    monitor: Monitor
    patience: int | None
    restore_best: bool
    on_eval: Callable[[dict[str, Any]], object] | None
    state: Mapping[str, Any] | None

    def check(self, framework: Framework) -> None:
        """Raises ConfigError for the first bad argument."""
        self._check_counts()
        framework.check_loader("loader", self.loader, passes=self.epochs or 1)
        if self.eval_loader is not None:
            framework.check_loader("eval_loader", self.eval_loader, passes=2)
        self._check_outputs()
        self._check_metrics()
        self._check_monitor()
        self._check_state()

    @property
    def folder(self) -> Path | None:
        return None if self.checkpoint_dir is None else _absolute(self.checkpoint_dir)

    @property
    def tensorboard_folder(self) -> Path | None:
        if not isinstance(self.tensorboard, bool):
            return _absolute(self.tensorboard)
        return self.folder / "tensorboard" if self.tensorboard and self.folder else None

    @property
    def metrics_by_key(self) -> dict[str, Any]:
        """The metrics under their keys in the history."""
        return {f"eval_{name}": metric for name, metric in (self.metrics or {}).items()}

    @property
    def terms(self) -> tuple[Any, ...]:
        """The arguments that decide where the call ends, as plain data."""
        limits = (None if limit is None else int(limit) for limit in (self.epochs, self.max_steps, self.patience))
        return *limits, *self.monitor

    def is_reached_at(self, position: RunPosition, stops: Sequence[EarlyStop]) -> bool:
        return any(at >= goal for at, goal in self._goals(position, stops))

    def is_passed_at(self, position: RunPosition, stops: Sequence[EarlyStop]) -> bool:
        return any(at > goal for at, goal in self._goals(position, stops))

    def _goals(self, position: RunPosition, stops: Sequence[EarlyStop]) -> list[tuple[Any, Any]]:
        """Returns where the run is and where it ends, for each limit."""
        limits = zip(position, (self.max_steps, self.epochs), strict=True)
        goals = [(at, (limit, 0)) for at, limit in limits if limit is not None]
        return goals + [(position[0], stop["position"][0]) for stop in stops if stop["terms"] == self.terms]

    def _check_counts(self) -> None:
        minima = {"epochs": 0, "max_steps": 0, "eval_every": 1, "checkpoint_every": 1, "keep": 1, "patience": 1}
        for name, least in minima.items():
            value = getattr(self, name)
            if value is not None and not (is_integer(value) and value >= least):
                raise ConfigError(f"{name} must be a whole number of {least} or more, or None, not {value!r}.")
        if self.epochs is None and self.max_steps is None:
            raise ConfigError("fit needs to know when to stop. Pass epochs, max_steps or both.")
        needs = dict.fromkeys(("eval_every", "metrics", "patience", "restore_best", "on_eval"), "eval_loader")
        for name, needed in (needs | {"checkpoint_every": "checkpoint_dir"}).items():
            if getattr(self, name) not in (None, False, {}) and getattr(self, needed) is None:
                raise ConfigError(f"{name} has no effect without {needed}. Pass that too.")

    def _check_outputs(self) -> None:
        if not isinstance(self.checkpoint_dir, str | os.PathLike | None) or self.checkpoint_dir == "":
            raise ConfigError(f"checkpoint_dir must be the path of a folder, not {self.checkpoint_dir!r}.")
        if not isinstance(self.resume, bool):
            raise ConfigError(
                f"resume must be True or False, not {self.resume!r}. To start from a file, use load_checkpoint."
            )
        if not isinstance(self.tensorboard, bool | str | os.PathLike):
            raise ConfigError(f"tensorboard must be True, False or the path of a folder, not {self.tensorboard!r}.")
        if self.tensorboard is True and self.checkpoint_dir is None:
            raise ConfigError("tensorboard=True writes into checkpoint_dir. Pass that, or a folder as tensorboard.")
        if self.on_step is not None and not callable(self.on_step):
            raise ConfigError(f"on_step must be a function of (info, loss), not {self.on_step!r}.")
        if self.on_eval is not None and not callable(self.on_eval):
            raise ConfigError(f"on_eval must be a function of the history's row, not {self.on_eval!r}.")

    def _check_metrics(self) -> None:
        for name, metric in _named("metrics", self.metrics).items():
            if name == "loss":
                raise ConfigError("A metric cannot be named 'loss', as eval_loss is the loss. Choose another name.")
            if isinstance(metric, type) or not (callable(metric) or is_metric_object(metric)):
                raise ConfigError(
                    f"metrics[{name!r}] must be a function of (output, label), or an object with update, compute and "
                    f"reset, not {metric!r}."
                )

    def _check_monitor(self) -> None:
        name, mode = self.monitor
        if mode not in ("min", "max"):
            raise ConfigError(f"mode must be 'min' or 'max', not {mode!r}.")
        if not isinstance(self.restore_best, bool):
            raise ConfigError(f"restore_best must be True or False, not {self.restore_best!r}.")
        metrics = self.metrics_by_key
        # An object may give a dict of figures, whose keys are not known before the first evaluation.
        prefixes = tuple(f"{key}_" for key, metric in metrics.items() if is_metric_object(metric))
        if not (isinstance(name, str) and name.startswith(prefixes)):
            self.check_is_monitored_in(["eval_loss", *metrics])
        if mode == "min" and getattr(metrics.get(name), "higher_is_better", None):
            warn(f"A higher {name} is better, but with mode='min' the lowest counts as the best. Pass mode='max'.")

    def check_is_monitored_in(self, keys: Sequence[str]) -> None:
        name = self.monitor.name
        if name not in keys:
            raise ConfigError(f"monitor must be one of {list(keys)}, not {name!r}.{suggestion(name, keys)}")

    def _check_state(self) -> None:
        for name, one in _named("state", self.state).items():
            if isinstance(one, type) or not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
                raise ConfigError(
                    f"state[{name!r}] must be an object with state_dict and load_state_dict, not {one!r}."
                )


def _named(argument: str, value: object) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(type(name) is str and name for name in value):
        raise ConfigError(f"{argument} must be a dict whose keys are names, such as {{'name': ...}}, not {value!r}.")
    return value


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()
