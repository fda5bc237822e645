"""Finds the program that is right for a batch, and builds one when there is none."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn

from ort_trainer._export.capture import Capture
from ort_trainer._export.rehearsal import describe
from ort_trainer._export.subject import Call, Subject, plain_autograd
from ort_trainer._import.file import FileModule
from ort_trainer._model_desc import ModelDesc
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._runtime.session import SessionSettings
from ort_trainer._torch_releases import must_check_export
from ort_trainer._trainer import heap
from ort_trainer._trainer.file_source import FileSource
from ort_trainer._trainer.gradient_memory import GradientMemory
from ort_trainer._trainer.program import Conditions, NoiseShapes, Outcome, Program, RunError
from ort_trainer._trainer.sources import ModuleSource
from ort_trainer._trainer.weights import Weights
from ort_trainer._validation import warn

_logger = logging.getLogger("ort_trainer")

# A program is a graph, and cheap to keep. Its session holds a batch's activations.
_MAX_PROGRAMS, _MAX_SESSIONS, _MAX_SHAPES = 32, 4, 4096
_SUSPICIOUS_BUILDS = 8


@dataclass
class _Entry:
    program: Program
    situation: tuple  # all that it was captured for, except sizes
    is_checked: bool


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
        self._desc, self._weights, self._options, self._settings = desc, weights, options, settings
        self._inventory = weights.inventory
        self._entries: list[_Entry] = []  # the last one used comes last
        self._by_shapes: dict[tuple, tuple[_Entry, NoiseShapes]] = {}
        self.gradient_memory = GradientMemory()
        self._usual: dict[str, str] = {}
        self.file = FileSource(model, loss_fn, desc, weights) if isinstance(model, FileModule) else None
        self._source = self.file or ModuleSource(model, loss_fn, desc, weights, self._usual)
        self._builds = 0
        # The batch of the latest build for training, or else for evaluation.
        self.example: tuple[bool, Call, list[Tensor]] | None = None

    def clear(self) -> None:
        self._entries.clear()
        self._by_shapes.clear()

    def run(
        self, call: Call, inputs: Sequence[Tensor], training: bool, conditions: Conditions
    ) -> tuple[Program, Outcome]:
        weights = self._weights
        if weights.inventory is not self._inventory:
            self._inventory = weights.inventory
            self.clear()
        situation = (call, weights.trainable, self._inventory.modes()) if training else (call,)
        key = situation, *[(tensor.dtype, tensor.shape) for tensor in inputs]
        found = self._by_shapes.get(key)
        if found is None or not found[0].program.follow_state():
            found = self._find(situation, call, inputs, training)
            if len(self._by_shapes) >= _MAX_SHAPES:
                self._by_shapes.clear()
            if found[0].program.capture.guards.follows_shapes:
                self._by_shapes[key] = found
        entry, noise_shapes = found
        if entry is not self._entries[-1]:
            self._make_current(entry)
        program = entry.program
        try:
            if not entry.is_checked:
                run_pinned = functools.partial(program.run, inputs, noise_shapes, conditions._replace(stream=None))
                entry.is_checked = self._source.check(program, inputs, run_pinned)
                heap.trim()
            return program, program.run(inputs, noise_shapes, conditions)
        except RunError as error:
            with weights.on_host():
                raise self._source.explain(program, _on_cpu(inputs), error) from error

    def subject_for(self, call: Call, inputs: Sequence[Tensor], training: bool) -> Subject:
        """Raises InputError if PyTorch cannot run the batch."""
        with self._weights.on_host():
            return self._source.subject_for(call, _on_cpu(inputs), training)

    def forward(self, call: Call, inputs: Sequence[Tensor], training: bool) -> tuple[Subject, Capture]:
        """A new forward graph, of a module or a file alike."""
        with plain_autograd(), self._weights.on_host():
            return self._source.forward(call, _on_cpu(inputs), training)

    def _find(
        self, situation: tuple, call: Call, inputs: Sequence[Tensor], training: bool
    ) -> tuple[_Entry, NoiseShapes]:
        shapes = [tensor.shape for tensor in inputs]
        if self._desc is not None:
            self._desc.check_shapes(dict(zip(call.names, shapes, strict=True)))
        if not all(entry.program.follow_state() for entry in self._entries):
            self.clear()
        situation = *situation, *[(tensor.dtype, tensor.dim()) for tensor in inputs]
        for entry in reversed(self._entries):
            if entry.situation == situation and (noise := self._source.noise_shapes(entry.program, inputs)) is not None:
                return entry, noise
        with plain_autograd(), heap.rare_collections():
            program = self._build(call, inputs, training)
        self._entries.append(_Entry(program, situation, not must_check_export(self._options.debug.check_model_export)))
        self._make_current(self._entries[-1])
        return self._entries[-1], self._source.noise_shapes(program, inputs) or []

    def _make_current(self, entry: _Entry) -> None:
        self._entries = [other for other in self._entries if other is not entry] + [entry]
        for old in self._entries[:-_MAX_SESSIONS]:
            old.program.release()
        if len(self._entries) > _MAX_PROGRAMS:
            del self._entries[0]
            self._by_shapes.clear()

    def _build(self, call: Call, inputs: Sequence[Tensor], training: bool) -> Program:
        described = dict(zip(call.names, map(describe, inputs), strict=True))
        _logger.info("Building for %s on %s", "training" if training else "evaluation", described)
        subject, captured = self.forward(call, inputs, training)
        paths = self._options.debug.graph_save_paths
        if training and paths.model_after_graph_transforms_path:
            ir.save(captured.model, paths.model_after_graph_transforms_path)
        program = Program(subject, captured, self._settings, self.gradient_memory)
        if training:
            if not program.gradients:
                raise self._weights.nothing_trains()
            _save_graphs(program, paths)
        if self.example is None or training or not self.example[0]:
            self.example = training, call, [tensor.clone() for tensor in _on_cpu(inputs)]
        self._usual |= described
        self._builds += 1
        if self._builds == _SUSPICIOUS_BUILDS:
            warn(
                f"The model has been built {self._builds} times. Each new value of a non-tensor argument builds again, "
                "as does each new size of an axis that the model fixes. Pass numbers as tensors, and pad such axes.",
            )
        return program


def _on_cpu(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.cpu() for tensor in inputs]


def _save_graphs(program: Program, paths: Any) -> None:
    if paths.model_with_gradient_graph_path:
        ir.save(program.graph.model, paths.model_with_gradient_graph_path)
    for path in (paths.model_with_training_graph_path, paths.model_with_training_graph_after_optimization_path):
        if path:
            ir.save(program.lowered()[0], path)
