"""Loss scalers for float16 training. The trainer does not run in mixed precision yet, and refuses to use one."""

from ort_trainer._step_info import TrainStepInfo
from ort_trainer._validation import is_integer, is_number, require

__all__ = ["DynamicLossScaler", "LossScaler"]


class LossScaler:
    """Base of custom scalers, which implement `update`."""

    def __init__(self, loss_scale: float) -> None:
        require(is_number(loss_scale) and loss_scale > 0, "loss_scale", loss_scale, "a number above 0")
        self.input_name: str | None = None
        self.loss_scale = self._initial_loss_scale = loss_scale

    def reset(self) -> None:
        self.loss_scale = self._initial_loss_scale

    def update(self, train_step_info: TrainStepInfo) -> float:
        """Returns the scale for the next update."""
        raise NotImplementedError


class DynamicLossScaler(LossScaler):
    """Halves the scale after an overflow, and doubles it after `up_scale_window` updates without one."""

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
            self.loss_scale, self._stable_steps_count = max(self.loss_scale / 2, self.min_loss_scale), 0
        elif self._stable_steps_count >= self.up_scale_window:
            self.loss_scale, self._stable_steps_count = min(self.loss_scale * 2, self.max_loss_scale), 0
        return self.loss_scale
