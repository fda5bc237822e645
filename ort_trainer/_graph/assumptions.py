"""What a forward graph takes for granted about the values in its tensors, and what a run says of that.

Where the forward asks a question such as `if mask.any()`, the graph has one side only. It also computes the answer,
so each run tells whether that side was the right one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.size_checks import fail_unless

# A float64 vector: each assumption's answer, followed by its readings. NaN answers a question that a run has skipped.
ANSWERS = Port(Role.STATUS, "answers").name

_OTHER_VALUES = "the_model_branches_on_values_and_was_exported_for_another_side"

# The numbers that a forward takes out of tensors. Each key names a place in the code, and which reading there it is.
Readings = Mapping[str, float]


def place_of(key: str) -> str:
    return key.rpartition(" #")[0]


class Assumption(NamedTuple):
    question: str  # a formula
    keys: tuple[str, ...]  # of the readings in it
    answer: float  # 0 or 1, or the whole number that Python has asked for
    can_force: bool = True  # whether an eager run can be made to give that answer, and still compute the same

    @property
    def place(self) -> str:
        return place_of(self.keys[0])


class Miss(NamedTuple):
    """What a run has found out before it took a wrong side. After that, nothing that it computes counts."""

    answered: tuple[Assumption, ...]  # with their true answers. The last is the one that the graph has missed
    readings: Readings

    def rules_out(self, assumptions: Sequence[Assumption]) -> bool:
        """Tells whether another graph would miss too."""
        for known, assumed in zip(self.answered, assumptions, strict=False):
            if (known.question, known.keys) != (assumed.question, assumed.keys):
                return False
            if known.answer != assumed.answer:
                return True
        return False


def find_miss(assumptions: Sequence[Assumption], answers: Sequence[float]) -> Miss | None:
    """Reads a run's output ANSWERS."""
    answered = []
    readings: dict[str, float] = {}
    for assumption, start in _positions(assumptions):
        if math.isnan(answer := answers[start]):
            answered.append(assumption)
            continue
        answered.append(assumption._replace(answer=answer))
        readings.update(zip(assumption.keys, answers[start + 1 :], strict=False))
        if answer != assumption.answer:
            return Miss(tuple(answered), readings)
    return None


def answer_count(assumptions: Sequence[Assumption]) -> int:
    return sum(1 + len(assumption.keys) for assumption in assumptions)


def gather_answers(model: ir.Model, count: int) -> None:
    """Joins the graph's last outputs, which are scalars, into ANSWERS."""
    op = Builder(model.graph, find_sizes=False)
    scalars = [model.graph.outputs.pop() for _ in range(count)][::-1]
    op.output(ANSWERS, op.Concat(*(op.Unsqueeze(scalar, [0]) for scalar in scalars), axis=0))


def enforce_assumptions(model: ir.Model, assumptions: Sequence[Assumption]) -> None:
    """Makes the graph fail on a miss instead of reporting it, as it must wherever no trainer reads ANSWERS."""
    op = Builder(model.graph, find_sizes=False)
    vector = model.graph.outputs.pop()
    answers = op.Gather(vector, [start for _, start in _positions(assumptions)])
    assumed = op.constant([assumption.answer for assumption in assumptions], ir.DataType.DOUBLE)
    is_off = op.Greater(op.Abs(op.Sub(answers, assumed)), 0.0)  # which a NaN is not
    fail_unless(op, op.Equal(op.ReduceSum(op.cast(is_off, ir.DataType.INT64), keepdims=0), 0), _OTHER_VALUES)


def _positions(assumptions: Sequence[Assumption]) -> Iterator[tuple[Assumption, int]]:
    start = 0
    for assumption in assumptions:
        yield assumption, start
        start += 1 + len(assumption.keys)
