"""Runs the stages of an update on the trainer's own tensors."""

import functools
import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from ort_trainer._compile.gradients import SQUARED_NORM
from ort_trainer._compile.update.in_place import UpdateSpec, compile_update
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.gradient_memory import exact_norm, has_doubles

_MAX_PROGRAMS = 8

_shape = attrgetter("shape")
_dtype = attrgetter("dtype")


class UpdateProgram:
    """A compiled update and its session."""

    def __init__(self, device: Device, spec: UpdateSpec) -> None:
        graph = compile_update(spec, device.target)
        self._inputs = graph.inputs
        self._outputs = graph.outputs
        self._session = device.open(graph.model) if graph.model.graph.outputs else None
        self._tensors: tuple[TensorRef, ...] = ()
        self._scalars = [scalar for vector in graph.scalars.values() for scalar in vector]
        self._values = np.zeros(len(self._scalars), graph.scalar_type.numpy())
        self._view: Any = self._values.data  # sets single numbers faster than NumPy does
        self._squared_norm = np.zeros((), np.float32)
        if self._session is None:
            return
        start = 0
        for name, vector in graph.scalars.items():
            self._session.bind_input(name, TensorRef.of_array(self._values[start : start + len(vector)]))
            start += len(vector)
        if spec.measured:
            self._session.bind_output(SQUARED_NORM, TensorRef.of_array(self._squared_norm))

    def run(self, tensors: tuple[TensorRef, ...], scalars: Sequence[Mapping[str, float]] = ()) -> float:
        """Takes the spec's tensors, and the scalars of each of its groups. Returns the measured tensors' norm."""
        session = self._session
        if session is None:  # all tensors are empty
            return 0.0
        if tensors != self._tensors:
            self._tensors = ()
            for bind, pieces in ((session.bind_input, self._inputs), (session.bind_output, self._outputs)):
                for name, (tensor, start, stop) in pieces.items():
                    bind(name, tensors[tensor].flat(start, stop))
            self._tensors = tensors
        for index, (group, key) in enumerate(self._scalars):
            self._view[index] = scalars[group][key]
        session.run()
        return math.sqrt(self._squared_norm)

    def release(self) -> None:
        """Stops keeping the tensors of the last run alive."""
        self._tensors = ()
        if self._session is not None:
            for name in (*self._inputs, *self._outputs):
                self._session.release(name)


class UpdatePrograms:
    """Keeps the programs that were used last. Each stays bound to the tensors of its last run."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.program_for = functools.lru_cache(_MAX_PROGRAMS)(functools.partial(UpdateProgram, device))

    def add(self, totals: Sequence[TensorRef], addends: Sequence[TensorRef]) -> None:
        """Adds each addend to the total at its position."""
        tensors = *totals, *addends
        pairs = tuple(enumerate(range(len(totals), len(tensors))))
        spec = UpdateSpec(tuple(map(_shape, tensors)), accumulated=pairs, types=tuple(map(_dtype, tensors)))
        self.program_for(spec).run(tensors)

    def norm(self, gradients: Mapping[str, TensorRef]) -> float:
        """Returns the joint norm, which is finite if all gradients are."""
        # In the order of the names, so that the rounding does not depend on which gradient came first.
        tensors = tuple(map(gradients.__getitem__, sorted(gradients)))
        if has_doubles(tensors):
            return exact_norm(tensors, self._device)
        spec = UpdateSpec(tuple(map(_shape, tensors)), measured=tuple(range(len(tensors))))
        norm = self.program_for(spec).run(tensors)
        return norm if math.isfinite(norm) else exact_norm(tensors, self._device)
