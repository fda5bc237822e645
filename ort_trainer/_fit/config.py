"""The arguments of `fit`, checked before any slow work."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_integer
from ort_trainer._fit.protocols import Framework

# How far a run is: (updates, micro-batches beyond) and (epochs, batches beyond). Checkpoints hold these plain tuples.
RunPosition = tuple[tuple[int, int], tuple[int, int]]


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

    def check(self, framework: Framework) -> None:
        """Raises ConfigError for the first bad argument."""
        self._check_counts()
        framework.check_loader("loader", self.loader, passes=self.epochs or 1)
        if self.eval_loader is not None:
            framework.check_loader("eval_loader", self.eval_loader, passes=2)
        self._check_outputs()

    @property
    def folder(self) -> Path | None:
        return None if self.checkpoint_dir is None else _absolute(self.checkpoint_dir)

    @property
    def tensorboard_folder(self) -> Path | None:
        if not isinstance(self.tensorboard, bool):
            return _absolute(self.tensorboard)
        return self.folder / "tensorboard" if self.tensorboard and self.folder else None

    def is_reached_at(self, position: RunPosition) -> bool:
        return any(at >= goal for at, goal in self._goals(position))

    def is_passed_at(self, position: RunPosition) -> bool:
        return any(at > goal for at, goal in self._goals(position))

    def _goals(self, position: RunPosition) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        """Returns where the run is and where it ends, for each limit."""
        limits = zip(position, (self.max_steps, self.epochs), strict=True)
        return [(at, (limit, 0)) for at, limit in limits if limit is not None]

    def _check_counts(self) -> None:
        for name, least in (("epochs", 0), ("max_steps", 0), ("eval_every", 1), ("checkpoint_every", 1), ("keep", 1)):
            value = getattr(self, name)
            if value is not None and not (is_integer(value) and value >= least):
                raise ConfigError(f"{name} must be a whole number of {least} or more, or None, not {value!r}.")
        if self.epochs is None and self.max_steps is None:
            raise ConfigError("fit needs to know when to stop. Pass epochs, max_steps or both.")
        for name, needed in (("eval_every", "eval_loader"), ("checkpoint_every", "checkpoint_dir")):
            if getattr(self, name) is not None and getattr(self, needed) is None:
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


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()
