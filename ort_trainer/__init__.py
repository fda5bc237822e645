"""Train PyTorch models in ONNX Runtime."""

from ort_trainer._errors import (
    CheckpointError,
    ConfigError,
    DeviceError,
    ExportMismatchError,
    InputError,
    ORTTrainerError,
    UnsupportedModelError,
)

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeviceError",
    "ExportMismatchError",
    "InputError",
    "ORTTrainerError",
    "UnsupportedModelError",
]
