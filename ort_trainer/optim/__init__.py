"""The optimizer configs and learning-rate schedulers of the original ORTTrainer.

A `torch.optim` optimizer and its schedulers can be given to the trainer instead.
"""

from ort_trainer.optim import config, lr_scheduler
from ort_trainer.optim.config import AdamConfig, LambConfig, SGDConfig, _OptimizerConfig
from ort_trainer.optim.lr_scheduler import (
    ConstantWarmupLRScheduler,
    CosineWarmupLRScheduler,
    LinearWarmupLRScheduler,
    PolyWarmupLRScheduler,
    _LRScheduler,
)

__all__ = [
    "AdamConfig",
    "ConstantWarmupLRScheduler",
    "CosineWarmupLRScheduler",
    "LambConfig",
    "LinearWarmupLRScheduler",
    "PolyWarmupLRScheduler",
    "SGDConfig",
    "_LRScheduler",
    "_OptimizerConfig",
    "config",
    "lr_scheduler",
]
