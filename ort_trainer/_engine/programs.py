"""The programs of a trainer, each of which runs a whole step."""

from collections.abc import Callable
from contextlib import ExitStack

from ort_trainer._base.errors import ORTTrainerError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._engine.finder import BuildSettings, Found, ProgramFinder
from ort_trainer._engine.frontend import Batch, Capture, Frontend
from ort_trainer._engine.misses import Misses, WrongSideError
from ort_trainer._engine.situation import Situation
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Conditions, Outcome, Program
from ort_trainer._runtime.recording import NodeRecord
from ort_trainer._runtime.step_cache import StepCache


class NothingTrainsError(ORTTrainerError):
    """The loss depends on no trainable weight. The caller knows the likely cause."""


class Programs(ProgramFinder[Program, tuple[ForwardGraph, Outcome]]):
    """A run returns the graph that has served, and its outcome."""

    def __init__(
        self,
        frontend: Frontend,
        device: Device,
        desc: ModelDesc | None,
        settings: Callable[[], BuildSettings],
        cache: StepCache,
    ) -> None:
        super().__init__(frontend, device, settings, cache)
        self.gradient_memory = GradientMemory(device)
        self.example: Batch | None = None  # a batch that has been trained on, or else evaluated
        self._example_is_for_training = False
        self._desc = desc

    def record(self, batch: Batch, conditions: Conditions) -> tuple[Outcome, list[NodeRecord]]:
        """Runs a training batch as `run` does, and then again with a record of each node."""
        _, outcome = self.run(batch, True, conditions)
        entry = self._entries[-1]
        sizes = entry.capture.sizes_for(batch)
        noise_shapes = [] if sizes is None else entry.program.noise_shapes(sizes)
        outcome.outputs = []
        return outcome, entry.program.record(batch.tensors, noise_shapes, conditions)

    def _new_program(self, capture: Capture, training: bool) -> Program:
        program = Program(capture.graph, capture.state, self._device, self.gradient_memory, self._cache)
        if training and not program.gradients and not capture.graph.may_train_nothing:
            raise NothingTrainsError
        return program

    def _run(
        self, found: Found[Program], batch: Batch, conditions: Conditions, checked: Outcome | None
    ) -> tuple[ForwardGraph, Outcome]:
        entry, noise_shapes = found
        outcome = checked or entry.program.run(batch.tensors, noise_shapes, conditions)
        if outcome.miss is not None:
            raise WrongSideError(outcome.miss)
        if batch.call.arguments:  # the call has those of its latest batch, and the tensors have to go with them
            self._offer_example(batch, entry.situation.training)
        return entry.program.forward, outcome

    def _find(
        self, situation: Situation, batch: Batch, conditions: Conditions, misses: Misses, build: ExitStack
    ) -> Found[Program]:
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
