"""Merges traces that differ in their answers to some questions into one trace with both sides of each.

The *base* run takes the longer side everywhere. Each question starts a segment, which reaches to the next question.
A run that takes the other side has other calls at the start of that segment, and the same calls at its end.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from ort_trainer._torch import compat
from ort_trainer._torch.operators import markers
from ort_trainer._torch.tracing.questions import ASK, Question
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.symbols import is_same
from ort_trainer._torch.tracing.trace import contents_of
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, Call, Value, as_key, mapped

_FORMULAS = (*SYMBOLIC_NUMBERS, sympy.Basic)


class NotMergeableError(Exception):
    """The sides of the questions are not independent of one another, or do not join again."""


class Run:
    """The calls of one trace, cut after each of the questions. A last call reads all its results."""

    def __init__(self, calls: Sequence[Call], questions: Sequence[Question], results: Sequence[Value]) -> None:
        self.questions = questions
        # The recorder stops a value's gradient once, wherever that is first needed. So those calls count as operands.
        self.stopped = {call.results[0]: call.args[0] for call in calls if call.target is markers.stop}
        self.segments: list[list[Call]] = [[]]
        cuts = {question.call for question in questions}
        for call in (*calls, Call("results", list(results), {}, [], calls[-1].origin)):
            if call.target is not markers.stop:
                self.segments[-1].append(call)
            if call in cuts:
                self.segments.append([])


@dataclass
class _Branch:
    longer: list[Call] = field(default_factory=list)  # those that only the base run has
    other: list[Call] = field(default_factory=list)
    common: list[Call] = field(default_factory=list)


class _Exit(NamedTuple):
    """Says what a result of the longer side is if the other side is taken."""

    branch: int
    otherwise: Value


class Merger:
    def __init__(self, recorder: Recorder, base: Run) -> None:
        self._recorder = recorder
        self._base = base
        self._stopped = dict(base.stopped)
        self._branches = [_Branch(common=calls) for calls in base.segments[1:]]
        self._exits: dict[Value, _Exit] = {}
        self._merged: dict[Value, Value] = {}  # the choice for each exit
        self._unreachable: set[Value] = set()  # the other results of a side, once it has ended

    @property
    def has_other_sides(self) -> bool:
        """Tells whether any side does more than to skip the longer one."""
        constants = (found.otherwise.constant for found in self._exits.values())
        return any(branch.other for branch in self._branches) or any(found is not None for found in constants)

    def learn(self, run: Run, flipped: Collection[int]) -> None:
        """Guesses from a run what the other side of each `flipped` question is. `verify` has the last word."""
        self._stopped |= run.stopped
        pairs = list(zip(self._base.segments[0], run.segments[0], strict=False))
        for index, (ours, theirs) in enumerate(zip(self._base.segments[1:], run.segments[1:], strict=True)):
            common = list(itertools.takewhile(_look_alike, zip(ours[::-1], theirs[::-1], strict=False)))[::-1]
            pairs += common
            if index in flipped:
                longer = len(ours) - len(common)
                self._branches[index] = _Branch(ours[:longer], theirs[: len(theirs) - len(common)], ours[longer:])
        in_base = {b: a for ours, theirs in pairs for a, b in zip(ours.results, theirs.results, strict=False)}
        skipped = {value: i for i in flipped for call in self._branches[i].longer for value in call.results}
        for pair in pairs:
            for mine, other in zip(*map(self._operands, pair), strict=False):
                if mine in skipped:
                    self._exits.setdefault(mine, _Exit(skipped[mine], in_base.get(other, other)))
        for index in flipped:
            other_side = self._branches[index].other
            other_side[:] = [self._reading(call, lambda x: self._in_base(x, in_base)) for call in other_side]

    def _reading(self, call: Call, operand: Callable[[Value], Value]) -> Call:
        """Returns a copy of the call, with other operands."""
        args, kwargs = mapped(Value, operand, (call.args, call.kwargs))
        copy = Call(call.target, args, kwargs, call.results, call.origin)
        if call in self._recorder.numbers:
            self._recorder.numbers[copy] = self._recorder.numbers[call]
        return copy

    def _in_base(self, value: Value, in_base: dict[Value, Value]) -> Value:
        if value in self._stopped:
            stopped = Value(value.type)
            self._stopped[stopped] = self._in_base(self._stopped[value], in_base)
            return stopped
        return in_base.get(value, value)

    def verify(self, run: Run, flipped: Collection[int]) -> None:
        """Raises unless the merged trace, with these questions flipped, makes just the calls of the run."""
        expected = list(self._base.segments[0])
        for index, branch in enumerate(self._branches):
            expected += [*(branch.other if index in flipped else branch.longer), *branch.common]
        actual = [call for segment in run.segments for call in segment]
        _require(len(expected) == len(actual) and all(map(_look_alike, zip(expected, actual, strict=True))))
        values: dict[Value, Value] = {}
        symbols: dict[sympy.Basic, sympy.Basic] = {}
        for ours, theirs in zip(expected, actual, strict=True):
            for mine, other in zip(ours.operands(), theirs.operands(), strict=True):
                if isinstance(mine, Value):
                    source = run.stopped.get(other, other)
                    _require(_are_same(self._taken(mine, flipped), values.get(source, source)))
                    _require(not source.is_differentiable or mine.is_differentiable == other.is_differentiable)
                elif isinstance(mine, _FORMULAS):
                    known = self._recorder.symbols.replace
                    _require(known(_formula(mine)) == known(_formula(other).xreplace(symbols)))
            values.update(zip(theirs.results, ours.results, strict=True))
            for mine, other in zip(self._numbers_made(ours), self._numbers_made(theirs), strict=False):
                for new, old in zip(self._of_data(other), self._of_data(mine), strict=False):
                    symbols.setdefault(new, old)

    def record(self, are_drawn: Sequence[bool]) -> tuple[list[Value], dict[Value, Value]]:
        """Gives the recorder the merged calls. Returns the results, and what stands for those of skipped questions."""
        self._recorder.start_over()
        answers: dict[Value, Value] = {}
        self._add(self._base.segments[0], self._read)
        for index, (question, branch) in enumerate(zip(self._base.questions, self._branches, strict=True)):
            answers |= self._add_branch(index, question, branch, are_drawn[index])
            self._add(branch.common, self._read)
        return list(self._recorder.calls.pop().args), answers

    def _add_branch(self, index: int, question: Question, branch: _Branch, is_drawn: bool) -> dict[Value, Value]:
        recorder = self._recorder
        recorder.origin = question.call.origin
        flag = recorder.record_number("eq", [question.results[0], question.answer], torch.bool).results[0]
        longer, other = self._side(branch.longer, flag, True), self._side(branch.other, flag, False)
        recorder.origin = question.call.origin
        for value, found in self._exits.items():
            if found.branch == index:
                _require(_have_same_type(value, found.otherwise))
                self._merged[value] = self._choose(flag, longer(value), other(found.otherwise), is_drawn)
        results = [value for call in (*branch.longer, *branch.other) for value in call.results]
        self._unreachable.update(value for value in results if value not in self._merged)
        unasked = recorder.constant(torch.tensor(torch.nan, dtype=torch.float64))
        _require(all(call.target != ASK for call in branch.other))
        asking = [call for call in branch.longer if call.target == ASK]
        _require(is_drawn or not asking)  # an eager run that skips the side would number those questions otherwise
        return {call.results[0]: self._choose(flag, call.results[0], unasked, is_drawn) for call in asking}

    def _side(self, calls: Sequence[Call], flag: Value, side: bool) -> Callable[[Value], Value]:
        """Adds the calls. Returns the function that gives a value as that side reads it."""
        inside = {value: value for call in calls for value in call.results}

        def enter(value: Value) -> Value:
            if value not in inside:
                outer = self._read(value)
                inside[value] = (
                    self._marked(markers.gate, [outer, flag, side], outer) if outer.is_differentiable else outer
                )
            return inside[value]

        self._add(calls, enter)
        return enter

    def _add(self, calls: Sequence[Call], read: Callable[[Value], Value]) -> None:
        recorder = self._recorder

        def operand(value: Value) -> Value:
            if value in self._stopped:
                return recorder.without_gradient(read(self._stopped[value]))
            return read(value)

        for call in calls:
            recorder.origin = call.origin
            copy = self._reading(call, operand)
            recorder.calls.append(copy)

    def _read(self, value: Value) -> Value:
        _require(value not in self._unreachable)
        return self._merged.get(value, value)

    def _choose(self, flag: Value, longer: Value, other: Value, is_drawn: bool) -> Value:
        return self._marked(markers.choose, [flag, longer, other, is_drawn], longer)

    def _marked(self, marker: Any, args: list[Any], like: Value) -> Value:
        result = Value(like.type, like.is_differentiable)
        self._recorder.calls.append(Call(marker, args, {}, [result], self._recorder.origin))
        return result

    def _taken(self, value: Value, flipped: Collection[int]) -> Value:
        value = self._stopped.get(value, value)
        while value in self._exits and self._exits[value].branch in flipped:
            value = self._exits[value].otherwise
        return value

    def _operands(self, call: Call) -> Iterator[Value]:
        return (self._stopped.get(x, x) for x in call.operands() if isinstance(x, Value))

    def _numbers_made(self, call: Call) -> list[Any]:
        sizes = [size for value in call.results for size in value.type.shape]
        return [self._recorder.numbers.get(call), *sizes]

    def _of_data(self, number: Any) -> list[sympy.Symbol]:
        symbols = _formula(number).free_symbols if isinstance(number, SYMBOLIC_NUMBERS) else ()
        return sorted((found for found in symbols if found not in self._recorder.symbols.backed_var_to_val), key=str)


def _look_alike(pair: tuple[Call, Call]) -> bool:
    return _outline(pair[0]) == _outline(pair[1])


def _outline(call: Call) -> Hashable:
    def kind(operand: Any) -> Any:
        return Value if isinstance(operand, Value) else sympy.Basic if isinstance(operand, _FORMULAS) else repr(operand)

    return call.target, call.origin, len(call.results), as_key((call.args, call.kwargs), kind)


def _formula(number: Any) -> Any:
    return number if isinstance(number, sympy.Basic) else compat.first_expression(number)


def _are_same(a: Value, b: Value) -> bool:
    if a.constant is None or b.constant is None:
        return a is b
    return a.type is b.type and contents_of(a.constant) == contents_of(b.constant)


def _have_same_type(a: Value, b: Value) -> bool:
    ours, theirs = a.type, b.type
    is_alike = ours.dtype == theirs.dtype and len(ours.shape) == len(theirs.shape)
    return is_alike and all(map(is_same, ours.shape, theirs.shape))


def _require(condition: bool) -> None:
    if not condition:
        raise NotMergeableError
