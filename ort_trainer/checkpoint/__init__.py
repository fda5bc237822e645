"""Read checkpoints without a trainer. Importing this module does not import PyTorch."""

from ort_trainer.checkpoint._load import aggregate_checkpoints, load

__all__ = ["aggregate_checkpoints", "load"]
