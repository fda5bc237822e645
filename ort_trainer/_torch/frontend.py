"""The frontend for PyTorch modules: it exports them, watches them and checks each graph against autograd."""

import contextlib
import logging
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._base import heap, nesting
from ort_trainer._base.errors import ExportMismatchError, InputError, UnsupportedModelError
from ort_trainer._base.interrupts import BREAK_POINTS_IN_MODELS
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.profile import Module
from ort_trainer._engine.frontend import Batch, Call, Capture, Facts, Verdict
from ort_trainer._engine.trial import Trial
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.sizes import Sizes
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.runs import Conditions, RunError
from ort_trainer._runtime.step_cache import StepCache
from ort_trainer._runtime.tripwire import Tripwire
from ort_trainer._torch.batches import BatchReader
from ort_trainer._torch.build_warnings import BuildWarnings
from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.capture.branching import USE_THE_BACKEND
from ort_trainer._torch.capture.eager_run import EagerRun, observe, run_eagerly
from ort_trainer._torch.capture.export import capture
from ort_trainer._torch.capture.functional_model import FunctionalModel, PythonState, plain_autograd
from ort_trainer._torch.capture.observed_calls import describe
from ort_trainer._torch.capture.reference import Reference
from ort_trainer._torch.check import check_against_pytorch
from ort_trainer._torch.model_watch import ModelWatch, VaryingNumbers
from ort_trainer._torch.tensors import as_ref, as_tensor
from ort_trainer._torch.tracing.questions import OnValues
from ort_trainer._torch.watch.places import Path, UnwritableError
from ort_trainer._torch.weights import ModuleWeights

_logger = logging.getLogger("ort_trainer")

BREAK_POINTS_IN_MODELS.append(nn.Module.__call__.__code__)

# The programs of an earlier structure keep its modules alive.
_MAX_STRUCTURES = 4


class ModuleFrontend:
    on_values = OnValues.REPORT  # for the graphs of steps

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        desc: ModelDesc | None,
        weights: ModuleWeights,
        device: Device,
        cache: StepCache | None = None,
    ) -> None:
        self.cache = cache or StepCache()  # tells a capture whether its graph has been compiled before
        self.weights = weights
        self.device = device
        self.numbers = VaryingNumbers()
        self.warnings = BuildWarnings()
        self.usual_inputs: dict[str, str] = {}  # describes those of earlier batches, for error messages
        # The latest structures of the model, each with a token that is quick to hash. The current one comes last.
        self.structures: dict[Hashable, object] = {}
        self._model = model
        self._loss_fn = loss_fn
        self._desc = desc
        self._reader = BatchReader(model, loss_fn, desc, device.name, weights.is_in_optimizer)
        self._follow_structure()

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> Batch:
        call, tensors = self._reader.read(args, kwargs, training)
        try:
            return Batch(call, list(map(as_ref, tensors)))
        except TypeError as error:
            raise InputError(f"ONNX has no tensors of an input's dtype. {error}") from None

    def situation(self, training: bool) -> Facts:
        weights = self.weights
        common = self._common_facts()
        if not training:
            return *common, ("the mode of loss_fn", weights.module_state.loss_modes())
        keeps_eval_mode = "the option keep_eval_mode", weights.settings().keep_eval_mode
        return *common, ("the weights that train", weights.trainable), keeps_eval_mode

    def captures(
        self, batch: Batch, training: bool, outdated: Capture | None, check: Conditions | None
    ) -> Iterator[Capture]:
        """Yields captures with ever fewer Python numbers as inputs. The others are constants."""
        assert isinstance(outdated, ModuleCapture | None)
        changed: list[Path] = [] if outdated is None else outdated.changed_numbers()
        for varying in self.numbers.choices(changed):
            try:
                captured = ModuleCapture(self, *self.export(batch, training, self.on_values, varying, check))
            except (UnsupportedModelError, UnwritableError) as error:
                if not varying:
                    raise
                _logger.info("The numbers that vary cannot all be inputs: %s", error)
                continue
            captured.numbers_tried = changed, varying
            yield captured

    def tripwire(self, capture: Capture) -> Tripwire:
        assert isinstance(capture, ModuleCapture)
        weights = self.weights
        tripwire = Tripwire(weights.tripwire(), weights.module_state.mode_tripwire(), capture.tripwire())
        tripwire.hold_results(operator.call, [torch.get_default_dtype])
        return tripwire

    def way_out(self) -> str:
        return USE_THE_BACKEND

    def modules(self) -> Mapping[str, Module]:
        return self.weights.module_state.by_label()

    def results(self, graph: ForwardGraph, outputs: list[TensorRef]) -> Any:
        results: list[Any] = list(map(as_tensor, outputs))
        for index in graph.python_outputs:
            results[index] = results[index].item()
        for index in graph.complex_outputs:
            results[index] = torch.view_as_complex(results[index])
        return nesting.join(graph.layout, iter(results))

    def functional_for(self, call: Call, inputs: Sequence[Tensor], training: bool) -> FunctionalModel:
        """Runs the model once on inputs that are on the CPU. Raises InputError if PyTorch cannot."""
        return self._observe(self._functional(call, training), inputs, None).functional

    def forward(self, call: Call, inputs: Sequence[Tensor], training: bool) -> tuple[FunctionalModel, ForwardGraph]:
        """Exports the model, with all its Python numbers as constants."""
        run, graph = self.export(Batch(call, list(map(as_ref, inputs))), training, OnValues.ENFORCE)
        return run.functional, graph

    def export(
        self,
        batch: Batch,
        training: bool,
        on_values: OnValues,
        varying: Sequence[Path] = (),
        check: Conditions | None = None,
    ) -> tuple[EagerRun, ForwardGraph]:
        """The Python numbers in the `varying` places become inputs, and all others constants."""
        functional = self._functional(batch.call, training)
        functional = replace(functional, python=PythonState([*varying]), forced=batch.readings)
        inputs = cpu_tensors(batch)
        if batch.readings:  # they come from a run with other draws, which the reference must not compute with
            check = None
        with plain_autograd(), self.weights.on_host():
            run = self._observe(functional, inputs, check)
            stream = check and check.stream
            graph = capture(run.functional, inputs, is_compiled=self.cache.has, on_values=on_values, stream=stream)
        if run.functional.forced:  # the check's run may go another way than the eager run has
            run.reference = None
        return run, graph

    @contextlib.contextmanager
    def running_pytorch(self) -> Iterator[None]:
        """Surrounds a run of the model in PyTorch."""
        with self.weights.on_host(), self.weights.sparing_memory():
            yield

    def _common_facts(self) -> Facts:
        if self.weights.tensors is not self._tensors:
            self._follow_structure()
        return ("the modules", self.structure), ("the default dtype", torch.get_default_dtype())

    def _functional(self, call: Call, training: bool) -> FunctionalModel:
        weights = self.weights
        weights.check_kinds()
        return FunctionalModel(
            model=self._model,
            loss_fn=self._loss_fn,
            desc=self._desc,
            module_state=weights.module_state,
            call=call,
            training=training,
            state=weights.tensors,
            trainable=weights.trainable.intersection(weights.tensors) if training else frozenset(),
            keep_eval_mode=weights.settings().keep_eval_mode,
        )

    def _observe(self, functional: FunctionalModel, inputs: Sequence[Tensor], check: Conditions | None) -> EagerRun:
        with self.running_pytorch():
            run = observe(functional, inputs, self.usual_inputs, check)
        heap.trim()
        return run

    def _follow_structure(self) -> None:
        """Notes the model's structure: its modules and names, whichever tensors they hold."""
        self._tensors = self.weights.tensors
        structure = self.weights.module_state.structure(), tuple(self._tensors)
        self.structure = self.structures.pop(structure, object())
        self.structures[structure] = self.structure
        self.structures = dict(list(self.structures.items())[-_MAX_STRUCTURES:])


class ModuleCapture:
    follows_shapes = True

    def __init__(self, frontend: ModuleFrontend, run: EagerRun, graph: ForwardGraph) -> None:
        self.graph = graph
        # The Python numbers that had changed before this capture, and those that it takes as inputs.
        self.numbers_tried: tuple[Sequence[Path], Sequence[Path]] = (), ()
        self._frontend = frontend
        self._structure = frontend.structure
        self._watch = ModelWatch(run.functional, frontend.weights.tensors)
        self._eager_run: EagerRun | None = run  # until it is adopted
        self._reference: tuple[Batch, Reference] | None = None  # from then until the check

    @property
    def state(self) -> Mapping[str, TensorRef]:
        return self._watch.refs

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The user's own tensors, of which `state` has the memory."""
        return self._watch.functional.state

    def store(self, values: Sequence[Any]) -> None:
        """Puts what the forward has stored where it belongs."""
        for (store, place), value in zip(self._watch.store_places.items(), values, strict=True):
            assert place is not None
            store.apply(place, value)

    def adopt(self, batch: Batch) -> None:
        frontend = self._frontend
        functional = self._watch.functional
        inputs = cpu_tensors(batch)
        frontend.numbers.settle(*self.numbers_tried)
        frontend.warnings.of_records(functional)
        frontend.warnings.of_cut_gradients(functional)
        run, self._eager_run = self._eager_run, None
        assert run is not None
        self._warn_of_mode(run.new_ablation)
        self._reference = None if run.reference is None else (batch, run.reference)
        frontend.usual_inputs |= dict(zip(batch.call.names, map(describe, inputs), strict=True))
        self._watch.start()

    def keep_first_writes(self) -> None:
        self._watch.fill()

    def sizes_for(self, batch: Batch) -> Sizes | None:
        return self.graph.guards.admit([tensor.shape for tensor in batch.tensors])

    def holds(self) -> bool:
        if self._frontend.weights.tensors is not self._watch.weights:
            self._follow_weights()
        return self._watch.holds()

    def tripwire(self) -> Tripwire:
        return self._watch.tripwire()

    def review(self) -> bool:
        return self._watch.review()

    def is_unaffected(self, batch: Batch) -> bool:
        if self._watch.accept_modes():
            self._warn_of_mode(lambda: Ablation(self._watch.functional, cpu_tensors(batch)))
            return self._watch.review()
        if not self._watch.changes_may_be_unused():
            return False
        with self._frontend.running_pytorch():
            is_unused = self._watch.ignore_if_unused(cpu_tensors(batch))
        heap.trim()
        return is_unused and self._watch.review()

    def changes(self) -> str:
        return self._watch.changes()

    def changed_numbers(self) -> list[Path]:
        """Returns the places whose Python numbers have changed since the capture."""
        return self._watch.changed_numbers()

    def is_obsolete(self) -> bool:
        if self._structure is not self._frontend.structure:
            return self._structure not in self._frontend.structures.values()
        if self._frontend.weights.tensors is not self._watch.weights:
            self._follow_weights()
        return not self._watch.follow_tensors()

    def check(self, batch: Batch, trial: Trial) -> Verdict:
        try:
            return Verdict.AGREES if self._agrees(batch, trial) else Verdict.PROVES_NOTHING
        except ExportMismatchError:
            if not self.assume_less():
                raise
            return Verdict.CAPTURE_AGAIN

    def assume_less(self) -> bool:
        """Has later captures hold this one's varying numbers as constants. Returns whether it has any."""
        varying = self._watch.functional.python.varying
        self._frontend.numbers.make_constant(varying)
        return bool(varying)

    def explain(self, batch: Batch, error: RunError) -> Exception:
        """Runs the batch in PyTorch, which has the better account of what is wrong with it."""
        functional = replace(self._watch.functional, forced=batch.readings)
        try:
            with self._frontend.running_pytorch():
                run_eagerly(functional, cpu_tensors(batch), self._frontend.usual_inputs)
        except InputError as diagnosis:
            return diagnosis
        return UnsupportedModelError(f"ONNX Runtime failed on a batch that PyTorch can run: {error}")

    def _agrees(self, batch: Batch, trial: Trial) -> bool:
        kept, self._reference = self._reference, None
        reference = kept[1] if kept is not None and kept[0] is batch else None  # its step may have been interrupted
        functional = self._watch.functional
        if functional.caller is not None and trial.graph.split is not None:
            seeded = tuple(map(self.graph.among_tensors, trial.graph.split.seeded))
            functional = replace(functional, caller=functional.caller._replace(seeded=seeded))
        return check_against_pytorch(
            functional, self.graph, cpu_tensors(batch), trial, self._frontend.device, reference
        )

    def _warn_of_mode(self, new_ablation: Callable[[], Ablation]) -> None:
        if self._frontend.warnings.needs_mode_test(self._watch.functional):
            with plain_autograd(), self._frontend.running_pytorch():
                self._frontend.warnings.of_mode(new_ablation())

    def _follow_weights(self) -> None:
        weights = self._frontend.weights
        self._watch.set_weights(weights.tensors, weights.module_state)


def cpu_tensors(batch: Batch) -> list[Tensor]:
    return [as_tensor(tensor).cpu() for tensor in batch.tensors]
