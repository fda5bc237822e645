"""Finds attention on float32 tensors of [batch, heads, positions, features], and makes a FusedAttention of it.

It stays as it is if anything else reads the scores or the weights, as when the model returns them.
"""

import dataclasses
import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import private_producer, scaled
from ort_trainer._compile.fusions.shared_heads import unrepeated
from ort_trainer._compile.views import has_shape_of
from ort_trainer._graph import attribute, operands, scalar_of
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.marks import Mark, has_mark

_MAX_MASKS = 4  # bounds the search through a long sum


class Change(enum.Enum):
    """What is done to the scores before the softmax, with one operand."""

    MUL = enum.auto()  # by a constant
    DIV = enum.auto()
    ADD = enum.auto()
    KEEP_WHERE = enum.auto()  # the others become minus infinity
    HIDE_WHERE = enum.auto()
    CAP = enum.auto()  # cap * tanh(scores / cap), for a constant


class ScoreStep(NamedTuple):
    change: Change
    operand: ir.Value

    def apply(self, op: Builder, scores: ir.Value | float) -> ir.Value:
        match self.change:
            case Change.MUL:
                return op.Mul(scores, self.operand)
            case Change.DIV:
                return op.Div(scores, self.operand)
            case Change.ADD:
                return op.Add(scores, self.operand)
            case Change.KEEP_WHERE:
                return op.Where(self.operand, scores, -math.inf)
            case Change.HIDE_WHERE:
                return op.Where(self.operand, -math.inf, scores)
            case Change.CAP:
                return op.Mul(op.Tanh(op.Div(scores, self.operand)), self.operand)


@dataclass(frozen=True)
class Attention:
    """The inputs and attributes of a FusedAttention: dropout(softmax(steps(q @ flipped_k))) @ v * row_factors."""

    q: ir.Value
    flipped_k: ir.Value  # [batch, heads, features, positions], perhaps with one head for each group of q's
    v: ir.Value
    steps: tuple[ScoreStep, ...]  # as the model has them, so that the expansion gives the same bits
    bits: ir.Value | None = None  # of dropout
    row_factors: ir.Value | None = None  # zero for the rows that see no key
    threshold: int = 0
    kept_scale: float = 1.0
    rounds_scores: bool = False  # each product's Mark.MAY_ROUND
    rounds_result: bool = False
    skips_blind_rows: bool = False  # a row that sees no key gives zeros. Only for the kernel

    @classmethod
    def of(cls, node: ir.Node) -> "Attention":
        inputs = operands(node, len(node.inputs) + 2)  # pruning cuts off absent inputs at the end
        q, flipped_k, v, bits, row_factors, *step_operands = inputs
        changes = [Change(number) for number in attribute(node, "steps", ())]
        steps = tuple(map(ScoreStep, changes, step_operands))
        attributes = {name: found.value for name, found in node.attributes.items() if name != "steps"}
        return cls(q, flipped_k, v, steps, bits, row_factors, **attributes)

    @property
    def scale(self) -> float | None:
        """The constant that the scores are multiplied by, if there is one."""
        for change, operand in self.steps:
            if change in (Change.MUL, Change.DIV) and (number := scalar_of(operand)):
                return number if change is Change.MUL else 1 / number
        return None

    @property
    def cap(self) -> float | None:
        return next((scalar_of(operand) for change, operand in self.steps if change is Change.CAP), None)

    @property
    def masks(self) -> list[ScoreStep]:
        """The last steps: all that neither scale nor cap."""
        return [step for step in self.steps if step.change not in (Change.MUL, Change.DIV, Change.CAP)]

    def add_node(self, op: Builder, like: ir.Value) -> ir.Value:
        inputs = [self.q, self.flipped_k, self.v, self.bits, self.row_factors, *(step.operand for step in self.steps)]
        return op.high_level(
            "FusedAttention",
            *inputs,
            like=like,
            steps=[step.change.value for step in self.steps] or None,
            threshold=self.threshold,
            kept_scale=self.kept_scale,
            rounds_scores=int(self.rounds_scores),
            rounds_result=int(self.rounds_result),
            skips_blind_rows=int(self.skips_blind_rows),
        )


def match_products(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the product of the weights with the values."""
    weights, v = operands(node)
    dropout = private_producer(weights, "DropoutWithBits")
    softmax = private_producer(operands(dropout)[0] if dropout else weights, "Softmax")
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    if (scores := _match_scores(operands(softmax)[0])) is None:
        return None
    product, steps = scores
    q, flipped_k = operands(product)
    if not all(map(_is_heads, (q, flipped_k, v, node.outputs[0]))):
        return None
    batch, heads = op.dims(q)[:2]
    if op.dims(flipped_k)[:2] != op.dims(v)[:2] or op.dims(v)[:2] not in ([batch, heads], [batch, 1]):
        return None
    flipped_k, v = unrepeated(op, flipped_k, v)
    found = Attention(
        q,
        flipped_k,
        v,
        tuple(steps),
        rounds_scores=has_mark(product, Mark.MAY_ROUND),
        rounds_result=has_mark(node, Mark.MAY_ROUND),
    )
    if dropout:
        threshold = attribute(dropout, "threshold")
        scale = attribute(dropout, "scale")
        found = dataclasses.replace(found, bits=dropout.inputs[1], threshold=threshold, kept_scale=scale)
    return found.add_node(op, like=node.outputs[0])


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
    return value.dtype == ir.DataType.FLOAT and value.shape is not None and value.shape.rank() == 4


def _match_scores(scores: ir.Value, masks_left: int = _MAX_MASKS) -> tuple[ir.Node, list[ScoreStep]] | None:
    """Returns the product of queries and keys, and the steps from there to the scores: a scale, a cap and masks."""
    node = private_producer(scores, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None:
        return None
    if node.op_type == "MatMul":
        return node, []
    if capped := _match_cap(node):
        return capped
    if scaled(node):
        product = private_producer(operands(node)[0], "MatMul")
        change = Change.MUL if node.op_type == "Mul" else Change.DIV
        return None if product is None else (product, [ScoreStep(change, operands(node)[1])])
    for unmasked, step in _as_masking(node):
        may_mask = masks_left and step.operand.shape is not None and has_shape_of(unmasked, scores)
        if may_mask and (found := _match_scores(unmasked, masks_left - 1)):
            product, steps = found
            return product, [*steps, step]
    return None


def _match_cap(node: ir.Node) -> tuple[ir.Node, list[ScoreStep]] | None:
    if node.op_type != "Mul" or not scaled(node):
        return None
    curve, cap = operands(node)
    tanh = private_producer(curve, "Tanh")
    division = private_producer(operands(tanh)[0], "Div") if tanh else None
    if division is None or not scaled(division) or scalar_of(division.inputs[1]) != scalar_of(cap):
        return None
    found = _match_scores(operands(division)[0], masks_left=0)
    if found is None or any(step.change is Change.CAP for step in found[1]):
        return None
    return found[0], [*found[1], ScoreStep(Change.CAP, cap)]


def _as_masking(node: ir.Node) -> list[tuple[ir.Value, ScoreStep]]:
    """Returns each way to read the node as a mask on one of its inputs."""
    if node.op_type == "Add":
        first, second = operands(node)
        return [(first, ScoreStep(Change.ADD, second)), (second, ScoreStep(Change.ADD, first))]
    if node.op_type == "Where":
        condition, if_true, if_false = operands(node)
        if scalar_of(if_false) == -math.inf:
            return [(if_true, ScoreStep(Change.KEEP_WHERE, condition))]
        if scalar_of(if_true) == -math.inf:
            return [(if_false, ScoreStep(Change.HIDE_WHERE, condition))]
    return []
