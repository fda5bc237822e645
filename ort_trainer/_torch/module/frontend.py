"""The frontend for a module that its user calls, and the programs that are built from it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ort_trainer._base.errors import InputError, UnsupportedModelError
from ort_trainer._engine.finder import Entry, Found, ProgramFinder
from ort_trainer._engine.frontend import Batch, Call, Capture, Facts, Verdict
from ort_trainer._engine.misses import WrongSideError
from ort_trainer._engine.optimizer import ConfigOptimizer
from ort_trainer._engine.settings import CurrentSettings
from ort_trainer._engine.trial import Trial
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.runs import Conditions, Outcome
from ort_trainer._runtime.split_program import Noise, SplitProgram
from ort_trainer._runtime.step_cache import StepCache
from ort_trainer._torch.batches import CallReader
from ort_trainer._torch.capture.caller import Caller, Declared
from ort_trainer._torch.capture.eager_run import EagerRun
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.frontend import ModuleCapture, ModuleFrontend
from ort_trainer._torch.tensors import as_ref, bindable, is_bindable
from ort_trainer._torch.tracing.values import HALVES
from ort_trainer._torch.weights import ModuleWeights
from ort_trainer.optim.config import SGDConfig

_requires_grad = attrgetter("requires_grad")


def has_half_weights(module: nn.Module) -> bool:
    return any(weight.dtype in HALVES for weight in module.parameters())


class _CallersWeights(ModuleWeights):
    is_in_autograd = True

    def __init__(self, module: nn.Module, device: Device, settings: CurrentSettings) -> None:
        lists_all = ConfigOptimizer(SGDConfig())  # the real optimizer is the caller's, and may hold any parameter
        super().__init__(module, None, lists_all, device, settings)


class CallFrontend(ModuleFrontend):
    """Captures the module in its own mode and the caller's grad mode. `situation` is that of the last call."""

    def __init__(self, module: nn.Module, device: Device, settings: CurrentSettings, cache: StepCache) -> None:
        super().__init__(module, None, None, _CallersWeights(module, device, settings), device, cache)
        self._reader = CallReader(module, device.name)
        self._caller = Caller(False, (), ())
        self._has_stores = False  # in the latest eager run
        self._choice: object = None  # what `_trainable` was derived from
        self._trainable: frozenset[str] = frozenset()

    def way_out(self) -> str:
        is_in_the_backend = self._caller.free_axes is not None
        return "" if is_in_the_backend else super().way_out()

    def read_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_grad_enabled: bool, declared: Declared | None
    ) -> tuple[Batch, list]:
        """Returns the batch, and its tensors as the user has given them."""
        call, given = self._reader.split(args, kwargs, True)
        differentiated = [i for i, x in enumerate(given) if is_grad_enabled and getattr(x, "requires_grad", False)]
        if declared is None:
            weights = [index for index, x in enumerate(given) if type(x) is not Tensor and isinstance(x, nn.Parameter)]
            self._caller = Caller(is_grad_enabled, tuple(differentiated), tuple(weights))
        else:
            self._caller = Caller(is_grad_enabled, tuple(differentiated), **declared._asdict())
        self.weights.refresh()
        try:
            return Batch(call, list(map(self._bindable, self._under_autocast(given), call.names))), given
        except TypeError as error:
            raise InputError(f"ONNX has no tensors of an input's dtype. {error}") from None

    def situation(self, training: bool) -> Facts:
        return (
            *self._common_facts(),
            ("the weights that require gradients", self._trainable_now()),
            ("the inputs that require gradients", self._caller._replace(free_axes=None, autocast=None)),
            ("the surrounding autocast", self._caller.autocast),
            ("the sizes that vary", self._caller.free_axes),
        )

    def captures(
        self, batch: Batch, training: bool, outdated: Capture | None, check: Conditions | None
    ) -> Iterator[Capture]:
        """If no graph can compute what the forward stores, it goes on to those that store nothing, with a warning."""
        try:
            self._has_stores = False
            yield from super().captures(batch, training, outdated, check)
        except UnsupportedModelError:
            if not self._has_stores:
                raise
        if self._has_stores:
            self._caller = self._caller._replace(repeats_stores=False)
            yield from super().captures(batch, training, outdated, check)

    def _observe(self, functional: FunctionalModel, inputs: Sequence[Tensor], check: Conditions | None) -> EagerRun:
        run = super()._observe(functional, inputs, check)
        self._has_stores = bool(run.functional.python.stores)
        return run

    def _under_autocast(self, given: list[Any]) -> list[Any]:
        """Widens the 16-bit tensors that earlier layers hand on, which would not fit float32 weights.

        A module with 16-bit weights may need autocast to run at all, so it is captured under that instead.
        """
        place = torch.device(self.device.name).type
        if not torch.is_autocast_enabled(place):
            return given
        half = torch.get_autocast_dtype(place)
        if has_half_weights(self._model) or any(given[index].dtype in HALVES for index in self._caller.weights):
            self._caller = self._caller._replace(autocast=half)
            return given
        return [x.detach().float() if isinstance(x, Tensor) and x.dtype is half else x for x in given]

    def _bindable(self, value: Any, name: str) -> TensorRef:
        if type(value) is Tensor and self.device.name == "cpu" and is_bindable(detached := value.detach()):
            return as_ref(detached)
        return as_ref(bindable(value, name, False, self.device.name))

    def _trainable_now(self) -> frozenset[str]:
        """A buffer that requires a gradient gets one too, as in PyTorch."""
        if not self._caller.is_grad_enabled:
            return frozenset()
        weights = self.weights
        wanted = list(map(_requires_grad, weights.tensors.values()))
        if (choice := (wanted, weights.trainable, weights.generation)) != self._choice:
            buffers = [name for name, tensor in weights.tensors.items() if name not in weights.parameters]
            self._trainable = weights.trainable.union(name for name in buffers if weights.tensors[name].requires_grad)
            self._choice = choice
        return self._trainable

    def _functional(self, call: Call, training: bool) -> FunctionalModel:
        functional = super()._functional(call, True)
        return replace(functional, trainable=self._trainable_now(), keep_eval_mode=True, caller=self._caller)


class ForwardRun(NamedTuple):
    """A forward pass that has run, and changed nothing yet."""

    program: SplitProgram
    capture: ModuleCapture
    results: Mapping[str, TensorRef]  # by the names of their ports
    noise: Noise


class SplitPrograms(ProgramFinder[SplitProgram, ForwardRun]):
    """The conditions of a run are only those of its check. The run itself draws from PyTorch's generator."""

    _max_sessions = 8  # one step of a loop may call a module in several ways

    def run(self, batch: Batch, training: bool, conditions: Conditions) -> ForwardRun:
        # All runs for one call draw alike, or a random branch would favour the side that is tried last.
        self._stream: tuple[int, ...] | None = None
        return super().run(batch, training, conditions)

    def _new_program(self, capture: Capture, training: bool) -> SplitProgram:
        return SplitProgram(capture.graph, capture.state, self._device, self._cache)

    def _needs_check(self, entry: Entry[SplitProgram]) -> bool:
        return bool(entry.program.unchecked()) and self._settings().check

    def _check(self, entry: Entry[SplitProgram], batch: Batch, trial: Trial) -> Verdict:
        program = entry.program
        for passes in dict.fromkeys(program.unchecked()):
            program.on_trial = passes
            verdict = super()._check(entry, batch, trial)
            trial.outcome = None  # frees its gradients
            if verdict is not Verdict.AGREES:
                return verdict
            passes.is_checked = True
            if passes is not program.expected:
                passes.release()  # of which calls run only the backward pass
        return Verdict.AGREES

    def _run(
        self, found: Found[SplitProgram], batch: Batch, conditions: Conditions, checked: Outcome | None
    ) -> ForwardRun:
        entry, noise_shapes = found
        program = entry.program
        assert isinstance(entry.capture, ModuleCapture)
        if noise_shapes and self._stream is None:
            self._stream = _next_stream(self._device)
        noise = program.noise(noise_shapes, self._stream)
        results = program.expected.run_forward(program.inputs(batch.tensors), noise)
        if (miss := program.miss_in(results)) is not None:
            raise WrongSideError(miss)
        return ForwardRun(program, entry.capture, results, noise)


def _next_stream(device: Device) -> tuple[int, ...]:
    """Moves on the generator that PyTorch would draw from, so that its state decides all noise."""
    place = torch.device(device.name)
    if place.type == "cpu":
        return int(torch.randint(2**63 - 1, (), device=place)), 0
    generator = torch.cuda.default_generators[place.index]
    offset = generator.get_offset()  # a draw would have to wait for the GPU
    generator.set_offset(offset + 4)
    return generator.initial_seed(), 0, offset
