"""Takes from attention's operands the work that its kernel does on the way. It comes before differentiation."""

import dataclasses
import math

import onnx_ir as ir

from ort_trainer._compile.fusions.attention_node import Attention, Change, ScoreStep
from ort_trainer._compile.fusions.matching import inputs_of, scaled
from ort_trainer._graph import attribute, constant_of, operands, produced_by, scalar_of, traits
from ort_trainer._graph.builder import Builder

_SCALINGS = (Change.MUL, Change.DIV)


def with_scale_on_scores(op: Builder, attention: Attention) -> Attention:
    """Moves constant factors from the queries and keys to the scores."""
    q, first = _unscaled(op, attention.q)
    flipped_k, second = _unscaled(op, attention.flipped_k)
    if q is attention.q and flipped_k is attention.flipped_k:
        return attention
    scale = ScoreStep(Change.MUL, op.constant(first * second * (attention.scale or 1), q.dtype))
    others = [step for step in attention.steps if step.change not in _SCALINGS]
    return dataclasses.replace(attention, q=q, flipped_k=flipped_k, steps=(scale, *others))


def _unscaled(op: Builder, x: ir.Value) -> tuple[ir.Value, float]:
    views = []
    source = x
    while (node := source.producer()) and node.op_type in traits.REARRANGEMENTS and not node.domain:
        views.append(node)
        source = operands(node)[0]
    if (found := scaled(source.producer())) is None:
        return x, 1
    x, factor = found
    for view in reversed(views):
        x = op.typed_as(op.node(view.op_type, [x, *view.inputs[1:]], view.attributes)[0], view.outputs[0])
    return x, factor


def with_plain_mask(attention: Attention) -> Attention:
    """Undoes what the decomposition of `scaled_dot_product_attention` does about rows that see no key."""
    if len(attention.masks) != 1 or attention.masks[0].change is not Change.ADD:
        return attention
    sees_any = inputs_of(attention.row_factors, "Cast")[0]
    is_seen = _under_any(sees_any)
    added = attention.masks[0].operand
    if is_seen is None:
        return attention
    if _is_logarithm_of(added, is_seen, sees_any):
        mask = ScoreStep(Change.KEEP_WHERE, is_seen)
    elif (bias := _bias_in(added, is_seen, sees_any)) is not None:
        mask = ScoreStep(Change.ADD, bias)
    else:
        return attention
    steps = (*attention.steps[:-1], mask)
    return dataclasses.replace(attention, steps=steps, row_factors=None, skips_blind_rows=True)


def _under_any(value: ir.Value | None) -> ir.Value | None:
    """Returns x, for the test whether any element along the last axis of a boolean x holds."""
    largest, zero = inputs_of(value, "Greater")
    if (reduction := produced_by(largest, "ReduceMax")) is None or scalar_of(zero) != 0:
        return None
    numbers, given_axes = operands(reduction, 2)
    x: ir.Value | None = inputs_of(numbers, "Cast")[0]
    axes = constant_of(given_axes)
    if x is None or x.dtype != ir.DataType.BOOL or not x.shape or axes is None:
        return None
    return x if axes.tolist() in ([-1], [len(x.shape) - 1]) and attribute(reduction, "keepdims", 1) else None


def _is_logarithm_of(added: ir.Value, is_seen: ir.Value, sees_any: ir.Value) -> bool:
    """Tests for log(is_seen | ~sees_any)."""
    first, second = inputs_of(inputs_of(inputs_of(added, "Log")[0], "Cast")[0], "Or")
    return first is is_seen and inputs_of(second, "Not")[0] is sees_any


def _bias_in(added: ir.Value, is_seen: ir.Value, sees_any: ir.Value) -> ir.Value | None:
    """Returns the bias, for where(sees_any, bias, 0) and is_seen = bias != -inf."""
    if (choice := produced_by(added, "Where")) is None:
        return None
    condition, bias, zero = operands(choice)
    tested, lowest = inputs_of(inputs_of(is_seen, "Not")[0], "Equal")
    is_match = condition is sees_any and tested is bias and scalar_of(zero) == 0 and scalar_of(lowest) == -math.inf
    return bias if is_match else None
