"""Runs a forward graph's step on the trainer's own tensors."""

import dataclasses
import enum
import math
import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ort_trainer._base import progress
from ort_trainer._base.errors import DeviceError, UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer._compile.gradients import BUFFER_FAULTS, LOSS_SCALE, SQUARED_NORM
from ort_trainer._compile.lowering.index_guards import INDEX_FAULTS
from ort_trainer._compile.lowering.native.output_layers import WANTS_LOGITS
from ort_trainer._compile.reach import REACHED, unreached
from ort_trainer._compile.sharing import Sharing
from ort_trainer._graph.assumptions import ANSWERS, Miss, answer_count, find_miss
from ort_trainer._graph.branches import IS_CHECKING
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.noise import NOISE_KEYS
from ort_trainer._graph.ports import Port, Role, with_role
from ort_trainer._graph.sizes import Sizes
from ort_trainer._graph.target import Target
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.gradient_memory import GradientMemory, exact_norm, has_doubles
from ort_trainer._runtime.lodging import Lodging
from ort_trainer._runtime.noise import keys_for_run, site_keys
from ort_trainer._runtime.packed import PackedModel, PackedStep
from ort_trainer._runtime.recording import NodeRecord, name_nodes, record, recording
from ort_trainer._runtime.replay import Replay, Snapshots
from ort_trainer._runtime.session import HostResult, Session, require_bindable
from ort_trainer._runtime.step_cache import StepCache

NoiseShapes = list[tuple[int, ...]]

_LARGE_LOGITS = 1 << 20  # bytes


class RunError(Exception):
    """The runtime failed, as it does on an index out of range. Nothing has changed."""


class Logits(enum.Enum):
    """When a step makes the logits that nothing but its caller reads."""

    NOW = enum.auto()
    LATER = enum.auto()  # if a copy of the state that they need is smaller than they are
    NEVER = enum.auto()


class Conditions(NamedTuple):
    """What a run depends on, besides the state and the batch."""

    stream: tuple[int, ...] | None  # decides all randomness; None pins it, for a check
    loss_scale: float = 1.0  # the backward pass is scaled by it, and the gradients come out unscaled
    logits: Logits = Logits.NOW


@dataclass(slots=True)
class Outcome:
    """The results of one run. The outputs are the caller's, but the next run overwrites the other tensors."""

    outputs: list[TensorRef]
    gradients: Mapping[str, TensorRef]  # of the weights that the run has reached
    gradient_norm: float  # not finite only if a gradient is not
    buffers: Mapping[str, TensorRef]  # the new values of the state that the forward pass changes
    buffers_finite: bool
    state: Mapping[str, TensorRef]  # what the run has read
    miss: Miss | None = None  # if the graph has the wrong side of a branch. Then nothing else in here is right
    varies: bool = False  # whether the next run of the same program may reach other weights
    logits: Sequence[int] = ()  # the outputs that a run can leave out. Each then has a first axis of length 0
    replay: Replay | None = None  # makes those that have been left for later


class Program:
    """A compiled forward graph and its session. A run changes no state."""

    def __init__(
        self,
        forward: ForwardGraph,
        state: Mapping[str, TensorRef],
        device: Device,
        gradient_memory: GradientMemory,
        cache: StepCache | None = None,
    ) -> None:
        self.forward = forward
        self.is_from_cache = False  # whether any of its steps is
        self._cache = cache or StepCache()
        self.step = self._step_for(device.target)
        for part in self.step.nothing_to_recompute:
            warn(f"The option graph_transformer asks to recompute {part}, but the model has none.")
        if operators := ", ".join(self.step.rounded_doubles):
            warn(f"ONNX Runtime has no float64 kernel for {operators} on the CPU, so that is computed in float32.")
        self._device = device
        self._gradient_memory = gradient_memory
        self._trained = list(dict.fromkeys([*self.step.sharing.hosts, *self.step.model.names(Role.GRADIENT)]))
        self._logit_bytes = 0  # in the latest run that has made them
        self._buffers = {name: device.empty(state[name].shape, state[name].dtype) for name in forward.written}
        self._bound: _BoundStep | None = None
        self.gradients: dict[str, TensorRef] = {}
        self.bind_state(state)

    def bind_state(self, state: Mapping[str, TensorRef]) -> None:
        """Takes other memory for the state, in the same shapes and types."""
        self.state = state
        self._snapshots: Snapshots | None = None
        gradients = self._gradient_memory.allocate({name: state[name] for name in self._trained})
        if gradients != self.gradients:
            self.gradients = gradients
            self._bound = None
        if self._bound is not None:
            self._bound.bind_state(state)

    def open(self) -> "_BoundStep":
        """Makes the session, unless there is one."""
        if self._bound is None:
            self._bound = self._bind(self.step, self._device)
        return self._bound

    def release(self) -> None:
        """Frees the session's memory. The next run makes a new one."""
        self._bound = None

    def noise_shapes(self, sizes: Sizes) -> NoiseShapes:
        """Returns what `run` needs to know of a batch that the guards have admitted with these sizes."""
        return [self.forward.guards.shape_of(site.dims, sizes) for site in self.step.noise]

    def run(self, batch: Sequence[TensorRef], noise_shapes: NoiseShapes, conditions: Conditions) -> Outcome:
        """Runs the batch. Raises RunError if the runtime fails on it."""
        if conditions.stream is None and (plain := self._device.in_float32()) is not self._device:
            # Rounding would hide a wrong export from the check.
            step = self.step if plain.target == self._device.target else self._step_for(plain.target)
            return self._bind(step, plain).run(batch, noise_shapes, conditions)
        if not self.step.optional_outputs:
            return self._run(batch, noise_shapes, conditions)
        replay = self._replay_of(batch, noise_shapes, conditions) if conditions.logits is Logits.LATER else None
        if conditions.logits is Logits.LATER and replay is None:
            conditions = conditions._replace(logits=Logits.NOW)
        outcome = self._run(batch, noise_shapes, conditions)
        outcome.logits = self.step.optional_outputs
        outcome.replay = replay
        if replay is not None:
            replay.expect(_witness(outcome, self.forward))
        elif conditions.logits is Logits.NOW:
            self._logit_bytes = sum(outcome.outputs[index].nbytes for index in outcome.logits)
        return outcome

    def _replay_of(
        self, batch: Sequence[TensorRef], noise_shapes: NoiseShapes, conditions: Conditions
    ) -> Replay | None:
        """Prepares to repeat the run that comes next, if that takes less memory than its logits would."""
        forward, step, device = self.forward, self.step, self._device
        if self._snapshots is None:
            frozen = forward.parameters.difference(forward.trainable, forward.written)
            self._snapshots = Snapshots(self.state, frozen, device)
        if self._logit_bytes < max(_LARGE_LOGITS, self._snapshots.nbytes):
            return None
        program = weakref.ref(self)
        trained = self._trained

        def rerun(state: Mapping[str, TensorRef], inputs: Sequence[TensorRef]) -> tuple[bytes, list[TensorRef]]:
            if (running := program()) is not None:
                running.release()  # or two sessions would hold activations
            gradients = GradientMemory(device).allocate({name: state[name] for name in trained})
            buffers = {name: device.empty(state[name].shape, state[name].dtype) for name in forward.written}
            bound = _BoundStep(step, device, gradients, buffers, forward)
            bound.bind_state(state)
            witness = _witness(bound.run(inputs, noise_shapes, conditions), forward)
            outputs = bound.run(inputs, noise_shapes, conditions._replace(logits=Logits.NOW)).outputs
            return witness, [output.copied() for output in outputs]  # or each would keep the arena

        return Replay(self._snapshots, batch, rerun)

    def _run(self, batch: Sequence[TensorRef], noise_shapes: NoiseShapes, conditions: Conditions) -> Outcome:
        bound = self._bound or self.open()
        try:
            outcome = bound.run(batch, noise_shapes, conditions)
        except RunError as error:
            if bound.lodging is None or not re.search("for output|shape", str(error)):
                raise
            # A lodger may have another shape than the graph declares. If so, this model does without.
            step = dataclasses.replace(self.step, sharing=Sharing())
            bound = self._bind(step, self._device)
            outcome = bound.run(batch, noise_shapes, conditions)
            self.step, self._bound = step, bound
        if not math.isfinite(outcome.gradient_norm) and self.step.multiplies_masks and outcome.miss is None:
            # A masked infinity may have turned into NaN. If so, this model keeps the slower masks.
            step = self._step_for(dataclasses.replace(self._device.target, exact_masks=True))
            exact = self._bind(step, self._device)
            outcome = exact.run(batch, noise_shapes, conditions)
            if math.isfinite(outcome.gradient_norm):
                self.step = step
                self._bound = exact
        return outcome

    def record(self, batch: Sequence[TensorRef], noise_shapes: NoiseShapes, conditions: Conditions) -> list[NodeRecord]:
        """Runs the batch a few times in a session of its own, and returns what each node has cost."""
        self.release()  # or two sessions would hold activations
        model = self.step.model.unpack()
        name_nodes(model)
        step = dataclasses.replace(self.step, model=self.step.model.with_graph_of(model), sharing=Sharing())
        with recording(self._device) as device:
            bound = self._bind(step, device)
            return record(bound.session, lambda: bound.run(batch, noise_shapes, conditions), model.graph.all_nodes())

    def _step_for(self, target: Target) -> PackedStep:
        step, is_from_cache = self._cache.step_for(self.forward, target)
        self.is_from_cache |= is_from_cache
        return step

    def _bind(self, step: PackedStep, device: Device) -> "_BoundStep":
        bound = _BoundStep(step, device, self.gradients, self._buffers, self.forward)
        bound.bind_state(self.state)
        return bound


def _witness(outcome: Outcome, forward: ForwardGraph) -> bytes:
    """Returns the bits of a run's loss and gradient norm, which a change to any weight is all but sure to alter."""
    return outcome.outputs[forward.loss_index or 0].numpy().tobytes() + np.float64(outcome.gradient_norm).tobytes()


def load(model: PackedModel, device: Device) -> Session:
    """Opens a session for a user's model. Raises UnsupportedModelError if the runtime refuses it."""
    require_bindable(model.types.values())
    try:
        with progress.stage("opening the session"):
            return device.open_packed(model)
    except (DeviceError, Warning):
        raise
    except Exception as error:
        raise UnsupportedModelError(
            f"ONNX Runtime cannot load this model: {error}\n"
            "Its kernels cover float32 best, and many lack float64. Keep that part of the model in float32."
        ) from error


class _BoundStep:
    """A session of one step graph, with memory for all its ports."""

    def __init__(
        self,
        step: PackedStep,
        device: Device,
        gradients: Mapping[str, TensorRef],
        buffers: Mapping[str, TensorRef],
        forward: ForwardGraph,
    ) -> None:
        self.lodging = Lodging(step.sharing, gradients, forward.guards) or None
        self._session = load(step.model if self.lodging is None else self.lodging.extended(step.model), device)
        self._step = step
        self._device = device
        self._gradients = gradients
        self._has_doubles = has_doubles(gradients.values())
        self._buffers = buffers
        self._varying_numbers = forward.varying_numbers
        self._assumptions = forward.assumptions
        self._batch_names = step.model.numbered(Role.BATCH)
        self._drawn_outside = list(step.model.numbered(Role.NOISE))  # kernels draw for the other sites
        self._has_varying_ratio = any(site.ratio_position is not None for site in step.noise)
        self._bind_outputs()
        self._keys = self._host_port(NOISE_KEYS, np.zeros(len(step.noise), np.uint64))
        self._loss_scale = self._host_port(LOSS_SCALE, np.ones((), np.float32))
        self._wants_logits = self._host_port(WANTS_LOGITS, np.ones((), np.float32))
        self._squared_norm = self._host_port(SQUARED_NORM, np.zeros((), np.float32))
        self._buffer_faults = self._host_port(BUFFER_FAULTS, np.zeros((), np.float32))
        self._index_faults = self._host_port(INDEX_FAULTS, np.zeros(len(step.index_origins), np.float32))
        self._answers = self._host_port(ANSWERS, np.zeros(answer_count(forward.assumptions)))
        self._is_checking = self._host_port(IS_CHECKING, np.zeros((), bool))
        self._optional = list(with_role(step.optional_gradients, Role.GRADIENT))
        self._reached = self._host_port(REACHED, np.ones(len(self._optional), np.float32))

    @property
    def session(self) -> Session:
        return self._session

    def bind_state(self, state: Mapping[str, TensorRef]) -> None:
        self._state = state
        for key, name in self._step.model.names(Role.STATE).items():
            self._session.bind_input(name, state[key])

    def run(self, batch: Sequence[TensorRef], noise_shapes: NoiseShapes, conditions: Conditions) -> Outcome:
        session = self._session
        for index, name in self._batch_names.items():
            session.feed(name, batch[index])
        draws = self._feed_noise(noise_shapes, conditions.stream) if noise_shapes else None
        self._loss_scale[()] = conditions.loss_scale
        self._is_checking[()] = conditions.stream is None
        if self._step.optional_outputs:
            self._wants_logits[()] = conditions.logits is Logits.NOW
        if self.lodging is not None:
            self.lodging.bind(session, batch)
        try:
            session.run()
            outputs = self._outputs()
        except DeviceError:
            raise
        except Exception as error:
            raise RunError(error) from error
        finally:
            for name in self._requested:  # or the next run would write into the caller's results
                session.request_output(name)
            if self.lodging is not None:
                self.lodging.release(session)
        del draws  # alive until here
        norm = math.sqrt(self._squared_norm)
        if norm == math.inf or self._has_doubles:
            norm = exact_norm(self._gradients.values(), self._device)
        gradients = self._reached_gradients() if self._optional else self._gradients
        miss = find_miss(self._assumptions, self._answers.tolist()) if self._assumptions else None
        are_finite = not self._buffer_faults
        return Outcome(outputs, gradients, norm, self._buffers, are_finite, self._state, miss, bool(self._optional))

    def _reached_gradients(self) -> Mapping[str, TensorRef]:
        absent = unreached(self._optional, self._reached)
        return {name: gradient for name, gradient in self._gradients.items() if name not in absent}

    def _bind_outputs(self) -> None:
        """Has the runtime allocate the results, except scalars such as a loss, which are quicker to copy."""
        model = self._step.model
        outputs = model.numbered(Role.OUTPUT)
        self._scalars = {
            index: np.zeros((), model.types[name].numpy())
            for index, name in outputs.items()
            if name in model.scalars and not self._device.target.cuda
        }
        self._requested = [name for index, name in outputs.items() if index not in self._scalars]
        for name in self._requested:
            self._session.request_output(name)
        for index, scalar in self._scalars.items():
            self._session.bind_output(Port(Role.OUTPUT, index).name, TensorRef.of_array(scalar))
        for role, tensors in ((Role.GRADIENT, self._gradients), (Role.NEXT, self._buffers)):
            for name, tensor in tensors.items():
                self._session.bind_output(Port(role, name).name, tensor)
        for key, name in model.names(Role.PARTIAL).items():
            self._session.bind_output(name, self._gradients[key.partition("/")[2]])

    def _host_port(self, name: str, array: np.ndarray) -> np.ndarray:
        """Binds the array to the setting or status of this name, if the graph has that."""
        if name in self._step.model.inputs:
            self._session.bind_input(name, TensorRef.of_array(array))
        elif name in self._step.model.outputs:
            self._session.bind_output(name, TensorRef.of_array(array))
        return array

    def _feed_noise(self, shapes: NoiseShapes, stream: tuple[int, ...] | None) -> list[TensorRef]:
        """Sets every site's key, and returns the draws that the graph takes as inputs."""
        sites = self._step.noise
        if not self._has_varying_ratio:
            self._keys[:] = site_keys(stream, list(map(math.prod, shapes)))
        else:
            assert self._varying_numbers is not None
            self._keys[:] = keys_for_run(sites, shapes, stream, self._state[self._varying_numbers].numpy())
        draws = []
        for index in self._drawn_outside:
            key = int(self._keys[index])
            draws.append(self._device.draw(sites[index].distribution, key, shapes[index], pinned=stream is None))
            self._session.feed(sites[index].name, draws[-1])
        return draws

    def _outputs(self) -> list[TensorRef]:
        if self._step.index_origins and self._index_faults.any():
            raise IndexError(f"an index is out of range in {self._step.index_origins[self._index_faults.argmax()]}")
        outputs = self._session.requested_outputs(len(self._requested)) if self._requested else []
        for index, scalar in self._scalars.items():
            outputs.insert(index, HostResult(scalar.copy()))
        return outputs
