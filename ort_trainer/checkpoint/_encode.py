"""The former home of `encode`."""

from ort_trainer.checkpoint._tree import encode

__all__ = ["encode"]
