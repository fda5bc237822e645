"""Private refinements of the public errors."""

from ort_trainer._errors import ConfigError, UnsupportedModelError


class ModelNotFoundError(ConfigError, FileNotFoundError):
    pass


class ConversionError(ConfigError, UnsupportedModelError):
    """The model and the chosen opset do not go together. Either of them may be the one to change."""
