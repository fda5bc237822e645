"""Exports a functional model to a forward graph."""

import functools
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ort_trainer._base.errors import ORTTrainerError, UnsupportedModelError
from ort_trainer._base.nesting import Layout
from ort_trainer._graph import passes, produced_by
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


class _FreeSizes(NamedTuple):
    """Says which sizes of a batch may change without another export."""

    axes: slice
    if_one: bool  # also those that are 1 in the example


# From the most general graph to the least.
_ATTEMPTS = (
    _FreeSizes(axes=slice(None), if_one=True),
    _FreeSizes(axes=slice(None), if_one=False),
    _FreeSizes(axes=slice(1), if_one=False),
    _FreeSizes(axes=slice(0), if_one=False),
)


def capture(functional: FunctionalModel, inputs: Sequence[Tensor], *, batch_statistics: bool = True) -> ForwardGraph:
    """Exports the model for as many shapes as it allows. Raises UnsupportedModelError if it allows none.

    With `batch_statistics` off, normalization layers use their running statistics even in training mode.
    """
    _keep_autograd_usable_after_a_fork()
    return _export_most_general(functional, inputs, batch_statistics)


def _export_most_general(functional: FunctionalModel, inputs: Sequence[Tensor], batch_statistics: bool) -> ForwardGraph:
    failures = []
    for free in _ATTEMPTS:
        semantics = TrainingSemantics(functional.module_state, batch_statistics=batch_statistics)
        try:
            with plain_autograd(), traced_state(functional) as hooks, exporting(size_one_is_dynamic=free.if_one):
                return _export(_FlatModel(functional, semantics, hooks), inputs, free.axes)
        except ORTTrainerError:
            raise
        except Exception as error:
            passes.refuse(semantics.problems)
            failures.append(error)
            if isinstance(error, GuardOnDataDependentSymNode):  # fixed sizes would not help
                break
    raise UnsupportedModelError(_explain(functional, failures[-1])) from failures[-1]


@functools.cache
def _keep_autograd_usable_after_a_fork() -> None:
    """Runs the process's first backward pass before its first trace.

    Without a GPU, tracing makes a CUDA build of PyTorch pretend to have one. A first backward pass after that would
    start a thread for it, and autograd would then refuse to run in forked processes.
    """
    if not torch.cuda.is_available():
        with plain_autograd():
            torch.zeros((), requires_grad=True).backward()


@dataclass
class _Returned:
    """Describes what the traced forward returned."""

    layout: Layout = None
    loss_index: int | None = None
    python_outputs: frozenset[int] = frozenset()


class _FlatModel(nn.Module):
    """Maps (state, inputs) to (outputs, writable state). The export sees none of the user's modules."""

    def __init__(
        self, functional: FunctionalModel, semantics: TrainingSemantics, hooks: Sequence[Mapping[Any, Any]]
    ) -> None:
        super().__init__()
        self.functional = functional
        self.semantics = semantics
        self.global_hooks = functools.partial(global_hooks, hooks)
        self.writable = [name for name in functional.state if functional.may_write(name)]
        self.returned = _Returned()  # an object apart, since the export undoes assignments to the module itself

    def forward(self, state: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        functional = self.functional
        named_state = dict(zip(functional.state, state, strict=True))
        with (
            self.semantics,
            self.global_hooks(),
            traced_forward(functional, named_state),
            traced_backward_passes(self.semantics.report),
            traceable_momentum(functional.module_state),
        ):
            result = functional.run(named_state, inputs)
        passes.refuse(self.semantics.problems)
        self.returned.layout = result.layout
        self.returned.loss_index = result.loss_index
        self.returned.python_outputs = frozenset(
            index for index, output in enumerate(result.outputs) if not isinstance(output, Tensor)
        )
        outputs = [output if isinstance(output, Tensor) else torch.full((), output) for output in result.outputs]
        outputs += [result.state[name] for name in self.writable]
        return [tensor.clone() for tensor in outputs]


@functools.cache
def _translator() -> Translator:
    return Translator(translations.TRANSLATIONS, decompositions.DECOMPOSITIONS, decompositions.PREFER_DECOMPOSITION)


def _export(flat: _FlatModel, inputs: Sequence[Tensor], free_axes: slice) -> ForwardGraph:
    functional = flat.functional
    program = _trace(flat, inputs, free_axes)
    _refuse_baked_state(functional, program)
    program = _translator().decompose(program)
    model = _translator().translate(program)
    _name_inputs(model, list(functional.state), len(inputs))
    passes.simplify(model)
    output_count = len(model.graph.outputs) - len(flat.writable)
    written = _name_outputs(model, output_count, flat.writable)
    _refuse_written_attributes(functional, written)
    numbers = functional.python.numbers
    return ForwardGraph(
        model=model,
        guards=read_guards(program, [tensor.shape for tensor in inputs]),
        output_count=output_count,
        written=tuple(written),
        loss_index=flat.returned.loss_index,
        trainable=functional.trainable,
        parameters=frozenset(functional.module_state.parameters),
        layout=flat.returned.layout,
        python_outputs=flat.returned.python_outputs,
        varying_numbers=next((name for name, tensor in functional.state.items() if tensor is numbers), None),
    )


def _trace(flat: _FlatModel, inputs: Sequence[Tensor], free_axes: slice) -> ExportedProgram:
    state = list(flat.functional.detached_state().values())
    examples = [tensor.clone() for tensor in inputs]
    state_dims = [None] * len(state)
    batch_dims = [dict.fromkeys(range(tensor.dim())[free_axes], Dim.AUTO) for tensor in examples]
    return torch.export.export(flat, (state, examples), dynamic_shapes=(state_dims, batch_dims), strict=False)


def _name_inputs(model: ir.Model, state_names: list[str], batch_length: int) -> None:
    ports = [Port(Role.STATE, name) for name in state_names]
    ports += [Port(Role.BATCH, index) for index in range(batch_length)]
    for value, port in zip(model.graph.inputs, ports, strict=True):
        value.name = port.name


def _name_outputs(model: ir.Model, output_count: int, writable: list[str]) -> list[str]:
    """Drops the outputs of the state that stays as it is, and returns the names of the rest."""
    op = Builder(model.graph)
    values = list(model.graph.outputs)
    model.graph.outputs.clear()
    for index, value in enumerate(values[:output_count]):
        op.output(Port(Role.OUTPUT, index).name, value)
    written = []
    for name, value in zip(writable, values[output_count:], strict=True):
        if _original_of(value).name != Port(Role.STATE, name).name:
            op.output(Port(Role.NEXT, name).name, value)
            written.append(name)
    passes.prune(model)
    return written


def _original_of(value: ir.Value) -> ir.Value:
    while copy := produced_by(value, "Identity"):
        value = cast(ir.Value, copy.inputs[0])
    return value


def _refuse_written_attributes(functional: FunctionalModel, written: list[str]) -> None:
    """Refuses writes to tensors that are plain attributes of a module."""
    unregistered = {id(functional.state[name]) for name in written if name not in functional.module_state.tensors}
    passes.refuse(
        f"{functional.module_state.label(module)}: it changes the tensor {key!r}, which no checkpoint would hold. "
        "Register it with register_buffer."
        for module in functional.module_state.modules
        for key, value in vars(module).items()
        if id(value) in unregistered
    )


def _refuse_baked_state(functional: FunctionalModel, program: ExportedProgram) -> None:
    """Refuses constants that share memory with the state. The graph would keep their present values for ever."""
    names = {tensor.untyped_storage().data_ptr(): name for name, tensor in functional.state.items() if tensor.numel()}
    constants = [constant for constant in program.constants.values() if isinstance(constant, Tensor)]
    addresses = [constant.untyped_storage().data_ptr() for constant in constants]
    passes.refuse(
        f"the forward uses a view of {names[address]!r} that was made earlier. Make it in the forward."
        for address in addresses
        if address in names
    )


def _explain(functional: FunctionalModel, error: BaseException) -> str:
    """Returns the message for a failed export, with the innermost module and line of the user's code."""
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
