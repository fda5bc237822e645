"""Reverse-mode differentiation of an ONNX graph: one driver and a table of rules. Never imports torch."""

from ort_trainer._autodiff import (  # noqa: F401  (importing a family registers its rules)
    activations,
    arithmetic,
    convolution,
    indexing,
    layout,
    losses,
    normalization,
    products,
    recurrent,
    reductions,
)
from ort_trainer._autodiff.driver import differentiate
from ort_trainer._autodiff.rules import RULES

__all__ = ["RULES", "differentiate"]
