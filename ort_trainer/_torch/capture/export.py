"""Exports a functional model to a forward graph."""

import functools
import traceback
from collections.abc import Sequence
from typing import Any, cast

import onnx_ir as ir
import onnxscript.version_converter
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ort_trainer._base.errors import ORTTrainerError, UnsupportedModelError
from ort_trainer._base.nesting import Layout
from ort_trainer._graph import IR_VERSION, OPSET, passes, produced_by
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.ports import Port, Role
from ort_trainer._torch.capture.custom_functions import traced_backward_passes
from ort_trainer._torch.capture.functional_model import FunctionalModel, plain_autograd
from ort_trainer._torch.capture.guards import LIBRARY_FOLDERS, read_guards
from ort_trainer._torch.capture.python_trace import global_hooks, traced_forward, traced_state
from ort_trainer._torch.capture.semantics import TrainingSemantics, traceable_momentum
from ort_trainer._torch.compat import GuardOnDataDependentSymNode
from ort_trainer._torch.operators import decompositions, translations
from ort_trainer._torch.operators.exporter import Translator, exporting


def capture(functional: FunctionalModel, inputs: Sequence[Tensor], *, batch_statistics: bool = True) -> ForwardGraph:
    """With `batch_statistics` off, normalization layers use their running statistics even in training mode."""
    _keep_autograd_usable_after_a_fork()
    return _export_most_general(functional, inputs, batch_statistics)


def _export_most_general(functional: FunctionalModel, inputs: Sequence[Tensor], batch_statistics: bool) -> ForwardGraph:
    failures = []
    # From the most general graph to the least: all sizes may change, all but those of 1, the first axis only, none.
    for dynamic_axes, size_one_is_dynamic in ((None, True), (None, False), (1, False), (0, False)):
        function = _Function(functional, batch_statistics)
        try:
            with (
                plain_autograd(),
                traced_state(functional) as hooks,
                exporting(size_one_is_dynamic=size_one_is_dynamic),
            ):
                function.notes.global_hooks = hooks
                return _capture(function, inputs, dynamic_axes)
        except ORTTrainerError:
            raise
        except Exception as error:
            passes.refuse(function.semantics.problems)
            failures.append(error)
            if isinstance(error, GuardOnDataDependentSymNode):
                break
    raise UnsupportedModelError(_explain(functional, failures[-1])) from failures[-1]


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

    def __init__(self, functional: FunctionalModel, batch_statistics: bool) -> None:
        super().__init__()
        self.functional = functional
        self.semantics = TrainingSemantics(functional.module_state, batch_statistics=batch_statistics)
        self.writable = [name for name in functional.state if functional.may_write(name)]
        self.notes = _Notes()

    def forward(self, state: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        functional, named = self.functional, dict(zip(self.functional.state, state, strict=True))
        with (
            self.semantics,
            global_hooks(self.notes.global_hooks),
            traced_forward(functional, named),
            traced_backward_passes(self.semantics.report),
            traceable_momentum(functional.module_state),
        ):
            result = functional.run(named, inputs)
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


def _capture(function: _Function, inputs: Sequence[Tensor], dynamic_axes: int | None) -> ForwardGraph:
    functional = function.functional
    state, examples = list(functional.stand_ins().values()), [tensor.clone() for tensor in inputs]
    shapes = [None] * len(state), [dict.fromkeys(range(x.dim())[:dynamic_axes], Dim.AUTO) for x in examples]
    program = torch.export.export(function, (state, examples), dynamic_shapes=shapes, strict=False)
    _refuse_baked_state(functional, program)
    program = _translator().decompose(program)
    model = _translator().translate(program)
    onnxscript.version_converter.convert_version(model, OPSET)
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "ort_trainer", None
    input_ports = [Port(Role.STATE, name) for name in functional.state]
    input_ports += [Port(Role.BATCH, index) for index in range(len(inputs))]
    for value, port in zip(model.graph.inputs, input_ports, strict=True):
        value.name = port.name
    passes.simplify(model)
    output_count = len(model.graph.outputs) - len(function.writable)
    written = _name_outputs(model, output_count, function.writable)
    _refuse_written_attributes(functional, written)
    numbers = functional.python.numbers
    return ForwardGraph(
        model=model,
        guards=read_guards(program, [tensor.shape for tensor in inputs]),
        output_count=output_count,
        written=tuple(written),
        loss_index=function.notes.loss_index,
        trainable=functional.trainable,
        parameters=frozenset(functional.module_state.parameters),
        layout=function.notes.layout,
        python_outputs=frozenset(function.notes.numbers),
        varying_numbers=next((name for name, tensor in functional.state.items() if tensor is numbers), None),
    )


def _name_outputs(model: ir.Model, output_count: int, writable: list[str]) -> list[str]:
    op, values, written = Builder(model.graph), list(model.graph.outputs), []
    model.graph.outputs.clear()
    for index, value in enumerate(values[:output_count]):
        op.output(Port(Role.OUTPUT, index).name, value)
    for name, value in zip(writable, values[output_count:], strict=True):
        source: Any = value
        while copy := produced_by(source, "Identity"):
            source = copy.inputs[0]
        if source.name != Port(Role.STATE, name).name:
            op.output(Port(Role.NEXT, name).name, value)
            written.append(name)
    for output in model.graph.outputs:
        # A builder's names are unique in this process only, and another may compile the graph.
        cast(ir.Node, output.producer()).name = output.name
    passes.prune(model)
    return written


def _refuse_written_attributes(functional: FunctionalModel, written: list[str]) -> None:
    loose = {id(functional.state[name]) for name in written if name not in functional.module_state.tensors}
    passes.refuse(
        f"{functional.module_state.label(module)}: it changes the tensor {key!r}, which no checkpoint would hold. "
        "Register it with register_buffer."
        for module in functional.module_state.modules
        for key, value in vars(module).items()
        if id(value) in loose
    )


def _refuse_baked_state(functional: FunctionalModel, program: ExportedProgram) -> None:
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in functional.state.items() if tensor.numel()}
    constants = [constant for constant in program.constants.values() if isinstance(constant, Tensor)]
    baked = [owners[address] for c in constants if (address := c.untyped_storage().data_ptr()) in owners]
    passes.refuse(
        f"the forward uses a view of {name!r} that was made earlier. Make it in the forward." for name in baked
    )


def _explain(functional: FunctionalModel, error: BaseException) -> str:
    place = "the model"
    line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner in functional.module_state.modules:
            place = functional.module_state.label(owner)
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
