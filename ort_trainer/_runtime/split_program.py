"""Runs the forward and the backward pass of a graph apart, for a caller that computes the loss itself."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ort_trainer._base.errors import DeviceError
from ort_trainer._base.validation import warn
from ort_trainer._compile.lowering.index_guards import INDEX_FAULTS
from ort_trainer._compile.reach import REACHED, unreached
from ort_trainer._graph.assumptions import ANSWERS, Miss, find_miss
from ort_trainer._graph.branches import IS_CHECKING
from ort_trainer._graph.forward import ForwardGraph, Split
from ort_trainer._graph.noise import NOISE_KEYS
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.sizes import Sizes
from ort_trainer._graph.tensor_ref import HOST, PART_TYPES, TensorRef
from ort_trainer._runtime.bound_step import load
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.noise import keys_for_run, trial_cotangent
from ort_trainer._runtime.packed import PackedModel, PackedStep
from ort_trainer._runtime.runs import Conditions, NoiseShapes, Outcome, RunError
from ort_trainer._runtime.step_cache import StepCache

Tensors = Mapping[str, TensorRef]  # by the names of their ports

_NO_NUMBERS = np.zeros(0)
_SETTINGS = (NOISE_KEYS, IS_CHECKING)


def input_label(index: int) -> str:
    """Names a tensor of the batch among the gradients of an `Outcome`."""
    return f"input {index}"


class Noise(NamedTuple):
    """Decides the draws of one call."""

    keys: np.ndarray
    shapes: NoiseShapes
    is_pinned: bool = False


class SplitProgram:
    """A forward graph's passes, for each set of outputs that has had gradients. A run changes no state.

    Which outputs get gradients shows only in the backward pass. So a call runs the `expected` passes, and saves what
    those need.
    """

    def __init__(self, forward: ForwardGraph, state: Mapping[str, TensorRef], device: Device, cache: StepCache) -> None:
        assert forward.split is not None
        self.split: Split = forward.split
        self.is_from_cache = False  # whether any of its steps is
        self.device = device
        self._forward = forward
        self._cache = cache
        self._passes: dict[tuple[int, ...], Passes] = {}
        self.expected = self.on_trial = self.passes_for(self.split.seeded)
        self.used: set[Passes] = set()  # by backward passes
        for part in self.step.nothing_to_recompute:
            warn(f"The option graph_transformer asks to recompute {part}, but the model has none.")
        self._batch_names = [Port(Role.BATCH, index).name for index in range(len(forward.guards.shapes))]
        self.bind_state(state)

    @property
    def forward(self) -> ForwardGraph:
        return self.on_trial.graph

    @property
    def step(self) -> PackedStep:
        return self.expected.step

    def passes_for(self, seeded: tuple[int, ...]) -> "Passes":
        """Returns the passes in which just these outputs get gradients. It compiles them the first time."""
        if seeded not in self._passes:
            graph = dataclasses.replace(self._forward, split=dataclasses.replace(self.split, seeded=seeded))
            self._passes[seeded] = self._compile(graph, self.device)
        return self._passes[seeded]

    def unchecked(self) -> list["Passes"]:
        """Returns the passes that have run or are about to, and that no check has passed yet."""
        return [passes for passes in (self.expected, *self.used) if not passes.is_checked]

    def bind_state(self, state: Mapping[str, TensorRef]) -> None:
        self.state = state
        self._state_inputs = {Port(Role.STATE, name).name: tensor for name, tensor in state.items()}

    def open(self) -> None:
        if self.step.model.outputs:  # the runtime loads no graph without
            self.expected.open()

    def release(self) -> None:
        """Frees the sessions. Saved activations stay valid, and the next run makes new sessions."""
        for passes in self._passes.values():
            passes.release()

    def noise_shapes(self, sizes: Sizes) -> NoiseShapes:
        return [self._forward.guards.shape_of(site.dims, sizes) for site in self.step.noise]

    def inputs(self, batch: Sequence[TensorRef]) -> dict[str, TensorRef]:
        return self._state_inputs | dict(zip(self._batch_names, batch, strict=True))

    def noise(self, shapes: NoiseShapes, stream: tuple[int, ...] | None) -> Noise:
        varying = self._forward.varying_numbers
        numbers = _NO_NUMBERS if varying is None else self.state[varying].numpy()
        return Noise(keys_for_run(self.step.noise, shapes, stream, numbers), shapes, stream is None)

    def run(self, batch: Sequence[TensorRef], noise_shapes: NoiseShapes, conditions: Conditions) -> Outcome:
        """Runs both passes of `on_trial` for a check, which gives each seeded output its `trial_cotangent`."""
        passes = self.on_trial
        if conditions.stream is None and (plain := self.device.in_float32()) is not self.device:
            passes = self._compile(passes.graph, plain)  # rounding would hide a wrong export
        noise = self.noise(noise_shapes, conditions.stream)
        tensors = self.inputs(batch)
        tensors |= passes.run_forward(tensors, noise)
        count = self._forward.output_count
        outputs = [tensors[Port(Role.OUTPUT, index).name] for index in range(count)]
        outputs += [tensors.get(Port(Role.OUTPUT, count + index).name, given) for index, given in enumerate(batch)]
        for rank, index in enumerate(passes.seeded):
            cotangent = self.device.empty(outputs[index].shape, outputs[index].dtype)
            values = trial_cotangent(rank, cotangent.shape).astype(cotangent.dtype.numpy())
            self.device.copy([cotangent], [TensorRef.of_array(values)])
            tensors[Port(Role.COTANGENT, index).name] = cotangent
        found = passes.run_backward(tensors, noise, tensors.__getitem__)
        labels = {Port(Role.STATE, name).name: name for name in self.state}
        labels |= {name: input_label(index) for index, name in enumerate(self._batch_names)}
        buffers = {name: tensors[Port(Role.NEXT, name).name] for name in self._forward.written}
        gradients = {labels[source]: gradient for source, gradient in found.items()}
        return Outcome(outputs, gradients, math.nan, buffers, True, self.state, self.miss_in(tensors))

    def miss_in(self, results: Tensors) -> Miss | None:
        """Tells from a forward pass's results whether the graph has the wrong side of a branch."""
        if not self._forward.assumptions:
            return None
        return find_miss(self._forward.assumptions, self.device.to_host(results[ANSWERS]).tolist())

    def _compile(self, graph: ForwardGraph, device: Device) -> "Passes":
        # No status tells of a masked infinity here, as it does in a whole step. Our own kernels select in any case.
        step, is_from_cache = self._cache.step_for(graph, dataclasses.replace(device.target, exact_masks=True))
        self.is_from_cache |= is_from_cache
        return Passes(graph, step, device)


class Passes:
    """The two graphs for one set of seeded outputs. Each run's results have memory of their own."""

    def __init__(self, graph: ForwardGraph, step: PackedStep, device: Device) -> None:
        assert graph.split is not None
        self.graph = graph
        self.step = step
        self.seeded = graph.split.seeded
        self.is_checked = False
        self._device = device
        reads = []
        self._sources: dict[str, str] = {}  # for each gradient, the input that it belongs to
        if (backward := step.backward) is not None:
            own = {*_SETTINGS, *backward.names(Role.COTANGENT).values(), *backward.names(Role.NOISE).values()}
            reads = [name for name in backward.inputs if name not in own]
            for role, source in ((Role.GRADIENT, Role.STATE), (Role.INPUT_GRADIENT, Role.BATCH)):
                self._sources |= {name: Port(source, key).name for key, name in backward.names(role).items()}
        results = set(step.model.outputs)
        # What the backward pass needs: results of the forward pass, those that the caller has too, and its inputs.
        self.saved = [name for name in reads if name in results]
        self.lent = set(step.model.names(Role.OUTPUT).values()).intersection(reads)
        self.read_again = [name for name in reads if name not in results]
        self._forward: _Pass | None = None
        self._backward: _Pass | None = None

    def open(self) -> "_Pass":
        if self._forward is None:
            self._forward = _Pass(self.step, self.step.model, self._device)
        return self._forward

    def release(self) -> None:
        self._forward = self._backward = None

    def run_forward(self, inputs: Tensors, noise: Noise) -> dict[str, TensorRef]:
        """Returns the outputs, the new values of the state and the saved activations. Raises RunError."""
        return self.open().run(inputs, noise, {}) if self.step.model.outputs else {}

    def run_backward(self, tensors: Tensors, noise: Noise, like: Callable[[str], TensorRef]) -> dict[str, TensorRef]:
        """Returns each gradient under the name of its input, for which `like` gives a tensor of that shape and type."""
        if self.step.backward is None:
            return {}
        # On the CPU, the runtime's arena has them, since memory from the system would cost a fault for each page.
        placed = self._sources if self._device.target.cuda else {}
        if self._backward is None:
            self._backward = _Pass(self.step, self.step.backward, self._device, placed)
        into = {name: self._device.empty((x := like(source)).shape, x.dtype) for name, source in placed.items()}
        gradients = self._backward.run(tensors, noise, into)
        reached = self._device.to_host(gradients[REACHED]) if REACHED in gradients else ()
        absent = unreached(self.step.optional_gradients, reached)
        return {source: gradients[name] for name, source in self._sources.items() if name not in absent}


class _Pass:
    """The session of one graph. It keeps no tensor alive between runs."""

    def __init__(self, step: PackedStep, model: PackedModel, device: Device, placed: Collection[str] = ()) -> None:
        """Each run is given memory for the `placed` outputs."""
        self._session = session = load(model, device)
        self._step = step
        self._types = model.types
        self._device = device
        self._drawn_outside = model.numbered(Role.NOISE)  # kernels draw for the other sites
        self._inputs = [name for name in model.inputs if name not in (*_SETTINGS, *self._drawn_outside.values())]
        self._seconds = 0.0  # of the last run
        self._places: dict[str, tuple] = {}  # where each input was bound last
        saved = [name for name in model.names(Role.SAVED).values() if name not in self._inputs]
        others = {INDEX_FAULTS, *saved, *placed}
        self._owned = [name for name in model.outputs if name not in others]
        self._requested = [*self._owned, *saved]
        self._request_outputs()
        self._keys = np.zeros(len(step.noise), np.uint64)
        self._is_checking = np.zeros((), bool)
        for name, setting in zip(_SETTINGS, (self._keys, self._is_checking), strict=True):
            if name in model.inputs:
                session.bind_input(name, TensorRef.of_array(setting))
        self._index_faults = np.zeros(len(step.index_origins) if INDEX_FAULTS in model.outputs else 0, np.float32)
        if self._index_faults.size:
            session.bind_output(INDEX_FAULTS, TensorRef.of_array(self._index_faults))

    def run(self, inputs: Tensors, noise: Noise, into: Tensors) -> dict[str, TensorRef]:
        session = self._session
        self._keys[:] = noise.keys
        self._is_checking[()] = noise.is_pinned
        draws = dict(self._draws(noise))  # alive until the run is over
        self._bind(inputs, self._inputs)
        self._bind(draws, draws)
        for name, tensor in into.items():
            session.bind_output(name, tensor)
            session.release(name)
        try:
            self._device.clear_cores(self._seconds)
            start = time.perf_counter()
            session.run()
            self._seconds = time.perf_counter() - start
            if self._index_faults.size and self._index_faults.any():
                raise IndexError(f"an index is out of range in {self._step.index_origins[self._index_faults.argmax()]}")
            results = session.requested_outputs(len(self._owned))
            results += session.borrowed_outputs(len(self._owned), len(self._requested))
        except DeviceError:
            raise
        except Exception as error:
            raise RunError(error) from error
        finally:
            self._request_outputs()  # or the next run would write into the caller's results
        return {**dict(zip(self._requested, results, strict=True)), **into}

    def _request_outputs(self) -> None:
        for name in self._requested:
            self._session.request_output(name)

    def _bind(self, tensors: Tensors, names: Collection[str]) -> None:
        """Binds those that have moved. Weights seldom do, and an arena tends to give the same addresses again."""
        places = self._places
        for name in names:
            tensor = tensors[name]
            if (place := (tensor.address, tensor.shape)) != places.get(name):
                dtype = PART_TYPES.get(tensor.dtype, tensor.dtype)
                if dtype != self._types[name] or tensor.device not in (HOST, self._device.name):
                    raise RunError(f"{name!r} has become {tensor} on {tensor.device} since the forward pass")
                self._session.bind_input(name, tensor)
                self._session.release(name)
                places[name] = place

    def _draws(self, noise: Noise) -> Iterator[tuple[str, TensorRef]]:
        for index, name in self._drawn_outside.items():
            distribution = self._step.noise[index].distribution
            key = int(noise.keys[index])
            yield name, self._device.draw(distribution, key, noise.shapes[index], pinned=noise.is_pinned)
