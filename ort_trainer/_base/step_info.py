"""Where a run stands."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainStepInfo:
    """The trainer's counters, and what its last update did."""

    optimizer_config: Any = field(repr=False)
    all_finite: bool = True
    """False from a non-finite gradient until the next update."""
    fetches: Sequence[str] = field(default_factory=list)
    """Names of the outputs that `train_step` returns. Empty for all."""
    optimization_step: int = 0
    """Updates applied."""
    step: int = 0
    """Calls of `train_step` that returned."""
    lr: float | None = None
    """The first group's rate in the last update."""
    grad_norm: float | None = None
    """The norm of all gradients in the last update, before clipping."""
