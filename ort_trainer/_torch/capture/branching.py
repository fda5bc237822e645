"""Traces a forward that branches on the values in its tensors. See docs/internals/branches.md."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer._graph.assumptions import Assumption, Readings, place_of
from ort_trainer._graph.passes import refuse
from ort_trainer._torch import compat
from ort_trainer._torch.capture.eager_run import run_eagerly
from ort_trainer._torch.capture.functional_model import FunctionalModel, PythonState, Result, plain_autograd
from ort_trainer._torch.capture.readings import Forcing, Hinting
from ort_trainer._torch.capture.rng import Draws, PinnedRandomness
from ort_trainer._torch.tracing.coin_flips import CoinFlip, find_coin_flips
from ort_trainer._torch.tracing.merging import Merger, NotMergeableError, Run
from ort_trainer._torch.tracing.questions import OnValues, Question, Questions
from ort_trainer._torch.tracing.tensor import new_tensor
from ort_trainer._torch.tracing.tracer import Tracer
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, Call, Value
from ort_trainer._torch.watch.undo import Undo

USE_THE_BACKEND = 'torch.compile(model, backend="onnxrt") takes such a model as it is.'

# Coin flips whose sides cannot be merged get a build for each way through them.
_MAX_UNMERGED_FLIPS = 4

# Traces the forward once, under this mode. Returns its result, and the result's outputs as tensors.
Forward = Callable[[TorchFunctionMode | None], tuple[Result, list[Tensor]]]


class RetraceError(Exception):
    """The trace has found out something with which `Branching.prepare` gets a better one."""


@dataclass
class Traced:
    result: Result
    outputs: list[Tensor]
    assumptions: tuple[Assumption, ...] = ()
    answers: Sequence[Value] = ()  # for the output ANSWERS


@dataclass
class _Trial:
    """One of several runs in the same tracer."""

    traced: Traced
    questions: Questions
    calls: list[Call]
    ends: list[Value]  # the outputs, then the inputs and the state as the forward leaves them
    known_sizes: int  # how many equalities of sizes were known at its start. They decide which calls are left out


class Branching:
    def __init__(
        self, functional: FunctionalModel, inputs: Sequence[Tensor], on_values: OnValues, stream: tuple[int, ...] | None
    ) -> None:
        """`stream` is that of the eager run which has gone before."""
        self.on_values = on_values
        self._readings: dict[str, float] | None = None  # until a trace has asked for one
        self._forced: Readings = {}  # with which an eager run goes the way of the latest trace
        self._has_other_sides = False
        self._assumptions: tuple[Assumption, ...] = ()
        self._functional = functional
        self._inputs = inputs
        self._stream = stream
        self._flips: list[CoinFlip] | None = None  # until they have been looked for

    def ask_for_readings(self) -> None:
        """Raises RetraceError if a question that had no answer may get one."""
        if self._readings is None and self.on_values is not OnValues.REFUSE:
            raise RetraceError

    @property
    def enforced(self) -> tuple[Assumption, ...]:
        """Those assumptions of the latest trace on which its graph has to fail."""
        return self._assumptions if self.on_values is OnValues.ENFORCE else ()

    def settle(self) -> None:
        """Has the model's later eager runs go the way of the latest trace."""
        self._functional.forced = self._forced
        self._functional.python.has_other_sides = self._has_other_sides
        if self.enforced:
            warn(
                f"{self.enforced[0].place} branches on the values in a tensor. What is written has the side that the "
                "example batch takes, and fails on a batch that takes another."
            )

    def prepare(self) -> None:
        """Makes the eager runs that the next trace needs."""
        if self._readings is None:
            self._readings = self._read(self._functional.forced)
            return
        for answer in (0, 1):
            forced = {**self._functional.forced, **self._forcing([answer] * len(self._flips or ()))}
            if not self._observe(forced):
                self._give_up_merging()
                return
            self._readings = self._read(forced) | self._readings

    def trace(self, tracer: Tracer, batch: Sequence[Tensor], forward: Forward) -> Traced:
        if self._readings is None and self._functional.forced:
            raise RetraceError
        if self._readings is None:
            tracer.recorder.symbols.answer_on_data = Questions(tracer.recorder, self.on_values).answer
            return Traced(*forward(None))
        if self._flips:
            try:
                return self._merged(tracer, forward)
            except NotMergeableError:
                self._give_up_merging()
        trial = self._trial(tracer, forward, {})
        if self._flips is None:
            self._flips = list(find_coin_flips(tracer.recorder, trial.questions, map(tracer.value_of, batch)))
            if self._flips:
                raise RetraceError
        self._forced = {}
        self._has_other_sides = False
        return self._with_assumptions(trial.traced, list(trial.questions.asked.values()), trial.calls, {})

    def _read(self, forced: Readings) -> dict[str, float]:
        functional = self._functional
        mode = Forcing(functional.module_state, forced, follows_sizes=True)
        with plain_autograd(), functional.sandbox(), PinnedRandomness(Draws(self._stream)):
            functional.run(functional.detached_state(), functional.private_inputs(self._inputs), following=mode)
        return mode.readings

    def _observe(self, forced: Readings) -> bool:
        """Has the watch cover what this way reads. Tells whether the eager run that has gone before serves it too."""
        ours = self._functional
        try:
            theirs = run_eagerly(replace(ours, forced=forced, python=PythonState()), self._inputs)
        except UnsupportedModelError:
            raise
        except Exception:  # the batch that takes this way will raise it
            return False
        ours.edits_parameters |= theirs.edits_parameters
        ours.differentiates |= theirs.differentiates
        ours.python.reads.update(theirs.python.reads)
        ours.python.has_custom_backward |= theirs.python.has_custom_backward
        ours.python.records += [record for record in theirs.python.records if record not in ours.python.records]
        has_same_hooks = set(ours.python.idle_hooks) <= set(theirs.python.idle_hooks)
        return (
            has_same_hooks and theirs.state.keys() == ours.state.keys() and theirs.python.stores == ours.python.stores
        )

    def _give_up_merging(self) -> None:
        flips, self._flips = self._flips or [], []
        if len(flips) > _MAX_UNMERGED_FLIPS:
            reason = (
                f"{place_of(flips[0].key)}: it makes {len(flips)} random choices, as layer drop does, which change "
                "what it returns or depend on one another. Set the rate to 0, or do not ask for each layer's results."
            )
            refuse([reason], USE_THE_BACKEND)

    def _forcing(self, answers: Sequence[int]) -> dict[str, float]:
        return {flip.key: flip.readings[answer] for flip, answer in zip(self._flips or (), answers, strict=True)}

    def _trial(self, tracer: Tracer, forward: Forward, forced: Readings) -> _Trial:
        functional = self._functional
        recorder = tracer.recorder
        recorder.start_over()
        known_sizes = len(recorder.symbols.replacements)
        questions = Questions(recorder, self.on_values)
        recorder.symbols.answer_on_data = questions.answer
        with Undo(functional.roots(), functional.python.reads):
            result, outputs = forward(Hinting(functional.module_state, {**(self._readings or {}), **forced}, questions))
        ends = list(map(tracer.value_of, (*outputs, *result.inputs, *result.state.values())))
        return _Trial(Traced(result, outputs), questions, recorder.calls, ends, known_sizes)

    def _merged(self, tracer: Tracer, forward: Forward) -> Traced:
        keys = [(flip.key,) for flip in self._flips or ()]
        trials: dict[tuple[int, ...], _Trial] = {}

        def trial_for(answers: tuple[int, ...]) -> _Trial:
            if answers not in trials or trials[answers].known_sizes != len(tracer.recorder.symbols.replacements):
                trials[answers] = self._trial(tracer, forward, self._forcing(answers))
            return trials[answers]

        def run_of(trial: _Trial) -> Run:
            questions = [question for question in trial.questions.asked.values() if question.keys in keys]
            if [question.keys for question in questions] != keys or len(set(keys)) < len(keys):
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

        merger = _merger(tracer, run_of(base), run_with)
        ends, skippable = merger.record()
        self._has_other_sides = merger.has_other_sides
        self._forced = self._forcing(longer)
        questions = [question for question in base.questions.asked.values() if question.keys not in keys]
        computing = _symbols_in(tracer.recorder.calls)
        if any(not computing.isdisjoint(q.readings) for q in base.questions.asked.values() if q.keys in keys):
            raise NotMergeableError  # the draw is more than a coin, so that no eager run could be made to follow
        return self._with_assumptions(_with_ends(base.traced, ends), questions, base.calls, skippable)

    def _with_assumptions(
        self, traced: Traced, questions: Sequence[Question], calls: Sequence[Call], skippable: dict[Value, Value]
    ) -> Traced:
        computing = _symbols_in(calls)
        assumptions = []
        forced = dict(self._forced)
        for question in questions:
            free = {symbol: found for symbol, found in question.readings.items() if symbol not in computing}
            forced |= dict(free.values())
            can_force = len(free) == len(question.readings) and all(map(Forcing.can_force, question.keys))
            assumptions.append(Assumption(str(question.formula), question.keys, question.answer, can_force))
        self._forced = forced
        self._assumptions = tuple(assumptions)
        answers = [skippable.get(value, value) for question in questions for value in question.results]
        return replace(traced, assumptions=self._assumptions, answers=answers)


def _merger(tracer: Tracer, base: Run, run_with: Callable[[Collection[int]], Run]) -> Merger:
    """Flips every other question at once, which two traces cover. If that misleads, it flips one at a time."""
    everything = range(len(base.questions))
    alternating = [everything[::2], everything[1::2]]
    in_pairs = [index for index in everything if index % 4 < 2]
    for lessons in (alternating, [[index] for index in everything]):
        merger = Merger(tracer.recorder, base)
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


def _symbols_in(calls: Sequence[Call]) -> set[object]:
    """Returns the symbols that the calls compute with. A question's call has a bare formula, and does not count."""
    numbers = (operand for call in calls for operand in call.operands() if isinstance(operand, SYMBOLIC_NUMBERS))
    return {symbol for number in numbers for symbol in compat.first_expression(number).free_symbols}
