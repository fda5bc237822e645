"""The programs of a trainer, each of which runs a whole step."""

from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter

from ort_trainer._base.errors import ORTTrainerError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._engine.finder import BuildSettings, Entry, Found, ProgramFinder
from ort_trainer._engine.frontend import Batch, Capture, Frontend
from ort_trainer._engine.misses import Misses, WrongSideError
from ort_trainer._engine.situation import Situation
from ort_trainer._engine.weights import Weights
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Program
from ort_trainer._runtime.recording import NodeRecord
from ort_trainer._runtime.runs import Conditions, Outcome, RunError
from ort_trainer._runtime.step_cache import StepCache
from ort_trainer._runtime.tripwire import Tripwire

_type_and_shape = attrgetter("dtype", "shape")


class NothingTrainsError(ORTTrainerError):
    """The loss depends on no trainable weight. The caller knows the likely cause."""


class Programs(ProgramFinder[Program, tuple[ForwardGraph, Outcome]]):
    """A run returns the graph that has served, and its outcome."""

    def __init__(
        self,
        frontend: Frontend,
        weights: Weights,
        desc: ModelDesc | None,
        settings: Callable[[], BuildSettings],
        cache: StepCache,
    ) -> None:
        super().__init__(frontend, weights.device, settings, cache)
        self.gradient_memory = GradientMemory(weights.device)
        self.example: Batch | None = None  # a batch that has been trained on, or else evaluated
        self._example_is_for_training = False
        self._weights = weights
        self._desc = desc
        # For each kind of batch, the program that has served it, and a tripwire over all that has led to that choice.
        self._shortcuts: dict[tuple, tuple[Found[Program], Tripwire]] = {}
        self._latest: Found[Program] | None = None  # the program of the latest run
        self._has_searched = False  # for that one

    def step(self, batch: Batch, training: bool, conditions: Conditions) -> tuple[ForwardGraph, Outcome]:
        """Follows the user's changes to the weights, and does `run`. While there are none, it takes one test."""
        key = batch.call, training, *map(_type_and_shape, batch.tensors)
        if shortcut := self._shortcuts.get(key):
            found, tripwire = shortcut
            if tripwire.is_intact():
                if found[0] is not self._entries[-1]:
                    self._make_current(found[0])
                try:
                    return self._run(found, batch, conditions, None)
                except RunError:
                    pass  # it fails again below, where it is explained
            self._shortcuts.clear()  # the others may keep replaced tensors alive
        self._follow_weights(training)
        self._has_searched = False
        try:
            result = self.run(batch, training, conditions)
        except NothingTrainsError:
            raise self._weights.nothing_trains() from None
        if not self._has_searched:  # a model that needs a search at every step would gain nothing
            self._add_shortcut(key, training)
        return result

    def record(self, batch: Batch, conditions: Conditions) -> tuple[Outcome, list[NodeRecord]]:
        """Runs a training batch as `step` does, and then again with a record of each node."""
        _, outcome = self.step(batch, True, conditions)
        assert self._latest is not None
        entry, noise_shapes = self._latest
        outcome.outputs = []
        return outcome, entry.program.record(batch.tensors, noise_shapes, conditions)

    def _follow_weights(self, training: bool) -> None:
        self._weights.refresh()
        if training:
            self._weights.check_hooks()

    def _add_shortcut(self, key: tuple, training: bool) -> None:
        assert self._latest is not None
        entry = self._latest[0]
        if not entry.is_checked or entry.program.forward.assumptions:  # the batch's values have a say too
            return
        tripwire = next((known for found, known in self._shortcuts.values() if found[0] is entry), None)
        if tripwire is None or not tripwire.is_intact():
            tripwire = self._new_tripwire(entry, training)
        if tripwire is not None:
            self._shortcuts[key] = self._latest, tripwire

    def _new_tripwire(self, entry: Entry[Program], training: bool) -> Tripwire | None:
        if (tripwire := self.frontend.tripwire(entry.capture)) is None:
            return None
        tripwire.hold_attributes(entry.program, "state")
        # Once more, since another thread may have changed something between the run and this moment.
        self._follow_weights(training)
        fits = self.frontend.situation(training) == entry.situation.of_model and entry.capture.holds()
        return tripwire if fits and entry.program.state is entry.capture.state else None

    def _keep(self, entries: list[Entry[Program]]) -> None:
        self._shortcuts.clear()
        self._latest = None
        super()._keep(entries)

    def _new_program(self, capture: Capture, training: bool) -> Program:
        program = Program(capture.graph, capture.state, self._device, self.gradient_memory, self._cache)
        if training and not program.gradients and not capture.graph.may_train_nothing:
            raise NothingTrainsError
        return program

    def _run(
        self, found: Found[Program], batch: Batch, conditions: Conditions, checked: Outcome | None
    ) -> tuple[ForwardGraph, Outcome]:
        entry, noise_shapes = self._latest = found
        outcome = checked or entry.program.run(batch.tensors, noise_shapes, conditions)
        if outcome.miss is not None:
            raise WrongSideError(outcome.miss)
        if batch.call.arguments:  # the call has those of its latest batch, and the tensors have to go with them
            self._offer_example(batch, entry.situation.training)
        return entry.program.forward, outcome

    def _find(
        self, situation: Situation, batch: Batch, conditions: Conditions, misses: Misses, build: ExitStack
    ) -> Found[Program]:
        self._has_searched = True
        self._shortcuts.clear()
        if self._desc is not None:
            self._desc.check_shapes({name: x.shape for name, x in zip(batch.call.names, batch.tensors, strict=True)})
        return super()._find(situation, batch, conditions, misses, build)

    def _note_build(self, batch: Batch, training: bool, advice: str) -> None:
        self._offer_example(Batch(batch.call, list(map(self._host_copy, batch.tensors))), training)
        super()._note_build(batch, training, advice)

    def _offer_example(self, batch: Batch, training: bool) -> None:
        if training or not self._example_is_for_training:
            self.example = batch
            self._example_is_for_training = training

    def _host_copy(self, tensor: TensorRef) -> TensorRef:
        return TensorRef.of_array(self._device.to_host(tensor).copy())
