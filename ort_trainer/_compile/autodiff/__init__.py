"""Reverse-mode differentiation of an ONNX graph: one driver and a table of rules."""

from ort_trainer._compile.autodiff import (  # noqa: F401 (each module registers its rules)
    activations,
    arithmetic,
    branches,
    convolution,
    geometry,
    grouped,
    indexing,
    layers,
    layout,
    losses,
    matrices,
    normalization,
    products,
    recurrent,
    reductions,
    second_order,
)
from ort_trainer._compile.autodiff.driver import differentiate, differentiated_values, pull_back
from ort_trainer._compile.autodiff.rules import RULES

__all__ = ["RULES", "differentiate", "differentiated_values", "pull_back"]
