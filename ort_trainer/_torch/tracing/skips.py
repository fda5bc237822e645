"""Finds the questions with which a loop over experts skips those that have no rows."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from ort_trainer._graph.assumptions import place_of
from ort_trainer._torch.tracing.coin_flips import Flip
from ort_trainer._torch.tracing.questions import Question, Questions
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.symbols import example_of


def find_skips(recorder: Recorder, questions: Questions) -> Iterator[Flip]:
    """Such a question tells none from some. One place asks it several times, and selects rows after it."""
    selecting = _followed_by_selections(recorder, questions)
    places = collections.defaultdict(list)
    for question in questions.asked.values():
        if question.is_yes_or_no and len(question.readings) == 1:
            (symbol,) = question.readings
            readings: dict[Any, float] = {questions.answer_with(question.formula, {symbol: n}): n for n in (0, 1)}
            if symbol.is_integer and readings.keys() == {0, 1}:
                places[place_of(question.keys[0])].append((question, readings))
    for asked in places.values():
        if len(asked) > 1 and any(question in selecting for question, _ in asked):
            yield from (Flip(question.keys[0], readings, is_drawn=False) for question, readings in asked)


def without_skips_like(question: Question | None, flips: Sequence[Flip]) -> list[Flip]:
    """Leaves out the skips that are asked in the same turn of the same loop, in any module. Or else all of them.

    So a loop with one turn that would raise, for a slot behind the last expert, keeps its other skips.
    """
    turn = question and _turn_of(question.keys[0])
    kept = [flip for flip in flips if flip.is_drawn or _turn_of(flip.key) != turn]
    is_first = question is not None and question.keys[0] == next(flip.key for flip in flips if not flip.is_drawn)
    return kept if len(kept) < len(flips) and not is_first else [flip for flip in flips if flip.is_drawn]


def _turn_of(key: str) -> str:
    return key.rpartition(" at ")[2]


def _followed_by_selections(recorder: Recorder, questions: Questions) -> set[Question]:
    """Returns the questions between which and the next there is a tensor whose size depends on data."""
    asking = {question.call: question for question in questions.asked.values()}
    found = set()
    latest = None
    for call in recorder.calls:
        latest = asking.get(call, latest)
        if latest and any(example_of(size) is None for value in call.results for size in value.type.shape):
            found.add(latest)
    return found
