"""Traces a forward with several answers to some of its questions, and merges the traces into one."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ort_trainer._graph.assumptions import Assumption, Readings
from ort_trainer._torch import compat
from ort_trainer._torch.capture.functional_model import Result
from ort_trainer._torch.tracing.coin_flips import Flip
from ort_trainer._torch.tracing.merging import Merger, NotMergeableError, Run
from ort_trainer._torch.tracing.questions import Question, Questions
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.tensor import new_tensor
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, Call, Value


@dataclass
class Traced:
    result: Result
    outputs: list[Tensor]
    assumptions: tuple[Assumption, ...] = ()
    answers: Sequence[Value] = ()  # for the output ANSWERS


@dataclass
class Trial:
    """One of several runs in the same tracer."""

    traced: Traced
    questions: Questions
    calls: list[Call]
    ends: list[Value]  # the outputs, then the inputs and the state as the forward leaves them


class Merged(NamedTuple):
    traced: Traced
    longer: tuple[int, ...]  # for each flip, the answer that leads to more calls
    has_other_sides: bool
    calls: list[Call]  # of the run with those answers
    questions: list[Question]  # those of that run which are no flips
    skippable: dict[Value, Value]  # what stands for the results of the questions inside a side


def readings_for(flips: Sequence[Flip], answers: Sequence[int]) -> dict[str, float]:
    return {flip.key: flip.readings[answer] for flip, answer in zip(flips, answers, strict=True)}


def merge(recorder: Recorder, flips: Sequence[Flip], trial_with: Callable[[Readings], Trial]) -> Merged:
    """Leaves the recorder with both sides of each flip. Raises NotMergeableError if they have no such form."""
    keys = [(flip.key,) for flip in flips]
    flipped_keys = set(keys)
    # Equalities of sizes decide which calls are left out, so a trial counts only while no more of them are known.
    trials: dict[tuple[tuple[int, ...], int], Trial] = {}

    def trial_for(answers: tuple[int, ...]) -> Trial:
        known = answers, len(recorder.symbols.replacements)
        if known not in trials:
            trials[known] = trial_with(readings_for(flips, answers))
        return trials[known]

    def run_of(trial: Trial) -> Run:
        questions = [question for question in trial.questions.asked.values() if question.keys in flipped_keys]
        if [question.keys for question in questions] != keys or len(flipped_keys) < len(keys):
            raise NotMergeableError
        return Run(trial.calls, questions, trial.ends)

    noes, ayes = (run_of(trial_for((answer,) * len(keys))).segments[1:] for answer in (0, 1))
    longer = tuple(int(len(aye) > len(no)) for no, aye in zip(noes, ayes, strict=True))
    base = trial_for(longer)

    def run_with(flipped: Collection[int]) -> Run:
        trial = trial_for(tuple(answer ^ (index in flipped) for index, answer in enumerate(longer)))
        if _form(trial.traced.result) != _form(base.traced.result):
            raise NotMergeableError
        return run_of(trial)

    base_run = run_of(base)
    merger = _merger(recorder, base_run, run_with)
    ends, skippable = merger.record([flip.is_drawn for flip in flips])
    computing = symbols_in(recorder.calls)
    drawn = (question for flip, question in zip(flips, base_run.questions, strict=True) if flip.is_drawn)
    if any(not computing.isdisjoint(question.readings) for question in drawn):
        raise NotMergeableError  # the draw is more than a coin, so that no eager run could be made to follow
    others = [question for question in base.questions.asked.values() if question.keys not in flipped_keys]
    return Merged(_with_ends(base.traced, ends), longer, merger.has_other_sides, base.calls, others, skippable)


def _merger(recorder: Recorder, base: Run, run_with: Callable[[Collection[int]], Run]) -> Merger:
    """Flips every other question at once, which two traces cover. If that misleads, it flips one at a time."""
    everything = range(len(base.questions))
    alternating = [everything[::2], everything[1::2]]
    in_pairs = [index for index in everything if index % 4 < 2]
    for lessons in (alternating, [[index] for index in everything]):
        merger = Merger(recorder, base)
        for flipped in filter(None, lessons):
            merger.learn(run_with(flipped), flipped)
        with contextlib.suppress(NotMergeableError):
            for flipped in (everything, *alternating, in_pairs):
                merger.verify(run_with(flipped), flipped)
            return merger
    raise NotMergeableError


def _form(result: Result) -> object:
    return result.layout, result.model_layout, result.loss_index


def _with_ends(traced: Traced, ends: Sequence[Value]) -> Traced:
    tensors: Iterator[Tensor] = map(new_tensor, ends)
    outputs = [next(tensors) for _ in traced.outputs]
    inputs = [next(tensors) for _ in traced.result.inputs]
    state = dict(zip(traced.result.state, tensors, strict=True))
    return Traced(replace(traced.result, inputs=inputs, state=state), outputs)


def symbols_in(calls: Sequence[Call]) -> set[object]:
    """Returns the symbols that the calls compute with. A question's call has a bare formula, and does not count."""
    numbers = (operand for call in calls for operand in call.operands() if isinstance(operand, SYMBOLIC_NUMBERS))
    return {symbol for number in numbers for symbol in compat.first_expression(number).free_symbols}
