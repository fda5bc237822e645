"""Traces a forward that branches on the values in its tensors. See docs/internals/branches.md."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer._graph.assumptions import Assumption, Readings, place_of
from ort_trainer._graph.passes import refuse
from ort_trainer._torch.capture.both_sides import Traced, Trial, merge, readings_for, symbols_in
from ort_trainer._torch.capture.eager_run import run_eagerly
from ort_trainer._torch.capture.functional_model import FunctionalModel, PythonState, Result, plain_autograd
from ort_trainer._torch.capture.readings import Forcing, Hinting
from ort_trainer._torch.capture.rng import Draws, PinnedRandomness
from ort_trainer._torch.tracing.coin_flips import Flip, find_coin_flips
from ort_trainer._torch.tracing.merging import NotMergeableError
from ort_trainer._torch.tracing.questions import OnValues, Question, Questions
from ort_trainer._torch.tracing.skips import find_skips, without_skips_like
from ort_trainer._torch.tracing.tracer import Tracer
from ort_trainer._torch.tracing.values import Call, Value
from ort_trainer._torch.watch.undo import Undo

USE_THE_BACKEND = 'torch.compile(model, backend="onnxrt") takes such a model as it is.'

# Coin flips whose sides cannot be merged get a build for each way through them.
_MAX_UNMERGED_FLIPS = 4

# Traces the forward once, under this mode. Returns its result, and the result's outputs as tensors.
Forward = Callable[[TorchFunctionMode | None], tuple[Result, list[Tensor]]]


class RetraceError(Exception):
    """The trace has found out something with which `Branching.prepare` gets a better one."""


class Branching:
    def __init__(
        self, functional: FunctionalModel, inputs: Sequence[Tensor], on_values: OnValues, stream: tuple[int, ...] | None
    ) -> None:
        """`stream` is that of the eager run which has gone before."""
        self.on_values = on_values
        self.announces = True  # that it is tracing, on which libraries leave out their branches on values
        self._readings: dict[str, float] | None = None  # until a trace has asked for one
        self._forced: Readings = {}  # with which an eager run goes the way of the latest trace
        self._has_other_sides = False
        self._assumptions: tuple[Assumption, ...] = ()
        self._functional = functional
        self._inputs = inputs
        self._stream = stream
        self._flips: list[Flip] | None = None  # until they have been looked for
        self._question_limit = math.inf  # ends a loop that other answers have made endless
        self._questions: Questions  # of the latest trial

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
        can_force = all(assumption.can_force for assumption in self._assumptions)
        self._functional.python.has_other_sides = self._has_other_sides or not can_force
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
        for answer in (0, 1) if self._coins else ():
            forced = {**self._functional.forced, **readings_for(self._coins, [answer] * len(self._coins))}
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
        while self._flips:
            try:
                return self._merged(tracer, forward)
            except Exception as error:
                self._merge_fewer(error)
        trial = self._trial(tracer, forward, {})
        if self._flips is None:
            coins = find_coin_flips(tracer.recorder, trial.questions, map(tracer.value_of, batch))
            found = {flip.key: flip for flip in (*find_skips(tracer.recorder, trial.questions), *coins)}
            asked = dict.fromkeys(question.keys[0] for question in trial.questions.asked.values())
            self._flips = [found[key] for key in asked if key in found]
            if len(self._coins) < len(self._flips):
                self._question_limit = 8 * len(trial.questions.asked) + 256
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

    @property
    def _coins(self) -> list[Flip]:
        return [flip for flip in self._flips or () if flip.is_drawn]

    def _merge_fewer(self, error: Exception) -> None:
        """Makes assumptions of the flips that may be why a merge has failed. Skips go before coins."""
        flips = self._flips or []
        is_mismatch = isinstance(error, NotMergeableError)
        if len(flips) > len(self._coins):
            last = None if is_mismatch else next(reversed(self._questions.asked.values()), None)
            self._flips = without_skips_like(last, flips)
        elif is_mismatch:
            self._give_up_merging()
        else:
            raise error

    def _give_up_merging(self) -> None:
        flips, self._flips = self._coins, []
        if len(flips) > _MAX_UNMERGED_FLIPS:
            reason = (
                f"{place_of(flips[0].key)}: it makes {len(flips)} random choices, as layer drop does, which change "
                "what it returns or depend on one another. Set the rate to 0, or do not ask for each layer's results."
            )
            refuse([reason], USE_THE_BACKEND)

    def _trial(self, tracer: Tracer, forward: Forward, forced: Readings) -> Trial:
        functional = self._functional
        recorder = tracer.recorder
        recorder.start_over()
        questions = self._questions = Questions(recorder, self.on_values, self._question_limit)
        recorder.symbols.answer_on_data = questions.answer
        with Undo(functional.roots(), functional.python.reads):
            result, outputs = forward(Hinting(functional.module_state, {**(self._readings or {}), **forced}, questions))
        ends = list(map(tracer.value_of, (*outputs, *result.inputs, *result.state.values())))
        return Trial(Traced(result, outputs), questions, recorder.calls, ends)

    def _merged(self, tracer: Tracer, forward: Forward) -> Traced:
        flips = self._flips or []
        has_skips = not all(flip.is_drawn for flip in flips)
        merged = merge(tracer.recorder, flips, lambda forced: self._trial(tracer, forward, forced))
        if has_skips and not self._has_watched(tracer.recorder.calls):
            raise NotMergeableError
        self._has_other_sides = merged.has_other_sides or has_skips
        longer = readings_for(flips, merged.longer)
        self._forced = {flip.key: longer[flip.key] for flip in self._coins}
        return self._with_assumptions(merged.traced, merged.questions, merged.calls, merged.skippable)

    def _has_watched(self, calls: Sequence[Call]) -> bool:
        """Tells whether the eager run has run the code of every module here. It has left out the idle experts."""
        state = self._functional.module_state
        labels = {call.origin.label for call in calls}
        codes = (getattr(module.forward, "__code__", None) for module in state.modules if state.label(module) in labels)
        return all(code is None or id(code) in self._functional.python.reads.code for code in codes)

    def _with_assumptions(
        self, traced: Traced, questions: Sequence[Question], calls: Sequence[Call], skippable: dict[Value, Value]
    ) -> Traced:
        computing = symbols_in(calls)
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
