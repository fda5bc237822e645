"""Where forward graphs come from, and what they are checked against, for ONNX files."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._convert.dropout import drive_dropouts, remove_dropouts
from ort_trainer._errors import ConfigError, ExportMismatchError, InputError, UnsupportedModelError
from ort_trainer._export.capture import Capture, capture
from ort_trainer._export.subject import Call, Subject, plain_autograd
from ort_trainer._graph import passes
from ort_trainer._graph.builder import Builder
from ort_trainer._import import named_losses, standalone
from ort_trainer._import.batch_size import fit_batch_size
from ort_trainer._import.dependence import upstream
from ort_trainer._import.draft import Draft, bad_batch, is_about_indices
from ort_trainer._import.file import STATE, FileModule, batch_inputs
from ort_trainer._import.forms import to_usual_forms
from ort_trainer._import.fusions import fuse_layers
from ort_trainer._import.guards import FileGuards
from ort_trainer._import.head import Head, attach
from ort_trainer._import.interface import Interface, misfit, other_batch_size
from ort_trainer._import.modes import apply_mode
from ort_trainer._import.outputs import Outputs
from ort_trainer._lowering import portable
from ort_trainer._model_desc import ModelDesc
from ort_trainer._nesting import Container
from ort_trainer._runtime.session import SessionSettings
from ort_trainer._torch_compat import own_parameters
from ort_trainer._trainer.check import check_against_pytorch
from ort_trainer._trainer.gradient_memory import GradientMemory
from ort_trainer._trainer.program import Conditions, NoiseShapes, Outcome, Program, RunError
from ort_trainer._trainer.snapshot import as_array
from ort_trainer._trainer.weights import Weights

_logger = logging.getLogger("ort_trainer")

# As a share of an output's norm: our kernels and the runtime's differ in rounding only.
_TOLERANCE = 1e-3


class FileSource:
    def __init__(self, module: FileModule, loss_fn: Any, desc: ModelDesc | None, weights: Weights) -> None:
        self._module, self._loss_fn, self._desc, self._weights = module, loss_fn, desc, weights
        self._interface = Interface(module.model, loss_fn, desc)
        if own_parameters(module) and weights.optimizer.weights.keys().isdisjoint(own_parameters(module)):
            raise ConfigError(
                "An ONNX model has no parameters to make a torch.optim optimizer from. "
                "Pass a config from ort_trainer.optim, such as optim.AdamConfig(lr=1e-3)."
            )
        self._interface.mention_probabilities(loss_fn)
        _logger.info("%s", self.plan())

    def plan(self, limit: int | None = None) -> str:
        """Says what will train, with at most `limit` names on a line."""
        module, interface, tensors = self._module, self._interface, self._weights.tensors
        values = ir.convenience.create_value_mapping(module.model.graph)
        read = {value.name for value in upstream(values[name] for name in interface.scored or interface.returned)}
        weights = [name for name in own_parameters(module) if f"{STATE}{name}" in read]
        trained = [name for name in weights if name in self._weights.trainable]
        size = sum(tensors[name].numel() for name in trained)
        groups = {
            f"Training {len(trained)} weights ({size:,} numbers) of {module.title}": trained,
            "Frozen": [name for name in weights if name not in trained],
            "Not reaching the loss": [name for name in own_parameters(module) if name not in weights],
            "Running statistics": module.statistics,
        }
        return "\n".join(
            f"{title}: {', '.join(names[:limit])}"
            + (f" and {len(names) - limit} more" if limit and names[limit:] else "")
            for title, names in groups.items()
            if names
        )

    def subject_for(self, call: Call, inputs: Sequence[Tensor], training: bool) -> Subject:
        """It describes the state and the batch, but cannot run in PyTorch."""
        weights = self._weights
        weights.check_kinds()
        trainable = weights.trainable if training else frozenset()
        return Subject(
            self._module, self._loss_fn, self._desc, weights.inventory, call, training, weights.tensors, trainable
        )

    def forward(self, call: Call, inputs: Sequence[Tensor], training: bool) -> tuple[Subject, Capture]:
        subject, count = self.subject_for(call, inputs, training), len(self._interface.inputs)
        draft = self._draft(inputs[:count], training)
        head, captured, loss_index = self._head(call, draft), None, None
        if head is not None:
            examples = _examples(head, draft.examples, inputs[count:])
            head_subject = head.subject(examples, subject)
            subject, captured = (
                replace(subject, state=subject.state | head_subject.state),
                capture(head_subject, examples),
            )
            loss_index = 0 if self._desc is None else self._desc.loss_index
        elif self._loss_fn is None:
            with contextlib.suppress(*[] if training else [ConfigError]):  # evaluation needs no loss
                loss_index = self._interface.own_loss(draft.examples)
        guards = FileGuards(draft, count, head, None if captured is None else captured.guards)
        guards.returned = [*self._interface.returned]
        if head is not None and loss_index is not None:
            guards.returned.insert(loss_index, None)
        elif not guards.returned:
            guards.returned = [*self._interface.outputs]
        written = self._finish(draft, guards, captured, training)
        total = len(guards.returned)
        places = {name: index for index, name in enumerate(guards.returned) if name is not None}
        places |= {} if loss_index is None else {"loss": loss_index}
        kind: Any = functools.partial(Outputs, places=places)
        layout = None if total == 1 else Container(kind, None, (None,) * total)
        return subject, Capture(draft.model, guards, layout, total, [], loss_index if training else None, written)

    def noise_shapes(self, program: Program, inputs: Sequence[Tensor]) -> NoiseShapes | None:
        """None if the program is not right for this batch."""
        guards = _guards_of(program)
        other_batch_size(self._module.model.graph, inputs[: guards.input_count])
        guards.observe(inputs)
        return program.noise_shapes([tensor.shape for tensor in inputs])

    def check(self, program: Program, inputs: Sequence[Tensor], run_pinned: Callable[[], Outcome]) -> bool:
        """The outputs against the file in the runtime's own kernels, and a user's loss_fn against PyTorch."""
        guards = _guards_of(program)
        _, expected = guards.draft.run(inputs[: guards.input_count])
        if not program.graph.noise and not program.capture.written:
            for name, actual in zip(guards.returned, run_pinned().outputs, strict=True):
                if name is not None and not _are_close(actual.cpu(), expected[name]):
                    raise ExportMismatchError(
                        f"The output {name!r} differs from what ONNX Runtime computes for the file. Nothing was "
                        "trained. If you accept the difference, set the option debug.check_model_export to False."
                    )
        if guards.head is None or not program.subject.training or named_losses.is_named(self._loss_fn):
            return True
        labels = [tensor.cpu() for tensor in inputs[guards.input_count :]]
        on_cpu = SessionSettings(program.settings.threads, program.settings.native, program.settings.contrib)
        with plain_autograd(), self._weights.on_host():
            subject = guards.head.subject_to_check(_examples(guards.head, expected, labels), program.subject)
            alone = Program(subject, capture(subject, labels), on_cpu, GradientMemory())
            shapes = alone.noise_shapes([tensor.shape for tensor in labels]) or []
            return check_against_pytorch(alone, labels, lambda: alone.run(labels, shapes, Conditions(None)))

    def explain(self, program: Program, inputs: Sequence[Tensor], error: RunError) -> Exception:
        guards = _guards_of(program)
        try:
            _, outputs = guards.draft.run(inputs[: guards.input_count])
            if guards.head is not None:
                with plain_autograd():
                    guards.head.subject(_examples(guards.head, outputs, inputs[guards.input_count :]), program.subject)
        except InputError as diagnosis:
            return diagnosis
        if is_about_indices(error):
            return bad_batch(self._module.model.graph, inputs, re.sub(r"Name:'.*?'", "", str(error)))
        return UnsupportedModelError(f"The training graph failed on a batch that the file can run: {error}")

    def output_names(self, call: Call) -> list[str]:
        """Of what a step returns."""
        if self._loss_fn is not None and len(call.names) == len(self._interface.inputs):
            return self._interface.returned or self._interface.outputs
        if self._desc is not None:
            return [output.name for output in self._desc.outputs]
        return ["loss"] * (self._loss_fn is not None) + self._interface.returned

    def plain_model(self) -> ir.Model:
        """The file with the current weights. Its dropout is on if the input `training_mode` is true."""
        model = self._module.model.clone()
        drive_dropouts(model)
        return self._filled(model)

    def trainable_model(self, call: Call, inputs: Sequence[Tensor]) -> ir.Model:
        """The file with the current weights, the loss, and notes on what trains."""
        count, model = len(self._interface.inputs), self._module.model.clone()
        drive_dropouts(model)
        with plain_autograd(), self._weights.on_host():
            subject = self.subject_for(call, inputs, training=True)
            if len(inputs) > count:
                draft = self._draft(inputs[:count], training=False)
                head = self._head(call, draft)
                assert head is not None
                examples = _examples(head, draft.examples, inputs[count:])
                subject = head.subject(examples, subject)
                name = "loss" if self._desc is None else self._desc.outputs[self._desc.loss_index].name
                standalone.add_loss(model, capture(subject, examples), head.outputs, name, call.names[count:])
            elif self._desc is not None and self._loss_fn is None:
                model.metadata_props[portable.LOSS] = self._desc.outputs[self._desc.loss_index].name
        return self._filled(model, subject)

    def inference_model(self) -> ir.Model:
        """The file with the current weights, and without dropout, label or loss."""
        model = self._module.model.clone()
        remove_dropouts(model)
        if self._loss_fn is None:
            described = [] if self._desc is None else [self._desc.outputs[self._desc.loss_index].name]
            standalone.remove_losses(model, described)
        return self._filled(model)

    def _filled(self, model: ir.Model, trained: Subject | None = None) -> ir.Model:
        tensors = self._weights.tensors | ({} if trained is None else trained.state)
        arrays = {name: as_array(tensors[name].cpu()) for name in portable.inputs_under(model, STATE)}
        return standalone.fill_in(model, arrays, None if trained is None else self._weights.trainable)

    def _draft(self, inputs: Sequence[Tensor], training: bool) -> Draft:
        module, state, interface = self._module, self._weights.tensors, self._interface
        if not fit_batch_size(module, inputs, state):
            index = other_batch_size(module.model.graph, inputs)[0]
            remark = " That batch size is built into its graph. Keep to it, or export with a dynamic batch axis."
            raise misfit(batch_inputs(module.model.graph)[index], inputs[index], remark)
        wanted = list(dict.fromkeys([*(interface.returned or interface.outputs), *interface.scored]))
        return Draft(module.model, wanted, inputs, state, module.statistics, training)

    def _head(self, call: Call, draft: Draft) -> Head | None:
        assert isinstance(call.layout, Container)
        (_, keywords, *label), loss_fn, scored = call.layout.children, self._loss_fn, self._interface.scored
        if not label:
            return None
        if named_losses.is_named(loss_fn):  # the number of classes is fixed, and a length is not
            dims = draft.dims_of(scored[0])
            classes_last = len(dims) > 2 and not isinstance(dims[1], int) and isinstance(dims[-1], int)
            loss_fn = named_losses.adapted(loss_fn, classes_last=classes_last)
        layout = call.layout._replace(children=(Container(tuple, None, ()), keywords, *label))
        return Head(loss_fn, scored, Call(layout, call.names[len(self._interface.inputs) :]))

    def _finish(self, draft: Draft, guards: FileGuards, head: Capture | None, training: bool) -> list[str]:
        """Makes the draft's model a forward graph. Returns the names of the state that it writes."""
        model, graph = draft.model, draft.model.graph
        written = apply_mode(model, self._module.statistics, training)
        passes.simplify(model)
        to_usual_forms(model)
        fuse_layers(model)
        count = len(draft.wanted)
        values: dict[str | None, ir.Value] = dict(zip(draft.wanted, graph.outputs, strict=False))
        conditions = graph.outputs[count : count + len(draft.conditions)]
        if head is not None:
            values[None], labels = attach(graph, head, [values[name] for name in self._interface.scored])
            for index, label in enumerate(labels, guards.input_count):
                label.name = f"input/{index}"
            written += head.written
        op, statistics = Builder(graph), graph.outputs[count + len(conditions) :]
        graph.outputs.clear()
        for index, name in enumerate(guards.returned):
            op.output(f"output/{index}", values[name])
        standalone.enforce_branches(graph, conditions, [taken for _, taken in draft.conditions])
        graph.outputs.extend(statistics)
        passes.prune(model)
        guards.adopt_conditions(graph)
        return written


def _guards_of(program: Program) -> FileGuards:
    assert isinstance(program.capture.guards, FileGuards)
    return program.capture.guards


def _examples(head: Head, outputs: dict[str, Tensor], labels: Sequence[Tensor]) -> list[Tensor]:
    """The outputs carry a gradient, so that the export sees where loss_fn stops it."""
    scored = [outputs[name].clone() for name in head.outputs]
    return [*(value.requires_grad_(value.is_floating_point()) for value in scored), *labels]


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point():  # rounding may tip an ArgMax
        return actual.shape == expected.shape
    actual, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool(torch.dist(actual, expected) <= _TOLERANCE * expected.norm() + 1e-5 * expected.numel() ** 0.5)
