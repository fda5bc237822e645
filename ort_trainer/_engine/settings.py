"""The options that the engine reads at every step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StepSettings:
    accumulation_steps: int = 1
    reduction: str = "mean"
    max_grad_norm: float | None = None
    clips_groups: bool = True  # without `max_grad_norm`: whether a group's own `max_norm_clip` counts
    frozen_weights: tuple[str, ...] = ()
    keep_eval_mode: bool = False
    saves_frozen_weights: bool = True
    scheduler: Any = None
    scheduler_interval: str = "update"


# Users may change options between steps, so the engine asks for the settings each time.
CurrentSettings = Callable[[], StepSettings]
