"""One forward in PyTorch before each export: it tells a bad batch from a model that cannot be captured."""

import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ort_trainer._base.errors import InputError, ORTTrainerError
from ort_trainer._graph.passes import refuse
from ort_trainer._torch.capture import written_state
from ort_trainer._torch.capture.functional_model import FunctionalModel, PythonState, Result, plain_autograd
from ort_trainer._torch.capture.generators import GlobalGenerators
from ort_trainer._torch.capture.influence import Probe
from ort_trainer._torch.capture.observation import Observer
from ort_trainer._torch.capture.substitution import may_tell_apart
from ort_trainer._torch.watch.undo import Undo
from ort_trainer._torch.watch.values import is_number
from ort_trainer._torch.watch.walk import Walk

_MAX_NUMBERS = 4096  # that a graph may be fed from those that vary


def run_eagerly(
    functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str] | None = None
) -> FunctionalModel:
    """The subject with its Python state, and with the tensors that the forward reads from outside its state.

    Nothing is changed. `usual` describes the inputs of an earlier batch, for error messages.
    """
    if functional.training:
        refuse(
            f"{place}: its backward hooks would never run. Remove them."
            for place in functional.module_state.backward_hooks()
        )
    python = PythonState(functional.python.varying, functional.roots())
    functional = replace(functional, python=python)
    try:
        outside, writes = _run_twice(functional, inputs, usual or {})
    except InputError as error:
        if functional.keeps_parameters or not isinstance(error.__cause__, KeyError | AttributeError):
            raise
        return run_eagerly(replace(functional, keeps_parameters=True), inputs, usual)  # a stand-in may be to blame
    probe = Probe(functional, inputs)
    if python.has_custom_backward:
        probe.run_as_it_is()  # to record what the backward pass reads
    walk = Walk(functional.roots(), probe.reads)
    if _needs_own_parameters(functional, inputs, probe, walk):
        return run_eagerly(replace(functional, keeps_parameters=True), inputs, usual)
    written_state.check_unread([*writes.kept, *writes.moving, *written_state.hidden_state(walk)], probe, walk)
    hooks = written_state.idle_hooks(probe, walk)
    python.records = [*written_state.records(writes, probe, walk), *map(written_state.describe_hook, hooks)]
    python.idle_hooks, python.reads = [hook.path for hook in hooks], probe.reads
    python.varying = [path for path in python.varying if path in walk.places and is_number(walk.places[path].value)]
    if python.varying:
        python.numbers = torch.zeros(_MAX_NUMBERS, dtype=torch.float64, device="cpu")
        outside.append(python.numbers)
    names = (name for index in count() if (name := f"outside.{index}") not in functional.state)
    return replace(functional, state=functional.state | dict(zip(names, outside, strict=False)))


def _needs_own_parameters(functional: FunctionalModel, inputs: Sequence[Tensor], probe: Probe, walk: Walk) -> bool:
    parameters = [functional.state[name] for name in functional.module_state.parameters]
    if functional.keeps_parameters or not may_tell_apart(parameters, walk, probe.reads):
        return False
    if functional.python.has_custom_backward:  # which would get the parameters themselves, and differ for that alone
        probe = Probe(replace(functional, python=replace(functional.python, has_custom_backward=False)), inputs)
    return not probe.is_same_with_own_parameters()


def _run_twice(
    functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str]
) -> tuple[list[Tensor], written_state.Writes]:
    """A forward may fill a cache, but a second call on the same batch must do just what the first did."""
    inputs = [tensor.clone() for tensor in inputs]  # two of them may share memory
    roots, reads, generators = functional.roots(), functional.python.reads, GlobalGenerators()
    with plain_autograd(), Undo(roots, reads) as undo, undo.recording(), functional.in_mode():
        state = functional.stand_ins()
        observer = Observer(functional, state, inputs)
        writes = written_state.Writes([], observer, reads)
        try:
            with Undo(roots, reads) as first_call:
                with first_call.recording():
                    first = _first_call(functional, state, inputs, observer, usual, generators)
                if changes := first_call.changes():
                    kept, second_call = written_state.taken_from_data(changes, observer), Undo(roots, reads)
                    observer.start_again([*state.values(), *inputs])
                    result = _run(functional, state, inputs, observer, usual)
                    if observer.of_result(result, state) != first or observer.is_stale((result.outputs, result.state)):
                        written_state.refuse_memory(second_call.changes() or changes)
                    writes = written_state.Writes(second_call.changes(), observer, reads, kept)
                    del result, second_call
        finally:
            observer.undo_outside_writes()
            generators.restore()
    del first_call, undo
    return list({id(tensor): tensor for tensor in observer.outside_tensors()}.values()), writes


def _first_call(
    functional: FunctionalModel,
    state: dict[str, Tensor],
    inputs: Sequence[Tensor],
    observer: Observer,
    usual: Mapping[str, str],
    generators: GlobalGenerators,
) -> Hashable:
    """Returns the fingerprint."""
    result = _run(functional, state, inputs, observer, usual)
    _refuse_python_state(functional, generators, result)
    functional.python.has_custom_backward = functional.training and _has_custom_backward(result.outputs)
    return observer.of_result(result, state)


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _run(
    functional: FunctionalModel,
    state: dict[str, Tensor],
    inputs: Sequence[Tensor],
    observer: Observer,
    usual: Mapping[str, str],
) -> Result:
    try:
        with observer.running():
            return functional.run(state, inputs)
    except ORTTrainerError:
        raise
    except Exception as error:
        place, blamed = observer.failure or ("the forward", set())
        named = dict(zip(functional.call.names, inputs, strict=True))
        lines = [*_input_lines(named, blamed or named, usual), *([] if blamed else _argument_lines(functional))]
        details = "".join(f"\n  {line}" for line in lines)
        raise InputError(f"PyTorch cannot run this batch. In {place}: {error}{details}") from error


def _input_lines(inputs: Mapping[str, Tensor], blamed: Iterable[str], usual: Mapping[str, str]) -> Iterable[str]:
    for name, tensor in inputs.items():
        if name in blamed:
            line = f"input {name!r} is {describe(tensor)}"
            if tensor.numel() and tensor.dtype in (torch.int64, torch.int32):
                line += f" with values from {tensor.min().item()} to {tensor.max().item()}"
            yield line if usual.get(name) in (None, describe(tensor)) else f"{line}; earlier it was {usual[name]}"


def _argument_lines(functional: FunctionalModel) -> Iterator[str]:
    for name, value in functional.call.arguments.items():
        if not isinstance(value, Tensor):
            yield f"input {name!r} is no tensor, but the {type(value).__name__} {reprlib.repr(value)}"
    yield from (f"input {name!r} is no tensor, but {value}" for name, value in functional.call.flags)


def _refuse_python_state(functional: FunctionalModel, generators: GlobalGenerators, result: Result) -> None:
    problems = [
        f"the forward draws from {name}, and the graph would repeat one draw for ever. Use torch.rand instead."
        for name in generators.drawn_from()
    ]
    for name, tensor in functional.state.items():
        left = result.state[name]
        if not isinstance(left, Tensor) or (left.shape, left.dtype) != (tensor.shape, tensor.dtype):
            problems.append(f"the forward gives {name!r} another shape or type. Make it at its final size beforehand.")
        elif name in functional.module_state.parameters and left.data_ptr() != tensor.data_ptr():
            problems.append(f"the forward replaces the parameter {name!r}. Do that between steps.")
    refuse(problems)


def _has_custom_backward(outputs: Sequence[Tensor]) -> bool:
    nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(nodes)
    while nodes and not isinstance(nodes[-1], BackwardCFunction):
        earlier = {node for node, _ in nodes.pop().next_functions if node is not None} - seen
        seen |= earlier
        nodes += earlier
    return bool(nodes)
