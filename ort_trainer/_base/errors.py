"""The errors users can catch. Each also derives from the built-in type that Microsoft's ORTTrainer raised."""


class ORTTrainerError(Exception):
    """Base of every error that ort_trainer raises on purpose."""


class ConfigError(ORTTrainerError, ValueError):
    """A bad argument or option."""


class InputError(ORTTrainerError, ValueError, RuntimeError):
    """A bad batch. The step that raised it changed nothing."""


class UnsupportedModelError(ORTTrainerError, RuntimeError):
    """The model does something that cannot be trained here with PyTorch's results."""


class ExportMismatchError(ORTTrainerError, AssertionError):
    """The exported model disagrees with PyTorch on the batch it was built with."""


class CheckpointError(ORTTrainerError, RuntimeError):
    """A damaged, foreign, newer or mismatched checkpoint, or a failed save."""


class DeviceError(ORTTrainerError, RuntimeError):
    """The requested device cannot be used."""


# Private refinements, for the cases in which the original raised another built-in type.


class HyperparameterError(ConfigError, AssertionError):
    pass


class UnknownWeightError(ConfigError, RuntimeError):
    pass


class NotCopyableError(ConfigError, TypeError):
    pass


class OtherOptimizerError(CheckpointError, AssertionError):
    pass


class CheckpointExistsError(CheckpointError, FileExistsError):
    pass


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    pass


class ModelNotFoundError(ConfigError, FileNotFoundError):
    pass


class ConversionError(ConfigError, UnsupportedModelError):
    """The model and the chosen opset do not go together. Either of them may be the one to change."""
