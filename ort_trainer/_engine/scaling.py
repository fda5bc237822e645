"""Drives the loss scaler, and knows what of it a checkpoint needs."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_number
from ort_trainer.amp import LossScaler
from ort_trainer.checkpoint._tree import encode

# What today's script asks for, which a checkpoint must not override.
_SETTINGS = {"input_name", "automatic_update", "up_scale_window", "min_loss_scale", "max_loss_scale"}
_NOT_STATE = {*_SETTINGS, "_initial_loss_scale", "_loss_scale", "_is_default"}


class Scaling:
    def __init__(self, info: TrainStepInfo, scaler: LossScaler | None, *, is_mixed: bool) -> None:
        self.scaler = scaler
        self.is_mixed = is_mixed
        self._info = info
        self._initial = None if scaler is None else self.state()

    @property
    def scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.loss_scale

    def update(self, step: int, is_finite: bool, undo: list[Callable[[], None]]) -> None:
        """Tells the scaler how an accumulation window ends. Adds to `undo` whatever takes that back."""
        scaler = self.scaler
        if scaler is None or type(scaler) is LossScaler:  # the base class has no rule, so its scale is fixed
            return
        undo.append(functools.partial(setattr, scaler, "__dict__", dict(vars(scaler))))
        scaler.update(dataclasses.replace(self._info, step=step, all_finite=is_finite))

    def state(self) -> dict[str, Any]:
        """Returns the scale, and the scaler's other attributes as far as a checkpoint can hold them."""
        kept = {key: value for key, value in vars(self.scaler).items() if key not in _NOT_STATE and _can_save(value)}
        return {"name": type(self.scaler).__name__, "loss_scale": float(self.scale), "attributes": copy.deepcopy(kept)}

    def check(self, state: Mapping[str, Any]) -> None:
        """Raises unless `restore` can take this state."""
        if not (is_number(scale := state["loss_scale"]) and 0 < scale < math.inf):
            raise CheckpointError(f"The saved loss scale must be a finite number above 0, not {scale!r}.")
        if not isinstance(state["name"], str) or not isinstance(state["attributes"], Mapping):
            raise CheckpointError(
                "The saved loss scaler is damaged.", advice="Pass restore_optimizer=False to load the rest."
            )

    def restore(self, state: Mapping[str, Any]) -> None:
        """Loads the state. Of a scaler of another class, only the scale carries over."""
        assert self.scaler is not None
        if state["name"] == type(self.scaler).__name__:
            attributes = copy.deepcopy(state["attributes"]).items()
            vars(self.scaler).update({key: value for key, value in attributes if key not in _NOT_STATE})
        self.scaler.loss_scale = state["loss_scale"]

    def reset(self) -> None:
        if self.scaler is not None and self._initial is not None:
            self.scaler.reset()
            self.restore(self._initial)


def _can_save(value: Any) -> bool:
    try:
        encode({"value": value})
    except CheckpointError:
        return False
    return True
