"""The calls of the forward that an eager run consists of: one, and a second if that writes to Python state."""

import contextlib
import dis
import reprlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ort_trainer._base.errors import InputError, ORTTrainerError
from ort_trainer._graph.passes import refuse
from ort_trainer._runtime.runs import Conditions
from ort_trainer._torch.capture import store_search, written_state
from ort_trainer._torch.capture.functional_model import FunctionalModel, Result, RunAgainError, plain_autograd
from ort_trainer._torch.capture.global_generators import GlobalGenerators
from ort_trainer._torch.capture.reference import Reference, take_reference
from ort_trainer._torch.capture.rehearsal import RehearsingObserver
from ort_trainer._torch.capture.rng import Draws, PinnedRandomness
from ort_trainer._torch.tracing.values import HALVES
from ort_trainer._torch.watch.mode_reads import are_modes
from ort_trainer._torch.watch.places import Variable, Written
from ort_trainer._torch.watch.undo import Undo

_INNER_GRADIENTS = (
    "the forward or a hook calls register_hook or retain_grad, but gradients inside the module stay in ONNX Runtime. "
    "Call the original module for this, or wrap the layers before and after that tensor apart."
)


@dataclass
class Observed:
    outside: list[Tensor]  # those that the forward reads from outside its state
    writes: written_state.Writes  # to Python state
    fingerprint: Hashable  # None if an ablation could get another from the same model
    reference: Reference | None
    written_once: Written  # by the first call, and not changed by the second


def observe_calls(
    functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str], check: Conditions | None
) -> Observed:
    """Calls the forward, and takes back whatever that changes."""
    inputs = functional.private_inputs(inputs)
    generators = GlobalGenerators()
    is_switched = functional.is_switched()
    undo = Undo(functional.roots(), functional.python.reads)
    seeds = generators.watching_seeds(lambda: calls.observer.draws)
    with plain_autograd(), seeds, undo, undo.recording(), functional.in_mode():
        functional.python.modes = functional.module_state.modes()
        if is_switched and functional.training:
            functional.python.switch_is_plain = are_modes(undo.changes(), functional.module_state.modules)
        calls = _ObservedCalls(functional, inputs, usual, check)
        try:
            writes = calls.find_writes(None if is_switched else undo, generators)
        finally:
            calls.observer.undo_outside_writes()
            generators.restore()
    del undo  # it would keep alive what the forward has made
    return Observed(calls.observer.outside_tensors(), writes, calls.fingerprint, calls.reference, calls.written_once)


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


class _ObservedCalls:
    """Calls of the forward on one batch, under one observer."""

    def __init__(
        self, functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str], check: Conditions | None
    ) -> None:
        self._functional = functional
        self._inputs = inputs
        self._usual = usual
        self._check = check
        self._state = functional.detached_state()
        self.observer = RehearsingObserver(functional, self._state, inputs)
        self.fingerprint: Hashable = None
        self.reference: Reference | None = None
        self.written_once: Written = []

    def find_writes(self, undo: Undo | None, generators: GlobalGenerators) -> written_state.Writes:
        """Calls again if the first call writes. That may fill a cache, but the second must compute just the same.

        `undo` is one that is recording and has seen no change yet, if there is one.
        """
        functional = self._functional
        observer = self.observer
        reads = functional.python.reads
        with contextlib.ExitStack() as stack:
            if undo is None:
                undo = stack.enter_context(Undo(functional.roots(), reads))
                stack.enter_context(undo.recording())
            with functional.without_backward() if self._check is None else contextlib.nullcontext():
                result = self._call()
            if problems := list(generators.problems(observer.draws)):
                refuse(problems, _spec_augment_advice(functional))
            refuse(_lost_effects(functional, result))
            _notice_replaced_parameters(functional, result)
            if functional.caller is not None and observer.calls.observes_gradients:
                refuse([_INNER_GRADIENTS])
            with reads.paused():
                functional.python.has_custom_backward = functional.training and _has_custom_backward(result.outputs)
                first = observer.of_result(result, self._state)
            changes = undo.changes()
            from_batch = written_state.taken_from_batch(changes, observer)
            reads.assigned.update(place.key for place in changes if isinstance(place, Variable))  # also by `setattr`
            functional.python.filled = written_state.filled(changes)
            self._keep(result, first)
            del result
            if not changes:
                return written_state.Writes([], observer, reads)
            after_first = [(place, place.read()) for place in changes]
            second_call = Undo(functional.roots(), reads)
            stack.enter_context(second_call.recording())
            with observer.rehearsing():
                is_same = self._computes_again(first)
            if observer.is_broken_off or not is_same:
                second_call.restore()
                if not self._computes_again(first):
                    written_state.refuse_carried(second_call.changes() or changes)
            self.written_once = [(place, value) for place, value in after_first if place.read() is value]
            writes = written_state.Writes(second_call.changes(), observer, reads, from_batch)
            if functional.caller is not None and functional.caller.repeats_stores:
                writes.stores = store_search.candidates(second_call, observer, self._state.values(), reads.attributes)
            return writes

    def _computes_again(self, fingerprint: Hashable) -> bool:
        observer = self.observer
        observer.start_again([*self._state.values(), *self._inputs])
        with self._functional.without_backward():
            result = self._call()
        is_stale = observer.is_stale((result.outputs, result.state))
        return not is_stale and observer.of_result(result, self._state) == fingerprint

    def _keep(self, result: Result, fingerprint: Hashable) -> None:
        """Keeps what spares the ablations and the check a run of their own."""
        observer = self.observer
        if self._functional.python.has_custom_backward:  # whose code may do anything, and is observed later
            return
        if not (observer.draws.mask_sizes and observer.calls.has_read_data):
            self.fingerprint = fingerprint
        # The check's own run has copies of the tensors from outside, which this one has not.
        could_change_outside = observer.has_written_outside() or any(
            t.requires_grad for t in observer.outside_tensors()
        )
        rounds = any(tensor.dtype in HALVES for tensor in self._state.values())  # the check needs a `WideRun`
        if self._check is not None and not could_change_outside and not observer.draws.is_mixed and not rounds:
            self.reference = self._finish_reference(result)

    def _finish_reference(self, result: Result) -> Reference | None:
        draws = self.observer.draws
        try:
            if self._functional.training:
                with PinnedRandomness(_NoDraws() if draws.mask_sizes else None):
                    self._functional.run_backward(self._state, result)
            return take_reference(self._functional, self._state, result, draws)
        except Exception:  # the check's own run does better, or raises it after the export has had its say
            for tensor in self._state.values():
                tensor.grad = None
            return None

    def _call(self) -> Result:
        self.observer.draws = Draws(self._check and self._check.stream)
        try:
            with self.observer.running():
                return self._functional.run(self._state, self._inputs)
        except ORTTrainerError:
            raise
        except Exception as error:
            if _raised_by(error) in self.observer.calls.readers:  # as in `if loss.isnan(): raise`
                raise
            if "saved tensor hooks" in str(error):  # ours, which torch.func does not put up with
                refuse(["the forward calls torch.func.grad or its kin, which is not built. Use torch.autograd.grad."])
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


def _raised_by(error: Exception) -> CodeType | None:
    """Returns the function whose `raise` or `assert` the error is from, if it is from one."""
    frames = error.__traceback__
    while frames is not None and frames.tb_next is not None:
        frames = frames.tb_next
    assert frames is not None
    code = frames.tb_frame.f_code
    return code if dis.opname[code.co_code[frames.tb_lasti]] == "RAISE_VARARGS" else None


class _NoDraws(Draws):
    """Ends a backward pass that draws masks again, as activation checkpointing does. It would get the next ones."""

    def take(self, func: Any, distribution: Any, shape: Sequence[int]) -> Tensor:
        raise LookupError("the masks of the forward pass are gone")


def _spec_augment_advice(functional: FunctionalModel) -> str:
    configs = (vars(module).get("config") for module in functional.module_state.modules)
    if not any(getattr(config, "apply_spec_augment", False) is True for config in configs):
        return ""
    return "SpecAugment draws from NumPy. To train without it, set the model's config.apply_spec_augment = False."


def _lost_effects(functional: FunctionalModel, result: Result) -> Iterator[str]:
    """Describes what the run has done that a graph cannot do."""
    for name, before in functional.state.items():
        after = result.state[name]
        if not isinstance(after, Tensor) or (after.shape, after.dtype) != (before.shape, before.dtype):
            yield f"the forward gives {name!r} another shape or type. Call the model once before it trains."


def _notice_replaced_parameters(functional: FunctionalModel, result: Result) -> None:
    """Has the run start again if the forward has set the `.data` of a parameter, or put another in its place."""
    after = {name: result.state[name] for name in functional.state if name in functional.module_state.parameters}
    if not functional.edits_parameters:
        if any(tensor.data_ptr() != functional.state[name].data_ptr() for name, tensor in after.items()):
            raise RunAgainError(edits_parameters=True)
        return
    owners: dict[int, str] = {}
    refuse(
        f"the forward makes the parameters {first!r} and {name!r} share their memory. Write one with copy_ instead."
        for name, tensor in after.items()
        if tensor.numel() and (first := owners.setdefault(tensor.data_ptr(), name)) != name
    )
    # The run's own copy of a trained parameter is no leaf. In PyTorch, no optimizer holds a new one.
    if replaced := {name for name in functional.trainable.intersection(after) if after[name].is_leaf}:
        raise RunAgainError(trainable=functional.trainable - replaced)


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
