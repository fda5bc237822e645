"""Drives the loss scaler, and knows what of it a checkpoint needs."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ort_trainer._base.errors import CheckpointError, ConfigError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_number
from ort_trainer.amp import DynamicLossScaler, LossScaler
from ort_trainer.checkpoint._encode import encode

# What today's script asks for, which a checkpoint must not override.
_SETTINGS = {"input_name", "automatic_update", "up_scale_window", "min_loss_scale", "max_loss_scale"}
_NOT_STATE = {*_SETTINGS, "_initial_loss_scale", "_loss_scale", "_is_default"}
_NOTHING = contextlib.nullcontext()


class Scaling:
    def __init__(self, options: ORTTrainerOptions, info: TrainStepInfo) -> None:
        mixed, self._info = options.mixed_precision, info
        self.is_mixed = bool(mixed.enabled)
        # Options may serve several trainers, which must not share a scaler that the user never asked for.
        if mixed.loss_scaler is not None and mixed.loss_scaler._is_default:
            mixed.loss_scaler = None
        if mixed.loss_scaler is not None and not mixed.enabled:
            raise ConfigError("The option 'mixed_precision.loss_scaler' needs 'mixed_precision.enabled' to be True.")
        if mixed.loss_scaler is None and mixed.enabled and mixed.dtype == "float16":
            mixed.loss_scaler = DynamicLossScaler()
            mixed.loss_scaler._is_default = True
        self.scaler: LossScaler | None = mixed.loss_scaler
        self._initial = self.state()

    @property
    def scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.loss_scale

    def updating(self, window_closes: bool, step: int, is_finite: bool) -> contextlib.AbstractContextManager[None]:
        """Surrounds a micro-batch, and tells the scaler how its window ends if it does."""
        # The base class has no rule, so its scale is fixed.
        if self.scaler is None or not window_closes or type(self.scaler) is LossScaler:
            return _NOTHING
        return self._updated_ahead(self.scaler, dataclasses.replace(self._info, step=step, all_finite=is_finite))

    @contextlib.contextmanager
    def _updated_ahead(self, scaler: LossScaler, view: TrainStepInfo) -> Iterator[None]:
        # A custom scaler may raise. Its update can be taken back; that of the weights cannot.
        before = dict(vars(scaler))
        try:
            scaler.update(view)
            yield
        except BaseException:
            scaler.__dict__ = before
            raise
        if view.all_finite and not self._info.all_finite:  # finite gradients had a sum that is not
            scaler.__dict__ = before
            scaler.update(dataclasses.replace(view, all_finite=False))

    def state(self) -> dict[str, Any] | None:
        """The scale, and the scaler's other attributes as far as a checkpoint can hold them."""
        if self.scaler is None:
            return None
        kept = {key: value for key, value in vars(self.scaler).items() if key not in _NOT_STATE and _can_save(value)}
        return {"name": type(self.scaler).__name__, "loss_scale": float(self.scale), "attributes": copy.deepcopy(kept)}

    def check(self, state: Mapping[str, Any]) -> None:
        """Raises unless `restore` can take this state."""
        if not (is_number(scale := state["loss_scale"]) and 0 < scale < math.inf):
            raise CheckpointError(f"The saved loss scale must be a finite number above 0, not {scale!r}.")
        if not isinstance(state["name"], str) or not isinstance(state["attributes"], Mapping):
            raise CheckpointError("The saved loss scaler is damaged. Pass restore_optimizer=False to load the rest.")

    def restore(self, state: Mapping[str, Any]) -> None:
        """Of a scaler of another class, only the scale carries over."""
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
