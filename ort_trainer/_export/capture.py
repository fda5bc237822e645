"""Exports a rehearsed subject to a forward graph in which all state is an input.

Graph inputs are `state/<name>` and `input/<index>`. Outputs are `output/<index>`, then `next/<name>` for each buffer
that the forward changes.
"""

import functools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript.version_converter
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ort_trainer._errors import ORTTrainerError, UnsupportedModelError
from ort_trainer._export import decompositions, translations
from ort_trainer._export.custom_functions import traced_backward_passes
from ort_trainer._export.guards import LIBRARY_FOLDERS, ShapeGuards
from ort_trainer._export.python_trace import global_hooks, traced_forward, traced_state
from ort_trainer._export.semantics import TrainingSemantics, traceable_momentum
from ort_trainer._export.subject import Subject, plain_autograd
from ort_trainer._export.torch_internals import Translator, exporting
from ort_trainer._graph import IR_VERSION, OPSET, passes, produced_by
from ort_trainer._graph.builder import Builder
from ort_trainer._nesting import Layout
from ort_trainer._torch_compat import GuardOnDataDependentSymNode


@dataclass
class Capture:
    model: ir.Model
    guards: ShapeGuards
    layout: Layout  # of what a step returns
    output_count: int
    numbers: list[int]  # the outputs that the model returns as Python numbers
    loss_index: int | None
    written: list[str]


def capture(subject: Subject, inputs: Sequence[Tensor], *, batch_statistics: bool = True) -> Capture:
    """With `batch_statistics` off, normalization layers use their running statistics even in training mode."""
    _keep_autograd_usable_after_a_fork()
    failures = []
    # From the most general graph to the least: all sizes may change, all but those of 1, the first axis only, none.
    for dynamic_axes, size_one_is_dynamic in ((None, True), (None, False), (1, False), (0, False)):
        function = _Function(subject, batch_statistics)
        try:
            with plain_autograd(), traced_state(subject) as hooks, exporting(size_one_is_dynamic=size_one_is_dynamic):
                function.notes.global_hooks = hooks
                return _capture(function, inputs, dynamic_axes)
        except ORTTrainerError:
            raise
        except Exception as error:
            passes.refuse(function.semantics.problems)
            failures.append(error)
            if isinstance(error, GuardOnDataDependentSymNode):
                break
    raise UnsupportedModelError(_explain(subject, failures[-1])) from failures[-1]


@functools.cache
def _keep_autograd_usable_after_a_fork() -> None:
    """Without a GPU, tracing makes a CUDA build of PyTorch pretend to have one.

    The first backward pass would start a thread for it, after which autograd refuses to run in forked processes.
    """
    if not torch.cuda.is_available():
        with plain_autograd():
            torch.zeros((), requires_grad=True).backward()


class _Function(nn.Module):
    """(state, inputs) -> (outputs, state that may have been written). The export sees none of the user's modules."""

    def __init__(self, subject: Subject, batch_statistics: bool) -> None:
        super().__init__()
        self.subject = subject
        self.semantics = TrainingSemantics(subject.inventory, batch_statistics=batch_statistics)
        self.writable = [name for name in subject.state if subject.may_write(name)]
        self.notes = _Notes()

    def forward(self, state: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        subject, named = self.subject, dict(zip(self.subject.state, state, strict=True))
        with (
            self.semantics,
            global_hooks(self.notes.global_hooks),
            traced_forward(subject, named),
            traced_backward_passes(self.semantics.report),
            traceable_momentum(subject.inventory),
        ):
            result = subject.run(named, inputs)
        passes.refuse(self.semantics.problems)
        self.notes.layout, self.notes.loss_index = result.layout, result.loss_index
        self.notes.numbers = [index for index, output in enumerate(result.outputs) if not isinstance(output, Tensor)]
        outputs = [output if isinstance(output, Tensor) else torch.full((), output) for output in result.outputs]
        return [tensor.clone() for tensor in (*outputs, *(result.state[name] for name in self.writable))]


class _Notes:
    """What the trace learns. The export undoes assignments to the module itself."""

    layout: Layout
    loss_index: int | None
    numbers: list[int]
    global_hooks: Any


@functools.cache
def _translator() -> Translator:
    return Translator(translations.TRANSLATIONS, decompositions.DECOMPOSITIONS, decompositions.PREFER_DECOMPOSITION)


def _capture(function: _Function, inputs: Sequence[Tensor], dynamic_axes: int | None) -> Capture:
    subject = function.subject
    state, examples = list(subject.stand_ins().values()), [tensor.clone() for tensor in inputs]
    shapes = [None] * len(state), [dict.fromkeys(range(x.dim())[:dynamic_axes], Dim.AUTO) for x in examples]
    program = torch.export.export(function, (state, examples), dynamic_shapes=shapes, strict=False)
    _refuse_baked_state(subject, program)
    program = _translator().decompose(program)
    model = _translator().translate(program)
    onnxscript.version_converter.convert_version(model, OPSET)
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "ort_trainer", None
    names = [f"state/{name}" for name in subject.state] + [f"input/{index}" for index in range(len(inputs))]
    for value, name in zip(model.graph.inputs, names, strict=True):
        value.name = name
    passes.simplify(model)
    output_count = len(model.graph.outputs) - len(function.writable)
    written = _name_outputs(model, output_count, function.writable)
    _refuse_written_attributes(subject, written)
    guards = ShapeGuards(program, len(inputs), [tensor.shape for tensor in inputs])
    notes = function.notes
    return Capture(model, guards, notes.layout, output_count, notes.numbers, notes.loss_index, written)


def _name_outputs(model: ir.Model, output_count: int, writable: list[str]) -> list[str]:
    op, values, written = Builder(model.graph), list(model.graph.outputs), []
    model.graph.outputs.clear()
    for index, value in enumerate(values[:output_count]):
        op.output(f"output/{index}", value)
    for name, value in zip(writable, values[output_count:], strict=True):
        source: Any = value
        while copy := produced_by(source, "Identity"):
            source = copy.inputs[0]
        if source.name != f"state/{name}":
            op.output(f"next/{name}", value)
            written.append(name)
    passes.prune(model)
    return written


def _refuse_written_attributes(subject: Subject, written: list[str]) -> None:
    loose = {id(subject.state[name]) for name in written if name not in subject.inventory.tensors}
    passes.refuse(
        f"{subject.inventory.label(module)}: it changes the tensor {key!r}, which no checkpoint would hold. "
        "Register it with register_buffer."
        for module in subject.inventory.modules
        for key, value in vars(module).items()
        if id(value) in loose
    )


def _refuse_baked_state(subject: Subject, program: ExportedProgram) -> None:
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in subject.state.items() if tensor.numel()}
    constants = [constant for constant in program.constants.values() if isinstance(constant, Tensor)]
    baked = [owners[address] for c in constants if (address := c.untyped_storage().data_ptr()) in owners]
    passes.refuse(
        f"the forward uses a view of {name!r} that was made earlier. Make it in the forward." for name in baked
    )


def _explain(subject: Subject, error: BaseException) -> str:
    place = "the model"
    line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner in subject.inventory.modules:
            place = subject.inventory.label(owner)
        if not frame.f_code.co_filename.startswith((*LIBRARY_FOLDERS, "<")):
            line = f" at {frame.f_code.co_filename}:{number}"
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = "it branches or loops on the values in a tensor. Compute both sides and choose with torch.where."
    else:
        while error.__cause__ is not None:
            error = error.__cause__
        summary = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {summary}\nWrite that part so that torch.export can capture it."
    return f"This model cannot be trained here:\n  - {place}{line}: {reason}"
