"""Finds the program that is right for a batch and for the model as it is now, and builds one when there is none."""

import functools
import logging
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_trainer._base import heap
from ort_trainer._base.errors import ORTTrainerError, UnsupportedModelError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.validation import warn
from ort_trainer._compile.step import compile_step
from ort_trainer._engine.frontend import Batch, Capture, Frontend, Verdict
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Conditions, NoiseShapes, Outcome, Program, RunError

_logger = logging.getLogger("ort_trainer")

# A program is a graph, and cheap to keep. Its session holds a batch's activations.
_MAX_PROGRAMS = 32
_MAX_SESSIONS = 4
_MAX_SHAPES = 4096
_SUSPICIOUS_BUILDS = 8


class NothingTrainsError(ORTTrainerError):
    """The loss depends on no trainable weight. The caller knows the likely cause."""


@dataclass(frozen=True)
class BuildSettings:
    check: bool = True  # whether each new program is compared with its reference
    forward_path: str | os.PathLike[str] = ""  # a file for the forward graph of a training step
    # Files for the compiled graph, each with the last pass to run for it.
    step_paths: Mapping[str | os.PathLike[str], str] = field(default_factory=dict)


@dataclass(eq=False)
class _Entry:
    capture: Capture
    program: Program
    situation: Hashable  # all that it was captured for, except sizes and what the capture watches
    is_checked: bool


_Found = tuple[_Entry, NoiseShapes]


class Programs:
    def __init__(
        self, frontend: Frontend, device: Device, desc: ModelDesc | None, settings: Callable[[], BuildSettings]
    ) -> None:
        """`settings` is asked at each build, since users may change options between steps."""
        self.frontend = frontend
        self._settings = settings
        self.gradient_memory = GradientMemory(device)
        self.example: Batch | None = None  # a batch that has been trained on, or else evaluated
        self._example_is_for_training = False
        self._device = device
        self._desc = desc
        self._entries: list[_Entry] = []  # the last one used comes last
        self._by_shapes: dict[tuple, list[_Found]] = {}
        self._builds = 0

    def clear(self) -> None:
        self._keep([])

    def run(self, batch: Batch, training: bool, conditions: Conditions) -> tuple[ForwardGraph, Outcome]:
        """Runs one batch, and changes no state. Returns the graph that has served, too."""
        situation = batch.call, training, self.frontend.situation(training)
        key = situation, *[(tensor.dtype, tensor.shape) for tensor in batch.tensors]
        for found in self._by_shapes.get(key, ()):
            if found[0].capture.holds():
                break
        else:
            found = self._find(situation, batch, training)
            self._remember(key, found)
        entry, noise_shapes = found
        if entry is not self._entries[-1]:
            self._make_current(entry)
        program = entry.program
        if program.state is not entry.capture.state:
            program.bind_state(entry.capture.state)
        try:
            if not entry.is_checked and self._check(entry, batch, noise_shapes) is Verdict.CAPTURE_AGAIN:
                return self.run(batch, training, conditions)
            outcome = program.run(batch.tensors, noise_shapes, conditions)
        except RunError as error:
            raise entry.capture.explain(batch, error) from error
        if batch.call.arguments:  # the call has those of its latest batch, and the tensors have to go with them
            self._offer_example(batch, training)
        return program.forward, outcome

    def _find(self, situation: tuple, batch: Batch, training: bool) -> _Found:
        if self._desc is not None:
            self._desc.check_shapes({name: x.shape for name, x in zip(batch.call.names, batch.tensors, strict=True)})
        if obsolete := [entry for entry in self._entries if entry.capture.is_obsolete()]:
            self._keep([entry for entry in self._entries if entry not in obsolete])
        for entry in self._entries:
            if entry.program.state is not entry.capture.state:  # or an idle program keeps replaced tensors alive
                entry.program.bind_state(entry.capture.state)
        situation = situation, *[(tensor.dtype, len(tensor.shape)) for tensor in batch.tensors]
        alike = [entry for entry in reversed(self._entries) if entry.situation == situation]
        if (found := self._reuse(alike, batch)) is not None:
            return found
        outdated = alike[0].capture if alike else None
        changes = "" if outdated is None else outdated.changes()
        capture, program = self._build(batch, training, outdated)
        entry = _Entry(capture, program, situation, is_checked=not self._settings().check)
        self._make_current(entry)
        self._offer_example(Batch(batch.call, list(map(self._host_copy, batch.tensors))), training)
        self._count_build(changes)
        sizes = capture.sizes_for(batch)
        return entry, [] if sizes is None else program.noise_shapes(sizes)

    def _reuse(self, entries: list[_Entry], batch: Batch) -> _Found | None:
        """Tries each test on all the entries, before it goes on to a slower one."""
        fitting = []
        for entry in entries:
            if (sizes := entry.capture.sizes_for(batch)) is not None:
                fitting.append((entry, entry.program.noise_shapes(sizes)))
                if entry.capture.holds():
                    return fitting[-1]
        for found in fitting:
            if found[0].capture.review():
                return found
        for found in fitting:
            if found[0].capture.is_unaffected(batch):
                return found
        return None

    def _build(self, batch: Batch, training: bool, outdated: Capture | None) -> tuple[Capture, Program]:
        described = {name: str(tensor) for name, tensor in zip(batch.call.names, batch.tensors, strict=True)}
        _logger.info("Building for %s on %s", "training" if training else "evaluation", described)
        with heap.rare_collections():
            capture, program = self._first_that_compiles(batch, training, outdated)
            if training and not program.gradients:
                raise NothingTrainsError
            if training:
                self._save_step_graphs(capture.graph)
            capture.adopt(batch)
        return capture, program

    def _first_that_compiles(self, batch: Batch, training: bool, outdated: Capture | None) -> tuple[Capture, Program]:
        failures = []
        for capture in self.frontend.captures(batch, training, outdated):
            if training and (path := self._settings().forward_path):  # it is most useful if compiling fails
                ir.save(capture.graph.model, path)
            try:
                return capture, Program(capture.graph, capture.state, self._device, self.gradient_memory)
            except UnsupportedModelError as error:
                failures.append(error)
        raise failures[-1]

    def _save_step_graphs(self, forward: ForwardGraph) -> None:
        for path, last_pass in self._settings().step_paths.items():
            ir.save(compile_step(forward, self._device.target, last_pass=last_pass).model, path)

    def _count_build(self, changes: str) -> None:
        self._builds += 1
        if self._builds != _SUSPICIOUS_BUILDS:
            return
        if changes:
            advice = f"The last build was for a new value of {changes}. If you can, hold that in a tensor."
        else:
            advice = "Each new size of an axis that the model fixes builds again. Pad such axes."
        warn(f"The model has been built {self._builds} times. {advice}")

    def _check(self, entry: _Entry, batch: Batch, noise_shapes: NoiseShapes) -> Verdict:
        run_pinned = functools.partial(entry.program.run, batch.tensors, noise_shapes, Conditions(stream=None))
        verdict = entry.capture.check(batch, run_pinned)
        entry.is_checked = verdict is Verdict.AGREES
        if verdict is Verdict.CAPTURE_AGAIN:
            self._keep([other for other in self._entries if other is not entry])
        heap.trim()
        return verdict

    def _remember(self, key: tuple, found: _Found) -> None:
        if len(self._by_shapes) >= _MAX_SHAPES:
            self._by_shapes.clear()
        if found[0].capture.follows_shapes:
            others = [other for other in self._by_shapes.get(key, ()) if other[0] is not found[0]]
            self._by_shapes[key] = [found, *others]

    def _make_current(self, entry: _Entry) -> None:
        self._entries = [other for other in self._entries if other is not entry] + [entry]
        for old in self._entries[:-_MAX_SESSIONS]:
            old.program.release()
        if len(self._entries) > _MAX_PROGRAMS:
            self._keep(self._entries[1:])

    def _keep(self, entries: list[_Entry]) -> None:
        self._entries = entries
        self._by_shapes.clear()

    def _offer_example(self, batch: Batch, training: bool) -> None:
        if training or not self._example_is_for_training:
            self.example = batch
            self._example_is_for_training = training

    def _host_copy(self, tensor: TensorRef) -> TensorRef:
        return TensorRef.of_array(self._device.to_host(tensor).copy())
