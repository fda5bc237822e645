"""The inputs and attributes of the composite FusedAttention."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._graph import attribute, operands, scalar_of
from ort_trainer._graph.builder import Builder


class Change(enum.Enum):
    """What is done to the scores before the softmax, with one operand."""

    MUL = enum.auto()  # by a constant
    DIV = enum.auto()
    ADD = enum.auto()
    KEEP_WHERE = enum.auto()  # the others become the step's fill
    HIDE_WHERE = enum.auto()
    CAP = enum.auto()  # cap * tanh(scores / cap), for a constant


class ScoreStep(NamedTuple):
    change: Change
    operand: ir.Value
    fill: float = -math.inf  # only the last step may have another

    def apply(self, op: Builder, scores: ir.Value | float) -> ir.Value:
        match self.change:
            case Change.MUL:
                return op.Mul(scores, self.operand)
            case Change.DIV:
                return op.Div(scores, self.operand)
            case Change.ADD:
                return op.Add(scores, self.operand)
            case Change.KEEP_WHERE:
                return op.Where(self.operand, scores, self.fill)
            case Change.HIDE_WHERE:
                return op.Where(self.operand, self.fill, scores)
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
        if fill := attribute(node, "fill"):
            steps = (*steps[:-1], steps[-1]._replace(fill=fill))
        attributes = {name: found.value for name, found in node.attributes.items() if name not in ("steps", "fill")}
        return cls(q, flipped_k, v, steps, bits, row_factors, **attributes)

    @property
    def scale(self) -> float | None:
        """The constant that the scores are multiplied by, if there is one."""
        for change, operand, _ in self.steps:
            if change in (Change.MUL, Change.DIV) and (number := scalar_of(operand)):
                return number if change is Change.MUL else 1 / number
        return None

    @property
    def cap(self) -> float | None:
        return next((scalar_of(operand) for change, operand, _ in self.steps if change is Change.CAP), None)

    @property
    def fill(self) -> float | None:
        """The finite number that the last mask puts in the place of the scores that it hides."""
        return self.steps[-1].fill if self.steps and math.isfinite(self.steps[-1].fill) else None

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
            fill=self.fill,
            threshold=self.threshold,
            kept_scale=self.kept_scale,
            rounds_scores=int(self.rounds_scores),
            rounds_result=int(self.rounds_result),
            skips_blind_rows=int(self.skips_blind_rows),
        )
