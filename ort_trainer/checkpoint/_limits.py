"""The former home of `BadFileError`."""

from ort_trainer.checkpoint._schema import BadFileError

__all__ = ["BadFileError"]
