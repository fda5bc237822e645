"""One forward in PyTorch before each export: it tells a bad batch from a model that cannot be captured."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ort_trainer._errors import InputError, ORTTrainerError
from ort_trainer._export.attributes import AttributeSnapshot, GlobalGenerators
from ort_trainer._export.eager import Observer
from ort_trainer._export.subject import Result, Subject, plain_autograd
from ort_trainer._graph.passes import refuse


def rehearse(subject: Subject, inputs: Sequence[Tensor], usual: Mapping[str, str] | None = None) -> list[Tensor]:
    """Changes nothing. Returns the tensors that the forward reads from outside the subject's state.

    `usual` describes the inputs of an earlier batch, for error messages.
    """
    inventory = subject.inventory
    if subject.training:
        hooked = inventory.modules_with_backward_hooks()
        refuse(f"{inventory.label(module)}: its backward hooks would never run. Remove them." for module in hooked)
    # Copies, because two inputs may share memory.
    inputs = [tensor.clone() for tensor in inputs]
    with plain_autograd(), inventory.in_mode(subject.training):
        state = subject.stand_ins()
        observer = Observer(subject, state, inputs)
        before, generators = AttributeSnapshot(inventory.modules), GlobalGenerators()
        try:
            first = _run(subject, state, inputs, observer, usual or {})
            _refuse_python_state(subject, generators, first)
            if before.replaced():
                between = AttributeSnapshot(inventory.modules)
                observer.start_again([*state.values(), *inputs])
                _refuse_memory(subject, between, first, _run(subject, state, inputs, observer, {}))
        finally:
            observer.undo_outside_writes()
            before.restore()
            if generators.drawn_from():
                generators.restore()
    del first
    return list({id(tensor): tensor for tensor in observer.outside_tensors()}.values())


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _run(
    subject: Subject, state: dict[str, Tensor], inputs: Sequence[Tensor], observer: Observer, usual: Mapping[str, str]
) -> Result:
    try:
        with observer, observer.calls:
            return subject.run(state, inputs)
    except ORTTrainerError:
        raise
    except Exception as error:
        place, blamed = observer.failure or ("the forward", set())
        named = dict(zip(subject.call.names, inputs, strict=True))
        details = "".join(f"\n  {line}" for line in _input_lines(named, blamed or named, usual))
        raise InputError(f"PyTorch cannot run this batch. In {place}: {error}{details}") from error


def _input_lines(inputs: Mapping[str, Tensor], blamed: Iterable[str], usual: Mapping[str, str]) -> Iterable[str]:
    for name, tensor in inputs.items():
        if name in blamed:
            line = f"input {name!r} is {describe(tensor)}"
            if tensor.numel() and tensor.dtype in (torch.int64, torch.int32):
                line += f" with values from {tensor.min().item()} to {tensor.max().item()}"
            yield line if usual.get(name) in (None, describe(tensor)) else f"{line}; earlier it was {usual[name]}"


def _refuse_python_state(subject: Subject, generators: GlobalGenerators, result: Result) -> None:
    problems = [
        f"the forward draws from {name}, and the graph would repeat one draw for ever. Use torch.rand instead."
        for name in generators.drawn_from()
    ]
    for name, tensor in subject.state.items():
        left = result.state[name]
        if not isinstance(left, Tensor) or (left.shape, left.dtype) != (tensor.shape, tensor.dtype):
            problems.append(f"the forward gives {name!r} another shape or type. Make it at its final size beforehand.")
        elif name in subject.inventory.parameters and left.data_ptr() != tensor.data_ptr():
            problems.append(f"the forward replaces the parameter {name!r}. Do that between steps.")
    refuse(problems)


def _refuse_memory(subject: Subject, between: AttributeSnapshot, first: Result, second: Result) -> None:
    """A forward may fill a cache, but a second call on the same batch must do just what the first did."""
    way_out = "The graph would be stuck at the first call: keep that state in a buffer, or pass it in as a tensor."
    label = subject.inventory.label
    refuse(
        (f"{label(module)}: each call changes its attribute {key!r}." for module, key in between.moved_on()), way_out
    )
    pairs = zip([*first.outputs, *first.state.values()], [*second.outputs, *second.state.values()], strict=False)
    if not all(a.shape == b.shape and torch.allclose(a, b, equal_nan=True) for a, b in pairs):
        refuse(["the forward sets Python attributes that change what its next call computes."], way_out)
