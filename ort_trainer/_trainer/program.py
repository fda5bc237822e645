"""One captured graph, ready to run on the module's own tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._errors import DeviceError, UnsupportedModelError
from ort_trainer._export.capture import Capture
from ort_trainer._export.inventory import Inventory
from ort_trainer._export.subject import Subject
from ort_trainer._graph import is_used
from ort_trainer._graph.noise import NOISE_KEYS, Distribution
from ort_trainer._graph.passes import refuse
from ort_trainer._lowering import lower
from ort_trainer._lowering.index_guards import INDEX_FAULTS, guard_indices
from ort_trainer._lowering.precision import mark_products
from ort_trainer._lowering.recompute import recompute
from ort_trainer._runtime.gradients import BUFFER_FAULTS, GRADIENT_NORM, LOSS_SCALE, exact_norm, step_graph
from ort_trainer._runtime.noise import draw, site_keys
from ort_trainer._runtime.session import Session, SessionSettings
from ort_trainer._torch_compat import copy_all
from ort_trainer._trainer import cuda, heap
from ort_trainer._trainer.gradient_memory import GradientMemory
from ort_trainer._validation import warn
from ort_trainer._watch import MemoryWatch

NoiseShapes = list[tuple[int, ...]]


class RunError(Exception):
    """The runtime failed, as it does on an index out of range. Nothing has changed."""


class Conditions(NamedTuple):
    """What a run depends on, besides the state and the batch."""

    stream: tuple[int, ...] | None  # decides all randomness; None pins it, for the check against PyTorch
    loss_scale: float = 1.0  # the backward pass is scaled by it, and the gradients come out unscaled


@dataclass
class Outcome:
    outputs: list[Tensor]
    gradient_norm: float  # not finite only if a gradient is not
    buffers_finite: bool


class _Variant(NamedTuple):
    session: Session
    used: frozenset[str]  # the inputs that it reads
    multiplies_masks: bool


class Program:
    """A run writes gradients and new buffer values to memory of their own, and so changes no state."""

    def __init__(
        self,
        subject: Subject,
        capture: Capture,
        settings: SessionSettings,
        gradient_memory: GradientMemory,
    ) -> None:
        self.subject, self.capture, self.settings = subject, capture, settings
        self._on_gpu, self._is_mixed = settings.gpu is not None, settings.half is not None
        if self._is_mixed:
            mark_products(capture.model.graph, {f"state/{name}" for name in subject.inventory.parameters})
        self._index_origins = guard_indices(capture.model) if self._on_gpu else []
        self._index_faults = np.zeros(len(self._index_origins), np.float32)
        self._loss_scale = np.ones((), np.float32)
        self.graph = step_graph(capture.model, capture.loss_index, subject.trainable, scaled=self._is_mixed)
        refuse(
            f"{site.origin}: it samples for a tensor whose size depends on the data. Sample before selecting."
            for site in self.graph.noise
            if not capture.guards.is_known(site.dims)
        )
        self._gradient_memory = gradient_memory
        self.gradients = gradient_memory.allocate({name: subject.state[name] for name in self.graph.trained})
        state = subject.state
        self.buffers = {
            name: torch.empty(state[name].shape, dtype=state[name].dtype, device=settings.device)
            for name in capture.written
        }
        outputs = {value.name for value in self.graph.model.graph.outputs}
        self._statuses = [name for name in (GRADIENT_NORM, BUFFER_FAULTS) if name in outputs]
        self._status = np.zeros(2, np.float32)
        self._keys = np.zeros(len(self.graph.noise), np.uint64)
        self._ratios = {
            i: site.ratio_position for i, site in enumerate(self.graph.noise) if site.ratio_position is not None
        }
        self._output_names = [f"output/{index}" for index in range(capture.output_count)]
        # Outputs of rank 0, as a loss is, are written to memory of our own. The runtime allocates the others.
        self._scalars = {
            str(value.name): np.zeros((), value.dtype.numpy())
            for value in self.graph.model.graph.outputs
            if value.name in self._output_names and value.shape == [] and value.dtype and not self._on_gpu
        }
        self._requested = [name for name in self._output_names if name not in self._scalars]
        self._input_names = [f"input/{index}" for index in range(len(subject.call.names))]
        self._kinds = self._state_kinds()
        self._memory, self._is_rebound = MemoryWatch(state.values()), False
        # A GPU selects as fast as it multiplies, and in mixed precision a non-finite gradient is routine.
        self._exact_masks = self._on_gpu or self._is_mixed
        self._variant: _Variant | None = None

    def noise_shapes(self, shapes: Sequence[Sequence[int]]) -> NoiseShapes | None:
        """What `run` needs to know of these input shapes, or None if the graph is not right for them."""
        sizes = self.capture.guards.admit(shapes)
        return None if sizes is None else [self.capture.guards.evaluate(site.dims, sizes) for site in self.graph.noise]

    def rebind(self, tensors: Mapping[str, Tensor], inventory: Inventory | None = None) -> None:
        """Takes other tensors for these names of the state. Call `follow_state` before the next run."""
        subject = self.subject
        if inventory is not None or any(tensor is not subject.state[name] for name, tensor in tensors.items()):
            self.subject = replace(
                subject, inventory=inventory or subject.inventory, state={**subject.state, **tensors}
            )
            self._is_rebound = True

    def follow_state(self) -> bool:
        """Binds tensors that have moved. Returns False if one has another shape or type than it was captured with."""
        if self._is_rebound or self._memory.moved() or self._memory.reshaped():
            if self._state_kinds() != self._kinds:
                return False
            self._memory, self._is_rebound = MemoryWatch(self.subject.state.values()), False
            gradients = self._gradient_memory.allocate({name: self.subject.state[name] for name in self.gradients})
            if any(gradients[name] is not tensor for name, tensor in self.gradients.items()):
                self.gradients, self._variant = gradients, None
            if self._variant is not None:
                self._bind_state(self._variant)
        return True

    def release(self) -> None:
        """Frees the session's memory. The next run makes a new one."""
        self._variant = None

    def lowered(self, settings: SessionSettings | None = None, *, exact_masks: bool = False) -> tuple[ir.Model, bool]:
        model, settings = self.graph.model.clone(), settings or self.settings
        multiplies_masks = lower(
            model,
            native=settings.native,
            contrib=settings.contrib,
            exact_masks=exact_masks or self._exact_masks,
            half=settings.half,
            cuda=self._on_gpu,
        )
        if settings.recompute and self.gradients:
            results = [*self._output_names, *(f"next/{name}" for name in self.buffers), INDEX_FAULTS]
            for part in recompute(model, settings.recompute, results):
                warn(f"The option graph_transformer asks to recompute {part}, but the model has none.")
        for unused in [value for value in model.graph.inputs if not is_used(value)]:
            model.graph.inputs.remove(unused)
        return model, multiplies_masks

    def run(self, inputs: Sequence[Tensor], noise_shapes: NoiseShapes, conditions: Conditions) -> Outcome:
        if noise_shapes:
            self._set_keys(conditions.stream, list(map(math.prod, noise_shapes)))
        if self._is_mixed or self._on_gpu:
            if conditions.stream is None and (plain := self.settings.in_float32()) != self.settings:
                # Rounding would hide a wrong export from the check.
                self._loss_scale[()] = 1
                return self._run(self._open(plain), inputs, noise_shapes, conditions)
            self._loss_scale[()] = conditions.loss_scale
        self._variant = self._variant or self._open(self.settings)
        outcome = self._run(self._variant, inputs, noise_shapes, conditions)
        if not math.isfinite(outcome.gradient_norm) and self._variant.multiplies_masks:
            # A masked infinity may have turned into NaN. If so, this model keeps the slower masks.
            exact = self._open(self.settings, exact_masks=True)
            outcome = self._run(exact, inputs, noise_shapes, conditions)
            if math.isfinite(outcome.gradient_norm):
                self._variant, self._exact_masks = exact, True
        return outcome

    def keep_buffers(self) -> None:
        """Copies the last run's buffer values into the module."""
        if self.buffers:
            with torch.no_grad():
                copy_all([self.subject.state[name] for name in self.buffers], list(self.buffers.values()))

    def _set_keys(self, stream: tuple[int, ...] | None, counts: list[int]) -> None:
        """A dropout with a fixed ratio of 0 or 1 has no site. So one that varies takes no key at those ratios."""
        if not self._ratios:
            self._keys[:] = site_keys(stream, counts)
            return
        assert self.subject.python.numbers is not None
        numbers = self.subject.python.numbers.numpy()
        drawing = [i for i in range(len(counts)) if i not in self._ratios or 0 < numbers[self._ratios[i]] < 1]
        if drawing:
            self._keys[drawing] = site_keys(stream, [counts[index] for index in drawing])

    def _state_kinds(self) -> list[tuple]:
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in self.subject.state.values()]

    def _open(self, settings: SessionSettings, *, exact_masks: bool = False) -> _Variant:
        with heap.rare_collections():
            model, multiplies_masks = self.lowered(settings, exact_masks=exact_masks)
        try:
            session = Session(model, settings)
        except (DeviceError, Warning):
            raise
        except Exception as error:
            raise UnsupportedModelError(
                f"ONNX Runtime cannot load this model: {error}\nIts kernels cover float32 best: keep to that type."
            ) from error
        variant = _Variant(session, frozenset(str(value.name) for value in model.graph.inputs), multiplies_masks)
        for name in self._requested:
            session.request_output(name)
        for name, scalar in self._scalars.items():
            session.bind_output(name, scalar.ctypes.data, ())
        for prefix, tensors in (("gradient", self.gradients), ("next", self.buffers)):
            for name, tensor in tensors.items():
                session.bind_output(f"{prefix}/{name}", tensor.data_ptr(), tensor.shape)
        for index, name in enumerate(self._statuses):
            session.bind_output(name, self._status[index:].ctypes.data, (), on_host=True)
        if self._index_origins:
            session.bind_output(INDEX_FAULTS, self._index_faults.ctypes.data, self._index_faults.shape, on_host=True)
        for name, array in ((NOISE_KEYS, self._keys), (LOSS_SCALE, self._loss_scale)):
            if name in variant.used:
                session.bind_input(name, array.ctypes.data, array.shape, on_host=True)
        self._bind_state(variant)
        return variant

    def _bind_state(self, variant: _Variant) -> None:
        for name, tensor in self.subject.state.items():
            if f"state/{name}" in variant.used:
                on_host = str(tensor.device) != self.settings.device  # as a plain attribute may be
                variant.session.bind_input(f"state/{name}", tensor.data_ptr(), tensor.shape, on_host=on_host)

    def _run(
        self, variant: _Variant, inputs: Sequence[Tensor], noise_shapes: NoiseShapes, conditions: Conditions
    ) -> Outcome:
        session, used, _ = variant
        if self._on_gpu:
            inputs = [tensor.to(self.settings.device) for tensor in inputs]
        for name, tensor in zip(self._input_names, inputs, strict=True):
            if name in used:
                session.feed(name, tensor.data_ptr(), tensor.shape, tensor.nbytes)
        draws = []  # alive until the run ends
        for index, site in enumerate(self.graph.noise):
            if site.name in used:
                key, shape = int(self._keys[index]), noise_shapes[index]
                draws.append(self._draw(site.distribution, key, math.prod(shape), conditions.stream is None))
                session.bind_input(site.name, draws[-1].data_ptr(), shape)
        try:
            session.run()
            values = session.requested_outputs(len(self._requested)) if self._requested else []
            outputs = self._gpu_outputs(values) if self._on_gpu else self._cpu_outputs(values)
        except DeviceError:
            raise
        except Exception as error:
            raise RunError(error) from error
        finally:
            for name in self._requested:  # or the next run would write into the caller's results
                session.request_output(name)
        squared_norm, buffer_faults = self._status.tolist()
        norm = math.sqrt(squared_norm) if squared_norm != math.inf else exact_norm(self.gradients.values())
        return Outcome(outputs, norm, buffer_faults == 0)

    def _draw(self, distribution: Distribution, key: int, count: int, pinned: bool) -> Tensor:
        if self._on_gpu:
            return cuda.draw_noise(distribution, key, count, self.settings.device, pinned=pinned)
        return torch.from_numpy(draw(distribution, key, count, pinned=pinned))

    def _cpu_outputs(self, values: list[np.ndarray]) -> list[Tensor]:
        scalars = self._scalars
        return [torch.from_numpy(scalars[n].copy() if n in scalars else values.pop(0)) for n in self._output_names]

    def _gpu_outputs(self, values: list[Any]) -> list[Tensor]:
        if self._index_faults.any():
            raise IndexError(f"an index is out of range in {self._index_origins[self._index_faults.argmax()]}")
        return cuda.copy_outputs(values, self.settings.device)
