"""Finds attention on float32 tensors of [batch, heads, positions, features], and makes a FusedAttention of it.

Batch and heads may be one axis, in all of the formula or in parts. It stays as it is if anything else reads the
scores or the weights, as when the model returns them.
"""

import dataclasses
import math
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._compile.fusions.attention_node import Attention, Change, ScoreStep
from ort_trainer._compile.fusions.matching import private_producer, scaled
from ort_trainer._compile.fusions.merged_heads import batch_and_heads, mask_with_heads, regrouped, with_heads
from ort_trainer._compile.fusions.shared_heads import unrepeated
from ort_trainer._compile.views import has_shape_of, view_of
from ort_trainer._graph import Dim, attribute, operands, scalar_of
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.marks import Mark, has_mark

_MAX_MASKS = 4  # bounds the search through a long sum
_HIGHEST_FILL = -1e3  # of a masked_fill that counts as a mask
_FEWEST_MERGED_QUERIES = 8  # fewer would leave most of the kernel's lanes idle


class _Scores(NamedTuple):
    """The product of queries and keys, and the steps from there: a scale, a cap and masks."""

    product: ir.Node
    steps: tuple[tuple[ScoreStep, ir.Value], ...] = ()  # each with its result

    def then(self, step: ScoreStep, result: ir.Value) -> "_Scores":
        return _Scores(self.product, (*self.steps, (step, result)))


def match_products(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the product of the weights with the values."""
    weights, v = operands(node)
    result = node.outputs[0]
    dropout = _private(weights, "DropoutWithBits")
    softmax = _private(operands(dropout)[0] if dropout else weights, "Softmax")
    if softmax is None or not _is_heads(softmax.outputs[0]):
        return None
    if attribute(softmax, "axis", -1) not in (-1, op.rank(softmax.outputs[0]) - 1):
        return None
    if (scores := _match_scores(operands(softmax)[0])) is None:
        return None
    q, flipped_k = operands(scores.product)
    if not all(map(_is_heads, (q, flipped_k, weights, v, result))) or (dropout and operands(dropout)[1].shape is None):
        return None
    leading = batch_and_heads(op, [q, *(value for _, value in scores.steps), weights])
    if not _have_same_heads(op, scores, weights, v, leading):
        return None
    steps = [
        step if op.rank(value) == 4 else step._replace(operand=mask_with_heads(op, step.operand, leading))
        for step, value in scores.steps
    ]
    q, flipped_k, v = (_with_heads(op, x, leading) for x in (q, flipped_k, v))
    found = Attention(
        q,
        *unrepeated(op, flipped_k, v),
        tuple(steps),
        rounds_scores=has_mark(scores.product, Mark.MAY_ROUND),
        rounds_result=has_mark(node, Mark.MAY_ROUND),
    )
    if dropout:
        threshold = attribute(dropout, "threshold")
        scale = attribute(dropout, "scale")
        found = dataclasses.replace(found, bits=dropout.inputs[1], threshold=threshold, kept_scale=scale)
    like = ir.val("", result.dtype, ir.Shape([*leading, *op.dims(result)[-2:]]))
    return op.reshape(found.add_node(op, like=result if op.rank(result) == 4 else like), op.dims(result))


def _have_same_heads(op: Builder, scores: _Scores, weights: ir.Value, v: ir.Value, leading: list[Dim]) -> bool:
    """Tells whether nothing is broadcast over batch or heads but the masks, and keys and values of one head."""
    q, flipped_k = operands(scores.product)
    of_keys, of_values = op.dims(flipped_k)[:-2], op.dims(v)[:-2]
    if of_keys == of_values == [leading[0], 1] and op.dims(q)[:-2] == op.dims(weights)[:-2] == leading:
        of_keys = of_values = leading
    if of_keys != op.dims(q)[:-2] or of_values != op.dims(weights)[:-2]:
        return False
    if op.rank(q) == 3 and isinstance(queries := op.dims(q)[1], int) and queries < _FEWEST_MERGED_QUERIES:
        return False
    for step, value in scores.steps:
        if op.rank(value) == 3 and op.dims(step.operand)[:-2] not in ([], [1], op.dims(value)[:1]):
            return False
    return all(op.rank(x) == 3 or op.dims(x)[:2] == leading for x in (q, weights, *(x for _, x in scores.steps)))


def _with_heads(op: Builder, x: ir.Value, leading: list[Dim]) -> ir.Value:
    if op.rank(x) == 3:
        return with_heads(op, x, leading)
    source, order = view_of(x)
    if order not in ((0, 1, 2, 3), (0, 1, 3, 2)) or not regrouped(source.producer()):
        return x
    return op.transpose(with_heads(op, source, op.dims(x)[:2]), order)


def match_row_factors(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the product of a FusedAttention with one factor for each row."""
    result, factors = operands(node)
    fused = private_producer(result, "FusedAttention")
    if fused is None or not factors.shape or factors.shape[-1] != 1 or not has_shape_of(node.outputs[0], result):
        return None
    found = Attention.of(fused)
    if found.row_factors is not None:
        return None
    return dataclasses.replace(found, row_factors=factors).add_node(op, like=result)


def _is_heads(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and value.shape is not None and value.shape.rank() in (3, 4)


def _private(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Does what `private_producer` does, and also looks behind the merging and splitting of heads."""
    while (source := regrouped(private_producer(value, "Reshape"))) is not None:
        value = source
    return private_producer(value, *op_types)


def _match_scores(scores: ir.Value, masks_left: int = _MAX_MASKS) -> _Scores | None:
    node = _private(scores, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None or not _is_heads(result := node.outputs[0]):
        return None
    if node.op_type == "MatMul":
        return _Scores(node)
    if capped := _match_cap(node):
        return capped
    if scaled(node):
        product = _private(operands(node)[0], "MatMul")
        change = Change.MUL if node.op_type == "Mul" else Change.DIV
        return None if product is None else _Scores(product).then(ScoreStep(change, operands(node)[1]), result)
    for unmasked, step in _as_masking(node, may_fill=masks_left == _MAX_MASKS):
        may_mask = masks_left and step.operand.shape is not None and has_shape_of(unmasked, result)
        if may_mask and (found := _match_scores(unmasked, masks_left - 1)):
            return found.then(step, result)
    return None


def _match_cap(node: ir.Node) -> _Scores | None:
    if node.op_type != "Mul" or not scaled(node):
        return None
    curve, cap = operands(node)
    tanh = private_producer(curve, "Tanh")
    division = private_producer(operands(tanh)[0], "Div") if tanh else None
    if division is None or not scaled(division) or scalar_of(division.inputs[1]) != scalar_of(cap):
        return None
    found = _match_scores(operands(division)[0], masks_left=0)
    if found is None or any(step.change is Change.CAP for step, _ in found.steps):
        return None
    return found.then(ScoreStep(Change.CAP, cap), node.outputs[0])


def _as_masking(node: ir.Node, *, may_fill: bool) -> list[tuple[ir.Value, ScoreStep]]:
    """Returns each way to read the node as a mask on one of its inputs. With `may_fill`, it may be a finite one."""
    if node.op_type == "Add":
        first, second = operands(node)
        return [(first, ScoreStep(Change.ADD, second)), (second, ScoreStep(Change.ADD, first))]
    if node.op_type == "Where":
        condition, if_true, if_false = operands(node)
        for change, kept, other in ((Change.KEEP_WHERE, if_true, if_false), (Change.HIDE_WHERE, if_false, if_true)):
            fill = scalar_of(other)
            if fill is not None and fill <= (_HIGHEST_FILL if may_fill else -math.inf):
                return [(kept, ScoreStep(change, condition, fill))]
    return []
