"""Attention as standard operators, wherever the native kernels do not serve.

This happens before differentiation. So the rules of the standard operators give the backward pass, which reads the
weights that the forward pass has kept.
"""

import dataclasses
from collections.abc import Collection

import onnx_ir as ir

from ort_trainer._compile.autodiff.registration import has_user_rule
from ort_trainer._compile.fusions.attention import Attention
from ort_trainer._compile.lowering.native.attention import has_kernel
from ort_trainer._graph import passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.marks import Mark, add_mark
from ort_trainer._graph.noise import drop_out
from ort_trainer._graph.target import Target

_OPERATORS = ("MatMul", "Mul", "Div", "Add", "Where", "Softmax")


def expand_attention(model: ir.Model, target: Target, differentiated: Collection[ir.Value]) -> None:
    """Leaves only the FusedAttention nodes that get kernels. `differentiated` are the values that need gradients."""
    # Read first, since each rewrite replaces a value that a later node may have as an input.
    originals = {node: Attention.of(node) for node in model.graph if node.op_type == "FusedAttention"}

    def rewrite(op: Builder, node: ir.Node) -> ir.Value | None:
        attention = Attention.of(node)
        result = node.outputs[0]
        if not target.native or not has_kernel(op, attention):
            return _expansion(op, attention, like=result)
        if result not in differentiated:
            return None
        original = originals[node]
        # The kernel has gradients for q, k and v alone, and follows none of the user's rules.
        if any(step.operand in differentiated for step in original.steps) or any(map(has_user_rule, _OPERATORS)):
            return _expansion(op, attention, like=result)
        # The kernel could serve here, as in T5, but checkpoints of such models would go on with other rounding.
        if attention.scale == 1 and (original.q in differentiated or original.flipped_k in differentiated):
            return _expansion(op, attention, like=result)
        if original.row_factors in differentiated:
            unscaled = dataclasses.replace(attention, row_factors=None).add_node(op, like=result)
            return op.Mul(unscaled, attention.row_factors)
        return None

    if originals:
        passes.rewrite(model, {"FusedAttention": rewrite})


def _expansion(op: Builder, attention: Attention, like: ir.Value) -> ir.Value:
    scores = _product(op, attention.q, attention.flipped_k, may_round=attention.rounds_scores)
    for step in attention.steps:
        scores = op.typed_as(step.apply(op, scores), scores)
    weights = op.Softmax(scores, axis=-1)
    if attention.bits is not None:
        weights = drop_out(op, weights, attention.bits, attention.threshold, attention.kept_scale)
    result = op.typed_as(_product(op, weights, attention.v, may_round=attention.rounds_result), like)
    return result if attention.row_factors is None else op.Mul(result, attention.row_factors)


def _product(op: Builder, left: ir.Value, right: ir.Value, *, may_round: bool) -> ir.Value:
    result = op.MatMul(left, right)
    result.shape = ir.Shape([*op.dims(left)[:-1], op.dims(right)[-1]])
    if may_round and (node := result.producer()):
        add_mark(node, Mark.MAY_ROUND)
    return result
