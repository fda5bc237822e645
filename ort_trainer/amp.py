"""Loss scalers, which keep small gradients from vanishing in float16."""

import math

from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_integer, is_number, require

__all__ = ["DynamicLossScaler", "LossScaler"]


class LossScaler:
    """A fixed scale, and the base of custom scalers, which implement `update`.

    Checkpoints keep `loss_scale`, and those attributes of a subclass that hold plain data, arrays or tensors.
    """

    _is_default = False  # made by a trainer for itself

    def __init__(self, loss_scale: float) -> None:
        self.input_name: str | None = None
        self.loss_scale = loss_scale
        self._initial_loss_scale = self.loss_scale

    @property
    def loss_scale(self) -> float:
        """The current scale."""
        return self._loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        require(is_number(scale) and 0 < scale < math.inf, "loss_scale", scale, "a finite number above 0")
        self._loss_scale = float(scale)

    def reset(self) -> None:
        """Goes back to the initial scale."""
        self.loss_scale = self._initial_loss_scale

    def update(self, train_step_info: TrainStepInfo) -> float:
        """Sets `loss_scale` for the next update, and returns it. Called at the end of each accumulation window."""
        raise NotImplementedError


class DynamicLossScaler(LossScaler):
    """Halves the scale after an overflow, and doubles it after `up_scale_window` updates without one.

    The scale stays within `min_loss_scale` and `max_loss_scale`. Without `automatic_update`, it stays as you set it.
    """

    def __init__(
        self,
        automatic_update: bool = True,
        loss_scale: float = 65536.0,
        up_scale_window: int = 2000,
        min_loss_scale: float = 1.0,
        max_loss_scale: float = 16777216.0,
    ) -> None:
        super().__init__(loss_scale)
        require(is_integer(up_scale_window) and up_scale_window > 0, "up_scale_window", up_scale_window, "above 0")
        require(is_number(min_loss_scale) and min_loss_scale >= 0, "min_loss_scale", min_loss_scale, "0 or more")
        is_limit = is_number(max_loss_scale) and max_loss_scale >= min_loss_scale
        require(is_limit, "max_loss_scale", max_loss_scale, "a number no less than min_loss_scale")
        self.automatic_update = automatic_update
        self.up_scale_window = up_scale_window
        self.min_loss_scale = min_loss_scale
        self.max_loss_scale = max_loss_scale
        self._stable_steps_count = 0

    def reset(self) -> None:
        super().reset()
        self._stable_steps_count = 0

    def update(self, train_step_info: TrainStepInfo) -> float:
        if not self.automatic_update:
            return self.loss_scale
        self._stable_steps_count += 1
        if not train_step_info.all_finite:
            self.loss_scale = max(self.loss_scale / 2, self.min_loss_scale)
            self._stable_steps_count = 0
        elif self._stable_steps_count >= self.up_scale_window:
            self.loss_scale = min(self.loss_scale * 2, self.max_loss_scale)
            self._stable_steps_count = 0
        return self.loss_scale
