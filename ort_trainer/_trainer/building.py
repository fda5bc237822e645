"""Builds programs, and tells the user what a build cannot follow."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ort_trainer._errors import UnsupportedModelError
from ort_trainer._export.influence import Probe
from ort_trainer._export.rehearsal import describe
from ort_trainer._export.subject import Call, Subject, plain_autograd
from ort_trainer._live.places import Path, UnwritableError, listed
from ort_trainer._live.walk import Walk
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._runtime.session import SessionSettings
from ort_trainer._trainer import heap
from ort_trainer._trainer.file_source import FileSource
from ort_trainer._trainer.gradient_memory import GradientMemory
from ort_trainer._trainer.program import Program
from ort_trainer._trainer.sources import ModuleSource
from ort_trainer._trainer.weights import Weights
from ort_trainer._validation import warn

_logger = logging.getLogger("ort_trainer")

_SUSPICIOUS_BUILDS = 8


class Building:
    def __init__(
        self,
        source: ModuleSource | FileSource,
        weights: Weights,
        options: ORTTrainerOptions,
        settings: SessionSettings,
        gradient_memory: GradientMemory,
    ) -> None:
        self._source, self._weights, self._options, self._settings = source, weights, options, settings
        self._gradient_memory = gradient_memory
        self._varying: list[Path] = []  # the places whose numbers have changed, and are inputs since
        self._rigid: set[Path] = set()  # those with which the export has failed
        self._builds = 0
        self._named_records: set[str] = set()
        self._has_warned_of_mode = False

    def build(self, call: Call, inputs: Sequence[Tensor], training: bool, changed_numbers: Iterable[Path]) -> Program:
        """The inputs are on the CPU."""
        described = dict(zip(call.names, map(describe, inputs), strict=True))
        _logger.info("Building for %s on %s", "training" if training else "evaluation", described)
        with plain_autograd(), heap.rare_collections():
            program = self._with_most_numbers(call, inputs, training, changed_numbers)
            if training and not program.gradients:
                raise self._weights.nothing_trains()
            if training:
                _save_graphs(program, self._options.debug.graph_save_paths)
            self._warn_of_records(program.subject)
            _warn_of_cut_gradients(program.subject)
            self._warn_of_mode(program.subject, inputs)
        return program

    def make_rigid(self, paths: Iterable[Path]) -> None:
        """From now on, each value of these numbers gets a build of its own."""
        self._rigid.update(paths)
        self._varying = [path for path in self._varying if path not in self._rigid]

    def count(self, causes: Sequence[str]) -> None:
        """Call after each build, with the Python state whose change led to it."""
        self._builds += 1
        if self._builds != _SUSPICIOUS_BUILDS:
            return
        if causes:
            advice = f"The last build was for a new value of {listed(causes)}. If you can, hold that in a tensor."
        else:
            advice = "Each new size of an axis that the model fixes builds again. Pad such axes."
        warn(f"The model has been built {self._builds} times. {advice}")

    def _with_most_numbers(
        self, call: Call, inputs: Sequence[Tensor], training: bool, changed: Iterable[Path]
    ) -> Program:
        """A number that the export cannot take as an input stays a constant."""
        new = [path for path in changed if path not in self._rigid and path not in self._varying]
        attempts = list(dict.fromkeys([(*self._varying, *new), (*self._varying,), ()]))
        for varying in attempts[:-1]:
            try:
                program = self._program(call, inputs, training, varying)
                break
            except (UnsupportedModelError, UnwritableError) as error:
                _logger.info("The numbers that vary cannot all be inputs: %s", error)
        else:
            program, varying = self._program(call, inputs, training, ()), ()
        self._varying += [path for path in new if path in varying]
        self._rigid.update(path for path in new if path not in varying)
        return program

    def _program(self, call: Call, inputs: Sequence[Tensor], training: bool, varying: Sequence[Path]) -> Program:
        with self._weights.on_host():
            subject, captured = self._source.forward(call, inputs, training, varying)
        if subject.python.tape is not None and not subject.python.tape.follow_own():
            raise UnsupportedModelError("The forward does not compute the same from them twice.")
        if training and (path := self._options.debug.graph_save_paths.model_after_graph_transforms_path):
            ir.save(captured.model, path)
        return Program(subject, captured, self._settings, self._gradient_memory)

    def _warn_of_records(self, subject: Subject) -> None:
        if records := [name for name in subject.python.records if name not in self._named_records]:
            self._named_records.update(records)
            warn(
                f"Steps do not run the model's Python, so {listed(records)} will record nothing from them. "
                "To see a value in each step, return it from the forward or keep it in a buffer."
            )

    def _warn_of_mode(self, subject: Subject, inputs: Sequence[Tensor]) -> None:
        is_switched = subject.training and not subject.keep_eval_mode and subject.inventory.is_wholly_in_eval()
        if not is_switched or self._has_warned_of_mode or isinstance(self._source, FileSource):
            return
        with self._weights.on_host(), self._weights.sparing_memory():
            if Probe(subject, inputs).is_same_in_eval_mode():
                return
        self._has_warned_of_mode = True
        warn(
            "The model is in eval() mode, but train_step runs it as after model.train(), and that changes what it "
            "computes. Call model.train() first, or set the option utils.keep_eval_mode to train in eval() mode."
        )


def _warn_of_cut_gradients(subject: Subject) -> None:
    computed = {id(tensor) for tensor in subject.state.values() if tensor.grad_fn is not None}
    if computed and subject.training and subject.python.roots is not None:
        places = Walk(subject.python.roots, subject.python.reads).places.values()
        names = [name for name in subject.inventory.tensors if id(subject.state[name]) in computed]
        described = [*map(repr, names), *(place.describe() for place in places if id(place.value) in computed)]
        warn(
            f"No gradient flows back through {listed(described) or 'a tensor'}, which was computed outside the step. "
            "To train what computed it, make that a part of the model; otherwise detach it."
        )


def _save_graphs(program: Program, paths: Any) -> None:
    if paths.model_with_gradient_graph_path:
        ir.save(program.graph.model, paths.model_with_gradient_graph_path)
    for path in (paths.model_with_training_graph_path, paths.model_with_training_graph_after_optimization_path):
        if path:
            ir.save(program.lowered()[0], path)
