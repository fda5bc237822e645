"""The former home of type inference."""

from ort_trainer._graph.tensor_types import evaluate

__all__ = ["evaluate"]
