"""Finds formulas in a forward graph, and makes one composite node of each."""

import onnx_ir as ir

from ort_trainer._compile.fusions import attention, gelu, grouped
from ort_trainer._compile.fusions.matching import first_match
from ort_trainer._graph import passes

# By the operator that ends the formula. A pattern returns the composite's result, or None if it does not match.
PATTERNS: dict[str, list[passes.Rewrite]] = {
    "GroupedGemm": [grouped.absorb_transpose],
    "MatMul": [attention.match_products],
    "Mul": [gelu.match, attention.match_row_factors],
}


def fuse(model: ir.Model) -> None:
    passes.rewrite(model, {op_type: first_match(patterns) for op_type, patterns in PATTERNS.items()})
