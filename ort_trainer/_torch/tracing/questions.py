"""Answers what a forward asks about the values in its tensors, as an eager run has, and records each question."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from ort_trainer._graph.sizes import evaluate
from ort_trainer._torch import compat
from ort_trainer._torch.tracing import askers
from ort_trainer._torch.tracing.capacities import only_spares_a_slice
from ort_trainer._torch.tracing.guards import term_or_none
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.values import Call, Value

ASK = "float"  # the target of a call that computes an answer or a reading


class OnValues(enum.Enum):
    """What a trace does about a question on values."""

    REFUSE = enum.auto()  # except for an `assert`, which passes unchecked
    ENFORCE = enum.auto()  # the same for an `assert`. On another answer to any other question, the graph fails
    REPORT = enum.auto()  # the graph returns the true answer to each


class Reading(NamedTuple):
    key: str
    value: float


@dataclass(eq=False)
class Question:
    formula: Any  # of sympy
    readings: dict[sympy.Symbol, Reading]
    answer: int
    call: Call  # computes the true answer
    results: list[Value]  # that answer, and then the true readings

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(reading.key for reading in self.readings.values())

    @property
    def is_yes_or_no(self) -> bool:
        return is_condition(self.formula)


def is_condition(formula: Any) -> bool:
    return bool(formula.is_Relational or formula.is_Boolean)


class Questions:
    """Those of one run of the forward."""

    def __init__(self, recorder: Recorder, on_values: OnValues, limit: float = math.inf) -> None:
        """The question after the `limit` raises."""
        self._limit = limit
        self.asked: dict[Any, Question] = {}  # by formula
        self._recorder = recorder
        self._on_values = on_values
        self._readings: dict[sympy.Symbol, Reading] = {}
        self.has_readings = False

    def note(self, number: Any, reading: Reading) -> None:
        """Takes what an eager run has had in the place of a symbolic number."""
        formula = compat.first_expression(number)
        symbols = self._of_data(formula)
        if len(symbols) == 1 and (formula.is_Symbol or isinstance(number, torch.SymBool)):
            self._recorder.symbols.readings[symbols[0]] = self._readings.setdefault(symbols[0], reading).value

    def answer(self, formula: Any) -> Any:
        """Returns None if there is no answer that a graph could be built for."""
        if is_condition(formula) and only_spares_a_slice():
            return sympy.true
        passing = askers.answer_that_passes() if is_condition(formula) else None
        if passing is None or self._on_values is OnValues.REPORT:
            if formula not in self.asked and (question := self._new_question(formula)) is not None:
                self.asked[formula] = question
            if formula in self.asked:
                answer = self.asked[formula].answer
                return sympy.sympify(bool(answer) if is_condition(formula) else answer)
        if passing is None or (self._on_values is OnValues.REPORT and not self.has_readings):
            return None
        self._recorder.symbols.guard_or_defer_runtime_assert(formula if passing else sympy.Not(formula), "assert")
        return sympy.sympify(passing)

    def answer_with(self, formula: Any, readings: dict[sympy.Symbol, float]) -> int | None:
        """Works out the answer for these readings and the example's sizes."""
        if (term := term_or_none(formula)) is None:
            return None
        sizes = {symbol: int(size) for symbol, size in self._recorder.symbols.backed_var_to_val.items()}
        exact = {symbol: int(value) if symbol.is_integer else value for symbol, value in readings.items()}
        return int(evaluate(term, {str(symbol): value for symbol, value in (sizes | exact).items()}))  # type: ignore[misc]

    def _new_question(self, formula: Any) -> Question | None:
        if len(self.asked) >= self._limit:
            raise RuntimeError("it does not stop asking about the values in its tensors")
        symbols = self._of_data(formula)
        is_fraction = not is_condition(formula) and not formula.is_integer  # which no later batch would repeat
        if is_fraction or not all(symbol in self._readings for symbol in symbols):
            return None
        readings = {symbol: self._readings[symbol] for symbol in symbols}
        answer = self.answer_with(formula, {symbol: reading.value for symbol, reading in readings.items()})
        if answer is None:
            return None
        *calls, last = (self._recorder.record_number(ASK, [part], torch.float64) for part in (*symbols, formula))
        return Question(formula, readings, answer, last, [call.results[0] for call in (last, *calls)])

    def _of_data(self, formula: Any) -> list[sympy.Symbol]:
        sizes = self._recorder.symbols.backed_var_to_val
        return sorted((symbol for symbol in formula.free_symbols if symbol not in sizes), key=_age)


def _age(symbol: sympy.Symbol) -> tuple[int, str]:
    return len(symbol.name), symbol.name
