"""Looks at every operator of an eager run, for what an export would lose."""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._graph.passes import refuse
from ort_trainer._torch.capture.fingerprints import Fingerprints
from ort_trainer._torch.capture.functional_model import FunctionalModel, RunAgainError, is_running_a_model
from ort_trainer._torch.capture.operator_calls import OperatorCall
from ort_trainer._torch.capture.readings import READERS
from ort_trainer._torch.compat import storage_address, tree_leaves
from ort_trainer._torch.tracing.askers import nearest_user

# A tensor's sources are the names of the inputs that it was computed from, and these two.
_WEIGHTS = object()
_EARLIER_CALL = object()  # which computed it from the batch or the weights
_NO_SOURCES: frozenset[Any] = frozenset()

READS_INTO_PYTHON = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__float__, Tensor.__int__, Tensor.__array__}
_OBSERVING_GRADIENTS = {Tensor.register_hook, Tensor.retain_grad}
_LIFT = torch.ops.aten.lift_fresh.default  # its operand is new, as from torch.tensor
# These edit tensors of their own under no_grad, which their rewrites account for.
_EXPORTED_WHOLE = (torch.cosine_similarity, torch.nn.functional.gaussian_nll_loss, torch.autograd.grad)


class _CallTracker(TorchFunctionMode):
    """Knows the running PyTorch function, and whether values have left their tensors."""

    def __init__(self, functional: FunctionalModel) -> None:
        super().__init__()
        self._functional = functional
        self.current: Any = None
        self.has_read_data = False  # into Python
        self.readers: set[CodeType] = set()  # the user's functions that have done so, and their callers
        self.observes_gradients = False
        self.integers_read: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.current = function
        if function is torch.autograd.grad and not self._functional.differentiates:
            raise RunAgainError(differentiates=True)
        self.observes_gradients |= function in _OBSERVING_GRADIENTS
        if function in READERS:
            frame = nearest_user(sys._getframe())
            self.readers |= {frame.f_code, (frame.f_back or frame).f_code}
        if function not in READS_INTO_PYTHON:
            return function(*args, **(kwargs or {}))
        self.has_read_data = True
        result = function(*args, **(kwargs or {}))
        if type(result) is int:
            self.integers_read.add(result)
        return result


class Observer(Fingerprints):
    """Follows which inputs each tensor is computed from, finds tensors from outside, and refuses unsafe writes."""

    supports_higher_order_operators = True  # so that it gets to refuse them

    def __init__(self, functional: FunctionalModel, state: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__([*state.values(), *inputs])
        self._functional = functional
        self.calls = _CallTracker(functional)
        self._is_forward_only = True
        weights = frozenset[Any]([_WEIGHTS])
        self._sources: dict[int, frozenset[Any]] = self._new_table()
        self._sources |= {storage_address(t): weights if t.requires_grad else _NO_SOURCES for t in state.values()}
        for tensor, name in zip(inputs, functional.call.names, strict=True):
            self._sources[storage_address(tensor)] = frozenset([name])
        self._read_only: dict[int, str] = self._new_table()
        self._read_only |= {storage_address(tensor): name for name, tensor in state.items()}
        self._read_only |= {storage_address(inputs[i]): functional.call.names[i] for i in functional.unedited_inputs}
        self._parameters = {storage_address(state[name]) for name in functional.module_state.parameters}
        # For the memory of each tensor that requires a gradient: False for a leaf, which may be edited.
        self._carrying_gradient: dict[int, bool] = self._new_table()
        self._outside: list[weakref.ref[Tensor]] = []
        # Each storage from outside. Once it has been written to, it has a tensor over it and a copy of its old values.
        self._backups: dict[int, tuple[Tensor, Tensor] | None] = self._new_table()
        self.failure: tuple[str, set[str]] | None = None  # the module and the inputs of the operator that raised

    @contextlib.contextmanager
    def running(self, *, backward: bool = False) -> Iterator[None]:
        """Observes a run. With `backward`, edits in place pass, since autograd makes some that a forward may not."""
        self._is_forward_only = not backward
        with self, self.calls:
            yield

    def outside_tensors(self) -> list[Tensor]:
        """Returns the tensors that the forward read but neither was given nor made, and that outlive it."""
        return list({id(tensor): tensor for ref in self._outside if (tensor := ref()) is not None}.values())

    def start_again(self, kept: Iterable[Tensor]) -> None:
        """Puts the tensors from outside back, and marks what the last run computed from the batch or the weights."""
        self.undo_outside_writes()
        self.forget(list(self._backups))
        self._sources |= dict.fromkeys(self._backups, _NO_SOURCES)
        for storage in self._sources.keys() - set(map(storage_address, kept)):
            if self._sources.get(storage):
                self._sources[storage] = frozenset([_EARLIER_CALL])

    def has_written_outside(self) -> bool:
        return any(self._backups.values())

    def holds_data(self, nest: Any) -> bool:
        """Tells whether a tensor in it was computed from the batch or the weights."""
        return bool(self._sources_in(nest))

    def is_stale(self, nest: Any) -> bool:
        """Tells whether a tensor in it was computed from what the run before `start_again` kept."""
        return _EARLIER_CALL in self._sources_in(nest)

    def undo_outside_writes(self) -> None:
        for whole, old_values in list(filter(None, self._backups.values())):
            whole.data.copy_(old_values)

    def _run(self, call: OperatorCall) -> Any:
        if call.operator.is_higher_order:
            self._refuse(f"torch.{call.operator.name} is not built. Write it with Python's own loops")
        if call.operator.func is not _LIFT:
            self._inspect(call)
        sources = self._sources_of(call.operands) if call.operator.reads_values else _NO_SOURCES
        try:
            result = super()._run(call)
        except Exception as error:
            # An index error is the fault of the indices, not of what they index.
            is_index_error = isinstance(error, IndexError) or "out of bounds" in str(error)
            suspects = [t for t in call.operands if not t.is_floating_point()] if is_index_error else call.operands
            blamed = {source for source in self._sources_of(suspects) if isinstance(source, str)}
            self.failure = self._functional.module_state.running_label(), blamed
            raise
        if not is_running_a_model() and not self._parameters.isdisjoint(map(storage_address, call.operands)):
            self._carrying_gradient |= dict.fromkeys(map(storage_address, call.results), False)  # a run's own copy
        for storage in map(storage_address, call.results + call.written):
            self._sources[storage] = self._sources.get(storage, _NO_SOURCES) | sources
        return result

    def _sources_in(self, nest: Any) -> frozenset[Any]:
        return self._sources_of(t for t in tree_leaves(nest) if isinstance(t, Tensor) and t.layout is torch.strided)

    def _sources_of(self, tensors: Iterable[Tensor]) -> frozenset[Any]:
        return _NO_SOURCES.union(*filter(None, map(self._sources.get, map(storage_address, tensors))))

    def _inspect(self, call: OperatorCall) -> None:
        if call.kwargs.get("generator") is not None:
            self._refuse("it draws from a torch.Generator of its own. Leave it out, and set utils.seed instead")
        if call.operator.is_unknown_sampler:
            name = call.operator.name
            self._refuse(f"sampling with {name} is not built. Use torch.rand or torch.randn, or sample outside")
        for tensor in call.operands:
            storage = storage_address(tensor)
            if storage not in self._sources:
                self._sources[storage] = _NO_SOURCES
                self._backups[storage] = None
            if storage in self._backups:
                self._outside.append(weakref.ref(tensor))
            if tensor.requires_grad:
                self._carrying_gradient.setdefault(storage, not tensor.is_leaf or storage in self._backups)
        for tensor in call.written:
            self._inspect_write(tensor)

    def _inspect_write(self, tensor: Tensor) -> None:
        storage = storage_address(tensor)
        if storage in self._parameters:
            raise RunAgainError(edits_parameters=True)
        if storage in self._read_only:
            self._refuse(f"it edits the parameter {self._read_only[storage]!r} in place. Do that between steps")
        is_recorded = tensor.requires_grad and torch.is_grad_enabled()
        is_excused = is_recorded or not self._is_forward_only or self.calls.current in _EXPORTED_WHOLE
        if self._carrying_gradient.get(storage) and not is_excused:
            self._refuse(
                "it edits a tensor that carries a gradient in place, under no_grad or through detach() or .data. "
                "Edit a clone"
            )
        if storage in self._backups and self._backups[storage] is None:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._backups[storage] = whole, whole.clone()

    def _refuse(self, reason: str) -> None:
        refuse([f"{self._functional.module_state.running_label()}: {reason}."])
