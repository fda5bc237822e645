"""Exports a functional model to a forward graph."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ort_trainer._base import progress
from ort_trainer._base.errors import ORTTrainerError, UnsupportedModelError
from ort_trainer._graph import half_ports, passes
from ort_trainer._graph.assumptions import Assumption, enforce_assumptions, gather_answers
from ort_trainer._graph.forward import DeferredModel, ForwardGraph
from ort_trainer._graph.ports import Port, Role
from ort_trainer._torch.capture.branching import USE_THE_BACKEND, Branching, RetraceError
from ort_trainer._torch.capture.checkpoints import Checkpoints
from ort_trainer._torch.capture.custom_functions import traced_backward_passes
from ort_trainer._torch.capture.functional_model import FunctionalModel, Result, plain_autograd
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.capture.python_trace import traced_forward, traced_state
from ort_trainer._torch.capture.semantics import TrainingSemantics, traceable_momentum
from ort_trainer._torch.capture.splitting import split_for_caller
from ort_trainer._torch.compat import GuardOnDataDependentSymNode
from ort_trainer._torch.operators.stock import OTHER_OPERATIONS
from ort_trainer._torch.tracing.askers import LIBRARY_FOLDERS
from ort_trainer._torch.tracing.guards import read_guards
from ort_trainer._torch.tracing.halves import wide_default
from ort_trainer._torch.tracing.questions import OnValues
from ort_trainer._torch.tracing.running import tracing
from ort_trainer._torch.tracing.trace import Trace, finish
from ort_trainer._torch.tracing.tracer import Tracer
from ort_trainer._torch.tracing.values import HALVES, Call, Origin
from ort_trainer._torch.tracing.widening import computing_halves, widened


class _FreeSizes(NamedTuple):
    """Says which sizes of a batch may change without another export."""

    axes: slice
    least: int  # a size that is less in the example stays fixed

    def among(self, example: Tensor, varying: Sequence[int]) -> tuple[int, ...]:
        axes = range(example.dim())[self.axes]
        return tuple(axis for axis in varying if axis in axes and example.shape[axis] >= self.least)


# From the most general graph to the least.
_ATTEMPTS = (
    _FreeSizes(axes=slice(None), least=1),
    _FreeSizes(axes=slice(None), least=2),
    _FreeSizes(axes=slice(1), least=2),
    _FreeSizes(axes=slice(0), least=2),
)


def capture(
    functional: FunctionalModel,
    inputs: Sequence[Tensor],
    *,
    batch_statistics: bool = True,
    is_compiled: Callable[[str], bool] = lambda digest: False,
    on_values: OnValues = OnValues.ENFORCE,
    stream: tuple[int, ...] | None = None,
) -> ForwardGraph:
    """Exports the model for as many shapes as it allows. Raises UnsupportedModelError if it allows none.

    With `batch_statistics` off, normalization layers use their running statistics even in training mode. A graph whose
    digest `is_compiled` is not translated until someone reads its model. `stream` is that of the eager run.
    """
    _keep_autograd_usable_after_a_fork()
    branching = Branching(functional, inputs, on_values, stream)
    while True:
        try:
            graph = _most_general(functional, inputs, branching, batch_statistics, is_compiled)
        except RetraceError:
            with _silenced():
                branching.prepare()
        except UnsupportedModelError as error:
            if not branching.announces or not _is_raised_by_model(error.__cause__):
                raise
            branching.announces = False
        else:
            branching.settle()
            return graph


def _is_raised_by_model(error: BaseException | None) -> bool:
    """The eager run has passed, so such a failure may lie on a way that the model takes only when it is compiled."""
    frames = [] if error is None else [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and not frames[-1].f_code.co_filename.startswith((*LIBRARY_FOLDERS, "<"))


def _most_general(
    functional: FunctionalModel,
    inputs: Sequence[Tensor],
    branching: Branching,
    batch_statistics: bool,
    is_compiled: Callable[[str], bool],
) -> ForwardGraph:
    failures = []
    varying = _varying_axes(functional, inputs)
    attempts = (tuple(map(free.among, inputs, varying)) for free in _ATTEMPTS)
    for free_axes in dict.fromkeys(attempts):
        semantics = TrainingSemantics(functional.module_state, batch_statistics=batch_statistics)
        try:
            with progress.stage("tracing"), _silenced(), plain_autograd(), traced_state(functional):
                graph = _trace(functional, semantics, branching, inputs, free_axes)
            if not is_compiled(graph.digest):
                _ = graph.model  # now, since fewer free sizes may help where a translation fails
            return graph
        except (ORTTrainerError, RetraceError):
            raise
        except Exception as error:
            passes.refuse(semantics.problems)
            failures.append(error)
            if isinstance(error, GuardOnDataDependentSymNode):  # fixed sizes would not help
                branching.ask_for_readings()
                break
    raise UnsupportedModelError(_explain(functional, failures[-1])) from failures[-1]


def _varying_axes(functional: FunctionalModel, inputs: Sequence[Tensor]) -> Sequence[Sequence[int]]:
    caller = functional.caller
    if caller is not None and caller.free_axes is not None:
        return caller.free_axes
    fixed = () if caller is None else caller.weights
    return [() if index in fixed else range(example.dim()) for index, example in enumerate(inputs)]


@functools.cache
def _keep_autograd_usable_after_a_fork() -> None:
    """Runs the process's first backward pass before its first trace.

    Without a GPU, tracing makes a CUDA build of PyTorch pretend to have one. A first backward pass after that would
    start a thread for it, and autograd would then refuse to run in forked processes.
    """
    if not torch.cuda.is_available():
        with plain_autograd():
            torch.zeros((), requires_grad=True).backward()


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The eager run has given the model's own warnings, and those of the translations are of no use to a user."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def _trace(
    functional: FunctionalModel,
    semantics: TrainingSemantics,
    branching: Branching,
    examples: Sequence[Tensor],
    free_axes: Sequence[Sequence[int]],
) -> ForwardGraph:
    # Copies cost a trace nothing, and it may take a branch that the eager run has not.
    functional = dataclasses.replace(functional, edits_parameters=True)
    checkpoints = Checkpoints()
    tracer = Tracer(functools.partial(_running_origin, functional.module_state, checkpoints))
    state = {name: tracer.add_input(tensor) for name, tensor in functional.detached_state().items()}
    leaves = {} if functional.caller is None else functional.caller.leaves(examples)
    inputs = [tracer.add_input(leaves.get(index, example), free_axes[index]) for index, example in enumerate(examples)]

    def forward(following: TorchFunctionMode | None) -> tuple[Result, list[Tensor]]:
        with tracing(tracer, announces=branching.announces):
            with (
                semantics,
                traced_forward(functional, state, reads_values=following is not None),
                traced_backward_passes(semantics.report, twice=functional.differentiates),
                traceable_momentum(functional.module_state),
            ):
                result = checkpoints.follow(lambda: functional.run(state, inputs, following=following))
            return result, [x if isinstance(x, Tensor) else torch.full((), x) for x in result.outputs]

    traced = branching.trace(tracer, inputs, forward)
    result, tensors = traced.result, traced.outputs
    passes.refuse(semantics.problems)
    _refuse_baked_state(functional, tracer.tensors_from_outside())
    outputs = {Port(Role.OUTPUT, index): tracer.value_of(tensor) for index, tensor in enumerate(tensors)}
    trainable = functional.trainable
    split = None
    if functional.caller is not None:
        split, trainable = split_for_caller(functional, tracer, state, inputs, result, outputs)
    written = [
        name for name in filter(functional.may_write, state) if tracer.is_changed(result.state[name], state[name])
    ]
    _refuse_written_attributes(functional, written)
    outputs |= {Port(Role.NEXT, name): tracer.value_of(result.state[name]) for name in written}
    ports = [Port(Role.STATE, name) for name in state] + [Port(Role.BATCH, index) for index in range(len(inputs))]
    trace = finish(tracer.recorder, [*outputs.values(), *traced.answers])
    batch_types = [value.type for value in trace.inputs[len(state) :]]
    numbers = functional.python.numbers
    functional.python.halves = computing_halves(trace)
    enforced = branching.enforced
    return ForwardGraph(
        source=_deferred_model(tracer, trace, ports, list(outputs), functional.python.halves, enforced),
        assumptions=() if enforced else traced.assumptions,
        may_train_nothing=bool(traced.assumptions) and any(tensor.requires_grad for tensor in tensors),
        guards=read_guards(tracer.recorder.symbols, batch_types, trace.dims),
        output_count=len(tensors),
        written=tuple(written),
        loss_index=result.loss_index,
        trainable=trainable,
        split=split,
        parameters=frozenset(functional.module_state.parameters),
        layout=result.layout,
        model_layout=result.model_layout,
        python_outputs=frozenset(
            index for index, output in enumerate(result.outputs) if not isinstance(output, Tensor)
        ),
        complex_outputs=frozenset(index for index, tensor in enumerate(tensors) if tensor.is_complex()),
        varying_numbers=next((name for name, tensor in functional.state.items() if tensor is numbers), None),
    )


def _running_origin(module_state: ModuleState, checkpoints: Checkpoints) -> Origin:
    module = module_state.running_module()
    label = module_state.label(module)
    return Origin(label, module_state.is_in_loss_fn(module), checkpoint=checkpoints.running(label))


def _deferred_model(
    tracer: Tracer,
    trace: Trace,
    inputs: list[Port],
    outputs: list[Port],
    halves: frozenset[torch.dtype],
    enforced: Sequence[Assumption],
) -> DeferredModel:
    answers = [f"answer.{index}" for index in range(len(trace.outputs) - len(outputs))]
    names = [port.name for port in inputs], [port.name for port in outputs] + answers

    def translate() -> ir.Model:
        from ort_trainer._torch.translation import assembly  # it imports onnxscript, which is slow

        with progress.stage("translating"), _silenced(), wide_default():
            model = assembly.translate(widened(trace, halves), *names)
        if answers:
            gather_answers(model, len(answers))
        if enforced:
            enforce_assumptions(model, enforced)
        ported = zip([*inputs, *outputs], [*trace.inputs, *trace.outputs], strict=False)
        types = {port.name: value.type.dtype for port, value in ported}
        half_ports.note(model, {name: from_torch_dtype(dtype) for name, dtype in types.items() if dtype in HALVES})
        return model

    digest = hashlib.sha256(repr((trace.digest(), names, enforced)).encode()).hexdigest()
    copied = (x.float() if x.is_floating_point() else x for x in tracer.tensors_from_outside())  # NumPy lacks bfloat16
    return DeferredModel(translate, digest, [tensor.numpy(force=True) for tensor in copied])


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


def _refuse_baked_state(functional: FunctionalModel, constants: Iterable[Tensor]) -> None:
    """Refuses constants that share memory with the state. The graph would keep their present values for ever."""
    names = {tensor.untyped_storage().data_ptr(): name for name, tensor in functional.state.items() if tensor.numel()}
    addresses = [constant.untyped_storage().data_ptr() for constant in constants]
    passes.refuse(
        f"the forward uses a view of {names[address]!r} that was made earlier. Make it in the forward."
        for address in addresses
        if address in names
    )


def _explain(functional: FunctionalModel, error: BaseException) -> str:
    """Returns the message for a failed trace, with the innermost module and line of the user's code."""
    place = "the model"
    line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if isinstance(call := frame.f_locals.get("call"), Call):  # its translation has failed
            place, line = call.origin.label, f", in {call.target}"
            break
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner in functional.module_state.modules:
            place = functional.module_state.label(owner)
        if not frame.f_code.co_filename.startswith((*LIBRARY_FOLDERS, "<")):
            line = f" at {frame.f_code.co_filename}:{number}"
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = f"Python needs a value here that no build could stand for, such as a fraction.\n{USE_THE_BACKEND}"
    else:
        while error.__cause__ is not None:
            error = error.__cause__
        summary = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {summary}\n{OTHER_OPERATIONS}"
    return f"This model cannot be trained here:\n  - {place}{line}: {reason}"
