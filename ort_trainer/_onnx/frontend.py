"""Where forward graphs come from, and what they are checked against, for ONNX files."""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._base.errors import ConfigError, InputError, UnsupportedModelError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.nesting import Container
from ort_trainer._base.validation import warn
from ort_trainer._compile.fusions.layers import fuse_layers
from ort_trainer._convert.dropout import drive_dropouts, remove_dropouts
from ort_trainer._deploy import portable
from ort_trainer._engine.frontend import Batch
from ort_trainer._engine.weights import Weights
from ort_trainer._graph import passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.sizes import Sizes
from ort_trainer._graph.target import Target
from ort_trainer._onnx import standalone
from ort_trainer._onnx.batch_size import BuiltInSizeError, fit_batch_size
from ort_trainer._onnx.check import check_gradients, check_outputs
from ort_trainer._onnx.dependence import upstream
from ort_trainer._onnx.file import FileModule, batch_inputs, state_inputs, state_name
from ort_trainer._onnx.forms import to_usual_forms
from ort_trainer._onnx.guards import FileGuards
from ort_trainer._onnx.interface import Interface, misfit, other_batch_size
from ort_trainer._onnx.modes import apply_mode
from ort_trainer._onnx.named_losses import NamedLoss, is_named
from ort_trainer._onnx.outputs import Outputs
from ort_trainer._onnx.reference import Reference
from ort_trainer._onnx.scores import feature_axis
from ort_trainer._onnx.shape_probe import ProbeError
from ort_trainer._onnx.specialized_graph import SpecializedGraph, bad_batch, is_about_indices
from ort_trainer._runtime.device import CpuDevice, Device
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Conditions, Outcome, Program, RunError
from ort_trainer._torch.capture.export import capture
from ort_trainer._torch.capture.functional_model import Call, FunctionalModel, PythonState, plain_autograd
from ort_trainer._torch.check import check_against_pytorch
from ort_trainer._torch.compat import own_parameters
from ort_trainer._torch.frontend import ModuleCapture, ModuleFrontend, cpu_tensors
from ort_trainer._torch.loss_graph import LossGraph, attach
from ort_trainer._torch.tensors import as_array, as_ref, as_tensor
from ort_trainer._torch.watch.bound_state import BoundState
from ort_trainer._torch.watch.places import Path

_logger = logging.getLogger("ort_trainer")


class FileFrontend(ModuleFrontend):
    def __init__(
        self,
        module: FileModule,
        loss_fn: Any,
        desc: ModelDesc | None,
        weights: Weights,
        device: Device,
        keeps_eval_mode: Callable[[], bool],
    ) -> None:
        super().__init__(module, loss_fn, desc, weights, device, keeps_eval_mode)
        self._module, self._weights = module, weights
        self._interface = Interface(module.model, loss_fn, desc)
        if own_parameters(module) and weights.optimizer.group_of.keys().isdisjoint(own_parameters(module)):
            raise ConfigError(
                "An ONNX model has no parameters to make a torch.optim optimizer from. "
                "Pass a config from ort_trainer.optim, such as optim.AdamConfig(lr=1e-3)."
            )
        self._interface.mention_probabilities()
        self._classes = self._interface.classes()
        numbered = [name for name in self._classes if isinstance(name, int)]
        self._named_loss = NamedLoss(loss_fn, numbered) if is_named(loss_fn) else None
        if tables := [name for name in module.likely_tables if name in weights.trainable]:
            warn(
                f"{tables} will train, but look like fixed tables, such as an input's mean or sinusoidal positions. "
                "To keep them, name them in the option utils.frozen_weights, or with --freeze."
            )
        _logger.info("%s", self.plan())

    def plan(self, limit: int | None = None) -> str:
        """Says what will train, with at most `limit` names on a line."""
        module, interface, tensors = self._module, self._interface, self._weights.tensors
        values = ir.convenience.create_value_mapping(module.model.graph)
        read = {
            state_name(value) for value in upstream(values[name] for name in interface.scored or interface.returned)
        }
        weights = [name for name in own_parameters(module) if name in read]
        trained = [name for name in weights if name in self._weights.trainable]
        size = sum(tensors[name].numel() for name in trained)
        groups = {
            f"Training {len(trained)} weights ({size:,} numbers) of {module.title}": trained,
            "Frozen": [name for name in weights if name not in trained],
            "Not reaching the loss": [name for name in own_parameters(module) if name not in weights],
            "Running statistics": module.statistics,
            "The loss takes the output": interface.scored if self._named_loss and interface.outputs[1:] else [],
            "Its columns are the classes": list(map(repr, self._classes)),
        }
        return "\n".join(
            f"{title}: {', '.join(names[:limit])}"
            + (f" and {len(names) - limit} more" if limit and names[limit:] else "")
            for title, names in groups.items()
            if names
        )

    def functional_for(self, call: Call, inputs: Sequence[Tensor], training: bool) -> FunctionalModel:
        """It describes the state and the batch, but cannot run in PyTorch."""
        weights = self._weights
        weights.check_kinds()
        trainable = weights.trainable if training else frozenset()
        return FunctionalModel(
            self._module, self._loss_fn, self._desc, weights.module_state, call, training, weights.tensors, trainable
        )

    def forward(
        self, call: Call, inputs: Sequence[Tensor], training: bool, varying: Sequence[Path] = ()
    ) -> tuple[FunctionalModel, ForwardGraph]:
        with plain_autograd(), self._weights.on_host():
            return self._forward(call, inputs, training, varying)[:2]

    def _capture(self, batch: Batch, training: bool, varying: Sequence[Path]) -> ModuleCapture:
        with plain_autograd(), self._weights.on_host():
            return FileCapture(self, *self._forward(batch.call, cpu_tensors(batch), training, varying))

    def _forward(
        self, call: Call, inputs: Sequence[Tensor], training: bool, varying: Sequence[Path]
    ) -> tuple[FunctionalModel, ForwardGraph, FileGuards]:
        """The numbers in the `varying` places, which loss_fn reads, become inputs of the graph."""
        functional, count = self.functional_for(call, inputs, training), len(self._interface.inputs)
        draft = self._draft(inputs[:count], training)
        head, captured, loss_index = self._head(call, draft, inputs[count:]), None, None
        if head is not None:
            examples = _examples(head, draft.examples, inputs[count:])
            loss_functional = head.functional(examples, replace(functional, python=PythonState([*varying])))
            functional, captured = (
                replace(functional, state=functional.state | loss_functional.state, python=loss_functional.python),
                capture(loss_functional, examples),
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
        graph = ForwardGraph(
            model=draft.model,
            guards=guards.for_graph(draft.model.graph),
            output_count=total,
            written=tuple(written),
            loss_index=loss_index if training else None,
            trainable=functional.trainable,
            parameters=frozenset(functional.module_state.parameters),
            layout=layout,
            varying_numbers=None if captured is None else captured.varying_numbers,
        )
        return functional, graph, guards

    def check(
        self,
        functional: FunctionalModel,
        graph: ForwardGraph,
        guards: FileGuards,
        inputs: Sequence[Tensor],
        run_pinned: Callable[[], Outcome],
    ) -> bool:
        """Outputs and gradients against the file in the runtime's own kernels, and a user's loss_fn against PyTorch.

        Raises ExportMismatchError. Returns False if this batch proves nothing.
        """
        outcome = run_pinned()
        given = inputs[: guards.input_count]
        statistics = self._module.statistics if functional.training else []
        try:
            reference = Reference(guards.draft, given, self._weights.tensors, statistics, functional.trainable)
        except ProbeError as error:
            raise bad_batch(self._module.model.graph, given, error) from error
        outputs = zip(guards.returned, map(as_tensor, outcome.outputs), strict=True)
        check_outputs(reference, {name: output.cpu() for name, output in outputs if name is not None})
        if not functional.training:
            return True
        labels = [tensor.cpu() for tensor in inputs[guards.input_count :]]
        cotangents = self._cotangents(functional, graph, guards, reference.outputs, labels)
        if cotangents is None or not math.isfinite(outcome.gradient_norm):
            return False
        check_gradients(reference, cotangents, {name: as_tensor(x) for name, x in outcome.gradients.items()})
        return True

    def _cotangents(
        self,
        functional: FunctionalModel,
        graph: ForwardGraph,
        guards: FileGuards,
        outputs: dict[str, Tensor],
        labels: Sequence[Tensor],
    ) -> dict[str, Tensor] | None:
        """The gradients of the loss by the file's outputs, as PyTorch has them. None if they are not finite."""
        if guards.head is None:
            loss = str(guards.returned[graph.loss_index or 0])
            return {loss: torch.ones_like(outputs[loss])}
        with plain_autograd(), self._weights.on_host():
            examples = _examples(guards.head, outputs, labels)
            if self._named_loss is not None:
                (gradient,) = torch.autograd.grad(guards.head.loss_fn(*examples), examples[0])
                return {guards.head.outputs[0]: gradient}
            target = self.device.target
            cpu = CpuDevice(Target(threads=target.threads, native=target.native, contrib=target.contrib))
            alone = guards.head.functional_to_check(examples, functional)
            forward = capture(alone, labels)
            program = Program(forward, BoundState(alone).refs, cpu, GradientMemory(cpu))
            shapes = program.noise_shapes(forward.guards.admit([tensor.shape for tensor in labels]) or {})
            run = functools.partial(program.run, list(map(as_ref, labels)), shapes, Conditions(None))
            if not check_against_pytorch(alone, forward, labels, run, cpu):
                return None
            gradients = program.gradients
            return {name: as_tensor(gradients[name]) for name in guards.head.outputs if name in gradients}

    def explain(
        self, functional: FunctionalModel, guards: FileGuards, inputs: Sequence[Tensor], error: RunError
    ) -> Exception:
        try:
            _, outputs = guards.draft.run(inputs[: guards.input_count])
            if guards.head is not None:
                if self._named_loss is not None:
                    self._named_loss.check(outputs[guards.head.outputs[0]], inputs[-1])
                with plain_autograd():
                    guards.head.functional(_examples(guards.head, outputs, inputs[guards.input_count :]), functional)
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
            functional = self.functional_for(call, inputs, training=True)
            if len(inputs) > count:
                draft = self._draft(inputs[:count], training=False)
                head = self._head(call, draft, inputs[count:])
                assert head is not None
                examples = _examples(head, draft.examples, inputs[count:])
                functional = head.functional(examples, functional)
                name = "loss" if self._desc is None else self._desc.outputs[self._desc.loss_index].name
                standalone.add_loss(model, capture(functional, examples), head.outputs, name, call.names[count:])
            elif self._desc is not None and self._loss_fn is None:
                model.metadata_props[portable.LOSS] = self._desc.outputs[self._desc.loss_index].name
        return self._filled(model, functional)

    def inference_model(self) -> ir.Model:
        """The file with the current weights, and without dropout, label or loss."""
        model = self._module.model.clone()
        remove_dropouts(model)
        if self._loss_fn is None:
            described = [] if self._desc is None else [self._desc.outputs[self._desc.loss_index].name]
            standalone.remove_losses(model, described)
        return self._filled(model)

    def _filled(self, model: ir.Model, trained: FunctionalModel | None = None) -> ir.Model:
        tensors = self._weights.tensors | ({} if trained is None else trained.state)
        arrays = {name: as_array(tensors[name].cpu()) for name in state_inputs(model.graph)}
        return standalone.fill_in(model, arrays, None if trained is None else self._weights.trainable)

    def _draft(self, inputs: Sequence[Tensor], training: bool) -> SpecializedGraph:
        module, state, interface = self._module, self._weights.tensors, self._interface
        try:
            fit_batch_size(module, inputs, state)
        except BuiltInSizeError as reason:
            index = other_batch_size(module.model.graph, inputs)[0]
            remark = f" {reason}. Keep to that size, or export with a dynamic batch axis."
            raise misfit(batch_inputs(module.model.graph)[index], inputs[index], remark) from None
        wanted = list(dict.fromkeys([*(interface.returned or interface.outputs), *interface.scored]))
        return SpecializedGraph(module.model, wanted, inputs, state, module.statistics, training)

    def _head(self, call: Call, draft: SpecializedGraph, labels: Sequence[Tensor]) -> LossGraph | None:
        assert isinstance(call.layout, Container)
        (_, keywords, *label), loss_fn, scored = call.layout.children, self._loss_fn, self._interface.scored
        if not label:
            return None
        if self._named_loss is not None:
            output = draft.examples[scored[0]]
            self._interface.mention_probabilities(output)
            features = feature_axis(draft.value_of(scored[0]))
            loss_fn = self._named_loss.fitted(output, labels[0], draft.dims_of(scored[0]), features)
        layout = call.layout._replace(children=(Container(tuple, None, ()), keywords, *label))
        return LossGraph(loss_fn, scored, Call(layout, call.names[len(self._interface.inputs) :]))

    def _finish(
        self, draft: SpecializedGraph, guards: FileGuards, head: ForwardGraph | None, training: bool
    ) -> list[str]:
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
        return written


class FileCapture(ModuleCapture):
    def __init__(
        self, frontend: FileFrontend, functional: FunctionalModel, graph: ForwardGraph, guards: FileGuards
    ) -> None:
        super().__init__(frontend, functional, graph)
        self._file, self._guards = frontend, guards
        self.follows_shapes = guards.draft.follows_shapes

    def sizes_for(self, batch: Batch) -> Sizes | None:
        inputs = cpu_tensors(batch)
        other_batch_size(self._file._module.model.graph, inputs[: self._guards.input_count])
        return self._guards.sizes_for(inputs)

    def is_unaffected(self, batch: Batch) -> bool:
        return False  # a file does not run in PyTorch

    def explain(self, batch: Batch, error: RunError) -> Exception:
        with self._file.weights.on_host():
            return self._file.explain(self._bound.functional, self._guards, cpu_tensors(batch), error)

    def _agrees(self, batch: Batch, run_pinned: Callable[[], Outcome]) -> bool:
        return self._file.check(self._bound.functional, self.graph, self._guards, cpu_tensors(batch), run_pinned)

    def _warn_of_mode(self, inputs: Sequence[Tensor]) -> None:
        pass


def _examples(head: LossGraph, outputs: dict[str, Tensor], labels: Sequence[Tensor]) -> list[Tensor]:
    """The outputs carry a gradient, so that the export sees where loss_fn stops it."""
    scored = [outputs[name].clone() for name in head.outputs]
    return [*(value.requires_grad_(value.is_floating_point()) for value in scored), *labels]
