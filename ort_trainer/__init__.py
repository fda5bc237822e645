"""Train PyTorch models in ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ort_trainer._base.errors import (
    CheckpointError,
    ConfigError,
    DeviceError,
    ExportMismatchError,
    InputError,
    ORTTrainerError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from ort_trainer import amp, checkpoint, optim
    from ort_trainer._base.options import ORTTrainerOptions
    from ort_trainer._base.step_info import TrainStepInfo
    from ort_trainer._compile.autodiff.registration import register_gradient
    from ort_trainer._trainer import ORTTrainer

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeviceError",
    "ExportMismatchError",
    "InputError",
    "ORTTrainer",
    "ORTTrainerError",
    "ORTTrainerOptions",
    "TrainStepInfo",
    "UnsupportedModelError",
    "amp",
    "checkpoint",
    "optim",
    "register_gradient",
]

# Imported on first use, so that the commands which need no PyTorch start at once.
_HOMES = {
    "ORTTrainer": "_trainer",
    "ORTTrainerOptions": "_base.options",
    "TrainStepInfo": "_base.step_info",
    "register_gradient": "_compile.autodiff.registration",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
