"""Finds the questions that random draws alone decide, such as whether to drop a layer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ort_trainer._torch import compat
from ort_trainer._torch.operators import markers
from ort_trainer._torch.tracing.questions import Question, Questions
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, Call, Value, leaves, mapped

# The least and the greatest draw.
_EXTREMES = {markers.uniform_like: (0.0, 1 - 2.0**-24), markers.normal_like: (-6.0, 6.0)}


class Flip(NamedTuple):
    """A question whose two sides one graph should have."""

    key: str  # of its only reading
    readings: dict[int, float]  # for each answer, a reading that gives it
    is_drawn: bool = True  # or else the batch decides it, and no run may be given another answer


def find_coin_flips(recorder: Recorder, questions: Questions, batch: Iterable[Value]) -> Iterator[Flip]:
    """Leaves out a question that always has the same answer, as at a drop rate of 0."""
    items = {s: call for call, number in recorder.numbers.items() for s in compat.first_expression(number).free_symbols}
    batch = set(batch)
    for question in questions.asked.values():
        if (symbol := _only_symbol(question)) not in items:
            continue
        sources = recorder.upstream([items[symbol].args[0]], only=lambda _: True)
        calls = [call for call in recorder.calls if not sources.isdisjoint(call.results)]
        inputs = [value for value in sources if value.is_input]
        is_random = any(call.target in _EXTREMES for call in calls)
        if not is_random or any(value in batch or value.is_differentiable for value in inputs):
            continue
        are_known = not inputs and not any(isinstance(x, SYMBOLIC_NUMBERS) for call in calls for x in call.operands())
        extremes = [_at_extreme(calls, end) for end in (0, 1)] if are_known else [0.0, 1.0]
        readings: dict[Any, float] = {questions.answer_with(question.formula, {symbol: x}): x for x in extremes}
        if len(readings) == 2:
            yield Flip(question.keys[0], readings)


def _only_symbol(question: Question) -> sympy.Symbol | None:
    return next(iter(question.readings)) if question.is_yes_or_no and len(question.readings) == 1 else None


def _at_extreme(calls: Sequence[Call], end: int) -> float:
    """Computes the last call's result, with every draw at one end of its range."""
    known: dict[Value, Any] = {}
    for call in calls:
        args, kwargs = mapped(Value, lambda value: known.get(value, value.constant), (call.args, call.kwargs))
        if call.target in _EXTREMES:
            results = torch.full_like(args[0], _EXTREMES[call.target][end])
        else:
            results = call.target(*args, **kwargs)
        known.update(zip(call.results, leaves(results), strict=True))
    return float(known[calls[-1].results[0]])
