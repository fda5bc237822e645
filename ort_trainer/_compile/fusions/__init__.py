"""Finds formulas in a forward graph, and makes one composite node of each."""

from collections.abc import Collection

import onnx_ir as ir

from ort_trainer._compile.fusions import (
    attention,
    gated_unit,
    gelu,
    grouped,
    head_views,
    low_rank,
    merged_heads,
    rms_norm,
    rotary,
    slices,
)
from ort_trainer._compile.fusions.matching import first_match
from ort_trainer._graph import passes

# By the operator that ends the formula. A pattern returns the composite's result, or None if it does not match.
PATTERNS: dict[str, list[passes.Rewrite]] = {
    "GroupedGemm": [grouped.absorb_transpose],
    "MatMul": [attention.match_products],
    "Mul": [gelu.match, attention.match_row_factors],
    "Transpose": [merged_heads.match_result],
}
# These run after those above, since they reuse parts of their formulas.
_LAYER_PATTERNS: dict[str, list[passes.Rewrite]] = {
    "Add": [rotary.match_sum],
    "Concat": [rotary.match_rest, rotary.match_halves],
    "Div": [rms_norm.match, low_rank.match],
    "Mul": [rms_norm.match, rms_norm.match_scale, gated_unit.match_silu, gated_unit.match_factor, low_rank.match],
    "Reshape": [rotary.match_halves],
}
_LAYER_PARTS = (gated_unit, head_views, low_rank, rms_norm, rotary, slices)
_LAYER_OPERATORS = {name for part in _LAYER_PARTS for name in part.OPERATORS}


def fuse(model: ir.Model, with_own_rules: Collection[str] = ()) -> None:
    """`with_own_rules` are the operators whose gradient rules a user has replaced, which a composite would bypass."""
    _apply(model, PATTERNS)
    if _LAYER_OPERATORS.isdisjoint(with_own_rules):
        _apply(model, _LAYER_PATTERNS)
        _apply(model, {"Slice": [slices.match]})  # those that no formula has taken
        if any(node.op_type == "FusedAttention" for node in model.graph):
            head_views.sink_transposes(model)


def _apply(model: ir.Model, patterns: dict[str, list[passes.Rewrite]]) -> None:
    if any(node.op_type in patterns for node in model.graph):
        passes.rewrite(model, {op_type: first_match(choices) for op_type, choices in patterns.items()})
