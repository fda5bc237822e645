"""Schedules that give the rate for each update. The trainer evaluates them: there is nothing to step."""

import math
from collections.abc import Sequence

from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import is_integer, is_number, require

__all__ = ["ConstantWarmupLRScheduler", "CosineWarmupLRScheduler", "LinearWarmupLRScheduler", "PolyWarmupLRScheduler"]


class _LRScheduler:
    """Base of custom schedules, which implement `get_lr`."""

    _last_lr: Sequence[float] = ()

    def get_lr(self, train_step_info: TrainStepInfo) -> list[float]:
        """Returns a list with the rate of the coming update. `optimization_step` is 0 for the first."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """Returns what `get_lr` last gave the trainer, which is empty before the first step."""
        return list(self._last_lr)


class _WarmupLRScheduler(_LRScheduler):
    """Rises in a straight line from 0 to the config's rate over the first `warmup` share of `total_steps`."""

    def __init__(self, total_steps: int, warmup: float = 0.002) -> None:
        require(is_integer(total_steps) and total_steps > 0, "total_steps", total_steps, "a whole number above 0")
        require(is_number(warmup) and 0 <= warmup < 1, "warmup", warmup, "a share from 0 to below 1")
        self.total_steps = total_steps
        self.warmup = warmup

    def get_lr(self, train_step_info: TrainStepInfo) -> list[float]:
        peak = train_step_info.optimizer_config.lr
        step = train_step_info.optimization_step
        warmup_steps = self.warmup * self.total_steps
        if step < warmup_steps:
            return [peak * step / max(1, warmup_steps)]
        return [self._after_warmup(peak, step - warmup_steps, self.total_steps - warmup_steps)]

    def _after_warmup(self, peak: float, done: float, length: float) -> float:
        raise NotImplementedError


class ConstantWarmupLRScheduler(_WarmupLRScheduler):
    """Stays at the config's rate after the warm-up."""

    def _after_warmup(self, peak: float, done: float, length: float) -> float:
        return peak


class LinearWarmupLRScheduler(_WarmupLRScheduler):
    """Falls in a straight line after the warm-up, to 0 at `total_steps`."""

    def _after_warmup(self, peak: float, done: float, length: float) -> float:
        return peak * max(0.0, (length - done) / max(1, length))


class CosineWarmupLRScheduler(_WarmupLRScheduler):
    """Follows `cycles` cosine waves from the warm-up to `total_steps`, and goes on waving after that."""

    def __init__(self, total_steps: int, cycles: float = 0.5, warmup: float = 0.002) -> None:
        super().__init__(total_steps, warmup)
        require(is_number(cycles) and cycles > 0, "cycles", cycles, "a number above 0")
        self.cycles = cycles

    def _after_warmup(self, peak: float, done: float, length: float) -> float:
        return peak * (1 + math.cos(math.tau * self.cycles * done / max(1, length))) / 2


class PolyWarmupLRScheduler(_WarmupLRScheduler):
    """Falls as a power of the steps left, to `lr_end` at `total_steps`."""

    def __init__(self, total_steps: int, lr_end: float = 1e-7, power: float = 1.0, warmup: float = 0.002) -> None:
        super().__init__(total_steps, warmup)
        require(is_number(lr_end) and lr_end >= 0, "lr_end", lr_end, "a number of 0 or more")
        require(is_number(power) and power >= 0, "power", power, "a number of 0 or more")
        self.lr_end = lr_end
        self.power = power

    def get_lr(self, train_step_info: TrainStepInfo) -> list[float]:
        peak = train_step_info.optimizer_config.lr
        require(self.lr_end < peak, "lr_end", self.lr_end, f"below the optimizer's lr of {peak}")
        return super().get_lr(train_step_info)

    def _after_warmup(self, peak: float, done: float, length: float) -> float:
        if done > length:
            return self.lr_end
        return float((peak - self.lr_end) * (1 - done / length) ** self.power + self.lr_end)
