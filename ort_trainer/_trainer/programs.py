"""Finds the program that is right for a batch and for the Python state, and has one built when there is none."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._errors import ExportMismatchError
from ort_trainer._export.capture import Capture
from ort_trainer._export.influence import Probe
from ort_trainer._export.rehearsal import describe
from ort_trainer._export.subject import Call, Subject, plain_autograd
from ort_trainer._import.file import FileModule
from ort_trainer._model_desc import ModelDesc
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._runtime.session import SessionSettings
from ort_trainer._torch_releases import must_check_export
from ort_trainer._trainer import heap
from ort_trainer._trainer.building import Building
from ort_trainer._trainer.file_source import FileSource
from ort_trainer._trainer.gradient_memory import GradientMemory
from ort_trainer._trainer.program import Conditions, NoiseShapes, Outcome, Program, RunError
from ort_trainer._trainer.sources import ModuleSource
from ort_trainer._trainer.state_guard import StateGuard
from ort_trainer._trainer.weights import Weights

# A program is a graph, and cheap to keep. Its session holds a batch's activations.
_MAX_PROGRAMS, _MAX_SESSIONS, _MAX_SHAPES = 32, 4, 4096
# The programs of an earlier structure keep its modules alive.
_MAX_STRUCTURES = 4


@dataclass(eq=False)
class _Entry:
    program: Program
    structure: object
    situation: tuple  # all that it was captured for, except sizes and Python state
    guard: StateGuard | None  # None for a file without a loss function
    is_checked: bool

    def holds(self) -> bool:
        return (self.guard is None or self.guard.holds()) and self.program.follow_state()


_Found = tuple[_Entry, NoiseShapes]


class Programs:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        desc: ModelDesc | None,
        weights: Weights,
        options: ORTTrainerOptions,
        settings: SessionSettings,
    ) -> None:
        self._desc, self._weights, self._options = desc, weights, options
        self._entries: list[_Entry] = []  # the last one used comes last
        self._by_shapes: dict[tuple, list[_Found]] = {}
        self._structures: dict[Hashable, object] = {}  # each with a token that is quick to hash; the latest comes last
        self._follow_weights()
        self.gradient_memory = GradientMemory()
        self._usual: dict[str, str] = {}
        self.file = FileSource(model, loss_fn, desc, weights) if isinstance(model, FileModule) else None
        self._source = self.file or ModuleSource(model, loss_fn, desc, weights, options, self._usual)
        self._building = Building(self._source, weights, options, settings, self.gradient_memory)
        self._example: tuple[bool, Call, Sequence[Tensor]] | None = None

    @property
    def example(self) -> tuple[bool, Call, list[Tensor]] | None:
        """A batch that has been trained on, or else evaluated."""
        return None if self._example is None else (*self._example[:2], _on_cpu(self._example[2]))

    def clear(self) -> None:
        self._keep([])

    def run(
        self, call: Call, inputs: Sequence[Tensor], training: bool, conditions: Conditions
    ) -> tuple[Program, Outcome]:
        weights = self._weights
        if weights.tensors is not self._tensors:
            self._follow_weights()
        if training:
            modes = weights.inventory.modes()
            keeps_eval_mode = modes[0] or self._options.utils.keep_eval_mode
            situation: tuple = call, torch.get_default_dtype(), weights.trainable, modes, keeps_eval_mode
        else:
            situation = call, torch.get_default_dtype(), weights.inventory.loss_modes()
        key = situation, *[(tensor.dtype, tensor.shape) for tensor in inputs]
        for found in self._by_shapes.get(key, ()):
            if found[0].holds():
                break
        else:
            found = self._find(situation, call, inputs, training)
            self._remember(key, found)
        entry, noise_shapes = found
        if entry is not self._entries[-1]:
            self._make_current(entry)
        program = entry.program
        try:
            if not entry.is_checked and not self._check(entry, inputs, noise_shapes, conditions):
                return self.run(call, inputs, training, conditions)
            outcome = program.run(inputs, noise_shapes, conditions)
        except RunError as error:
            with weights.on_host():
                raise self._source.explain(program, _on_cpu(inputs), error) from error
        if call.arguments:  # the call has those of its latest batch, and the tensors have to go with them
            self._offer_example(training, call, inputs)
        return program, outcome

    def subject_for(self, call: Call, inputs: Sequence[Tensor], training: bool) -> Subject:
        """Raises InputError if PyTorch cannot run the batch."""
        with self._weights.on_host():
            return self._source.subject_for(call, _on_cpu(inputs), training)

    def forward(self, call: Call, inputs: Sequence[Tensor], training: bool) -> tuple[Subject, Capture]:
        """A new forward graph, of a module or a file alike. It holds every Python number as a constant."""
        with plain_autograd(), self._weights.on_host():
            return self._source.forward(call, _on_cpu(inputs), training)

    def _follow_weights(self) -> None:
        """A program serves for as long as the modules and the names stay the same, whichever tensors they hold."""
        inventory, self._tensors = self._weights.inventory, self._weights.tensors
        structure = inventory.structure(), tuple(self._tensors)
        self._structure = self._structures[structure] = self._structures.pop(structure, object())
        self._structures = dict(list(self._structures.items())[-_MAX_STRUCTURES:])
        self._keep([entry for entry in self._entries if entry.structure in self._structures.values()])
        for entry in self._entries:
            if entry.structure is self._structure:
                entry.program.rebind(self._tensors, inventory)
                if entry.guard is not None:
                    entry.guard.know_weights(self._tensors)

    def _find(self, situation: tuple, call: Call, inputs: Sequence[Tensor], training: bool) -> _Found:
        if self._desc is not None:
            self._desc.check_shapes({name: tensor.shape for name, tensor in zip(call.names, inputs, strict=True)})
        current = [entry for entry in reversed(self._entries) if entry.structure is self._structure]
        if outdated := [entry for entry in current if not entry.program.follow_state()]:
            self._keep([entry for entry in self._entries if entry not in outdated])
        situation = *situation, *[(tensor.dtype, tensor.dim()) for tensor in inputs]
        alike = [entry for entry in current if entry.situation == situation and entry not in outdated]
        if (found := self._reuse(alike, inputs)) is not None:
            return found
        guard = alike[0].guard if alike else None
        is_changed = guard is not None and not guard.holds() and not guard.review()
        changed_numbers, causes = (guard.changed_numbers(), guard.causes()) if guard and is_changed else ([], [])
        program = self._building.build(call, _on_cpu(inputs), training, changed_numbers)
        guard = None if program.subject.python.roots is None else StateGuard(program, self._tensors)
        is_checked = not must_check_export(self._options.debug.check_model_export)
        entry = _Entry(program, self._structure, situation, guard, is_checked)
        self._make_current(entry)
        self._offer_example(training, call, [tensor.clone() for tensor in _on_cpu(inputs)])
        self._usual |= dict(zip(call.names, map(describe, inputs), strict=True))
        self._building.count(causes)
        return entry, self._source.noise_shapes(program, inputs) or []

    def _reuse(self, entries: list[_Entry], inputs: Sequence[Tensor]) -> _Found | None:
        """Tries each of the guard's tests on all the entries, before it goes on to a dearer one."""
        fitting = []
        for entry in entries:
            if (noise_shapes := self._source.noise_shapes(entry.program, inputs)) is not None:
                if entry.holds():
                    return entry, noise_shapes
                fitting.append((entry, noise_shapes))
        for test in (StateGuard.review, functools.partial(self._is_excused, inputs=inputs)):
            for entry, noise_shapes in fitting:
                if entry.guard is not None and test(entry.guard):
                    return entry, noise_shapes
        return None

    def _is_excused(self, guard: StateGuard, inputs: Sequence[Tensor]) -> bool:
        if self.file is not None or not guard.is_worth_probing():  # a file does not run in PyTorch
            return False
        with self._weights.on_host(), self._weights.sparing_memory():
            unread = guard.unread(Probe(guard.program.subject, _on_cpu(inputs)))
        heap.trim()
        return unread and guard.review()

    def _check(
        self, entry: _Entry, inputs: Sequence[Tensor], noise_shapes: NoiseShapes, conditions: Conditions
    ) -> bool:
        """Raises ExportMismatchError. Returns False if a build with constants for the numbers has to decide."""
        program = entry.program
        run_pinned = functools.partial(program.run, inputs, noise_shapes, conditions._replace(stream=None))
        try:
            entry.is_checked = self._source.check(program, inputs, run_pinned)
        except ExportMismatchError:
            if not program.subject.python.varying:
                raise
            self._building.make_rigid(program.subject.python.varying)
            self._keep([other for other in self._entries if other is not entry])
            return False
        heap.trim()
        return True

    def _remember(self, key: tuple, found: _Found) -> None:
        if len(self._by_shapes) >= _MAX_SHAPES:
            self._by_shapes.clear()
        if found[0].program.capture.guards.follows_shapes:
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

    def _offer_example(self, training: bool, call: Call, inputs: Sequence[Tensor]) -> None:
        if self._example is None or training or not self._example[0]:
            self._example = training, call, inputs


def _on_cpu(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.cpu() for tensor in inputs]
