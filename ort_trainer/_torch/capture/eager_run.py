"""Runs the forward in PyTorch before each export.

That tells a bad batch from a model that cannot be captured, and finds the Python state that the forward uses.
"""

import reprlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ort_trainer._base.errors import InputError, ORTTrainerError
from ort_trainer._graph.passes import refuse
from ort_trainer._torch.capture import written_state
from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.capture.functional_model import FunctionalModel, PythonState, Result, plain_autograd
from ort_trainer._torch.capture.observer import Observer
from ort_trainer._torch.capture.rng import GlobalGenerators
from ort_trainer._torch.capture.substitution import may_tell_apart
from ort_trainer._torch.watch.undo import Undo
from ort_trainer._torch.watch.values import is_number
from ort_trainer._torch.watch.walk import Walk

_MAX_NUMBERS = 4096  # that a graph may be fed from those that vary


def run_eagerly(
    functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str] | None = None
) -> FunctionalModel:
    """Returns the model with `python` filled in, and with the outside tensors that it reads added to its state.

    Nothing is changed. `usual` describes the inputs of an earlier batch, for error messages.
    """
    if functional.training:
        hooked = functional.module_state.backward_hooks()
        refuse(f"{module}: its backward hooks would never run. Remove them." for module in hooked)
    python = PythonState(functional.python.varying, functional.roots())
    functional = replace(functional, python=python)
    try:
        outside, writes = _run_twice(functional, inputs, usual or {})
    except InputError as error:
        if functional.keeps_parameters or not isinstance(error.__cause__, KeyError | AttributeError):
            raise
        # The forward may have looked for something that a parameter has and a detached tensor lacks.
        return run_eagerly(replace(functional, keeps_parameters=True), inputs, usual)
    ablation = Ablation(functional, inputs)
    if python.has_custom_backward:
        ablation.record_backward_reads()
    walk = Walk(functional.roots(), ablation.reads)
    if _needs_own_parameters(functional, inputs, ablation, walk):
        return run_eagerly(replace(functional, keeps_parameters=True), inputs, usual)
    written_state.refuse_if_carried(writes, ablation, walk)
    hooks = written_state.idle_hooks(ablation, walk)
    python.records = [*written_state.records(writes, ablation, walk), *map(written_state.describe_hook, hooks)]
    python.idle_hooks = [hook.path for hook in hooks]
    python.reads = ablation.reads
    python.varying = [path for path in python.varying if path in walk.places and is_number(walk.places[path].value)]
    if python.varying:
        python.numbers = torch.zeros(_MAX_NUMBERS, dtype=torch.float64, device="cpu")
        outside.append(python.numbers)
    free_names = (name for index in count() if (name := f"outside.{index}") not in functional.state)
    return replace(functional, state=functional.state | dict(zip(free_names, outside, strict=False)))


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _needs_own_parameters(
    functional: FunctionalModel, inputs: Sequence[Tensor], ablation: Ablation, walk: Walk
) -> bool:
    """Tells whether the forward computes something else with detached tensors than with the parameters themselves."""
    parameters = [functional.state[name] for name in functional.module_state.parameters]
    if functional.keeps_parameters or not may_tell_apart(parameters, walk, ablation.reads):
        return False
    if functional.python.has_custom_backward:  # which would get the parameters themselves, and differ for that alone
        forward_only = replace(functional.python, has_custom_backward=False)
        ablation = Ablation(replace(functional, python=forward_only), inputs)
    return not ablation.is_same_with(keeps_parameters=True)


def _run_twice(
    functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str]
) -> tuple[list[Tensor], written_state.Writes]:
    """Returns the tensors that the forward reads from outside its state, and what it writes to Python state."""
    inputs = [tensor.clone() for tensor in inputs]  # two of them may share storage
    generators = GlobalGenerators()
    undo = Undo(functional.roots(), functional.python.reads)
    with plain_autograd(), undo, undo.recording(), functional.in_mode():
        calls = _ObservedCalls(functional, inputs, usual)
        try:
            writes = calls.find_writes(generators)
        finally:
            calls.observer.undo_outside_writes()
            generators.restore()
    del undo  # it would keep alive what the forward has made
    return calls.observer.outside_tensors(), writes


class _ObservedCalls:
    """Calls of the forward on one batch, under one observer."""

    def __init__(self, functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str]) -> None:
        self._functional = functional
        self._inputs = inputs
        self._usual = usual
        self._state = functional.detached_state()
        self.observer = Observer(functional, self._state, inputs)

    def find_writes(self, generators: GlobalGenerators) -> written_state.Writes:
        """Calls again if the first call writes. That may fill a cache, but the second must compute just the same."""
        observer = self.observer
        roots = self._functional.roots()
        reads = self._functional.python.reads
        with Undo(roots, reads) as first_call:
            with first_call.recording():
                first = self._first_fingerprint(generators)
            if not (changes := first_call.changes()):
                return written_state.Writes([], observer, reads)
            from_batch = written_state.taken_from_batch(changes, observer)
            second_call = Undo(roots, reads)
            observer.start_again([*self._state.values(), *self._inputs])
            result = self._call()
            if observer.of_result(result, self._state) != first or observer.is_stale((result.outputs, result.state)):
                written_state.refuse_carried(second_call.changes() or changes)
            return written_state.Writes(second_call.changes(), observer, reads, from_batch)

    def _first_fingerprint(self, generators: GlobalGenerators) -> Hashable:
        functional = self._functional
        result = self._call()
        refuse(_lost_effects(functional, generators, result))
        functional.python.has_custom_backward = functional.training and _has_custom_backward(result.outputs)
        return self.observer.of_result(result, self._state)

    def _call(self) -> Result:
        try:
            with self.observer.running():
                return self._functional.run(self._state, self._inputs)
        except ORTTrainerError:
            raise
        except Exception as error:
            module, blamed = self.observer.failure or ("the forward", set())
            details = "".join(f"\n  {line}" for line in self._describe_inputs(blamed))
            raise InputError(f"PyTorch cannot run this batch. In {module}: {error}{details}") from error

    def _describe_inputs(self, blamed: set[str]) -> Iterator[str]:
        """Describes the blamed tensors, or all arguments if none is blamed."""
        call = self._functional.call
        for name, tensor in dict(zip(call.names, self._inputs, strict=True)).items():
            if name in blamed or not blamed:
                line = f"input {name!r} is {describe(tensor)}"
                if tensor.numel() and tensor.dtype in (torch.int64, torch.int32):
                    line += f" with values from {tensor.min().item()} to {tensor.max().item()}"
                if self._usual.get(name) not in (None, describe(tensor)):
                    line += f"; earlier it was {self._usual[name]}"
                yield line
        if not blamed:
            for name, value in call.arguments.items():
                if not isinstance(value, Tensor):
                    yield f"input {name!r} is no tensor, but the {type(value).__name__} {reprlib.repr(value)}"
            yield from (f"input {name!r} is no tensor, but {value}" for name, value in call.flags)


def _lost_effects(functional: FunctionalModel, generators: GlobalGenerators, result: Result) -> Iterator[str]:
    """Describes what the run has done that a graph cannot do."""
    for name in generators.drawn_from():
        yield f"the forward draws from {name}, and the graph would repeat one draw for ever. Use torch.rand instead."
    for name, before in functional.state.items():
        after = result.state[name]
        if not isinstance(after, Tensor) or (after.shape, after.dtype) != (before.shape, before.dtype):
            yield f"the forward gives {name!r} another shape or type. Make it at its final size beforehand."
        elif name in functional.module_state.parameters and after.data_ptr() != before.data_ptr():
            yield f"the forward replaces the parameter {name!r}. Do that between steps."


def _has_custom_backward(outputs: Sequence[Tensor]) -> bool:
    """Tells whether a `torch.autograd.Function` has had a part in these tensors."""
    pending = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            return True
        unseen = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= unseen
        pending += unseen
    return False
