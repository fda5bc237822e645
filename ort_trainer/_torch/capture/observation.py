"""Runs the subject in PyTorch with its randomness pinned, watching every operator for what an export would lose."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ort_trainer._graph.passes import refuse
from ort_trainer._torch.capture.fingerprints import Fingerprints, memory_of, tensors_in, written_by
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.compat import HigherOrderOperator
from ort_trainer._torch.operators.randomness import IN_PLACE_SAMPLERS, SAMPLERS, is_random

# The source of whatever is computed from trainable weights.
_WEIGHTS = ""
# The source of what an earlier call computed from the batch or the weights.
_STALE = " "

_READERS = (Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__float__, Tensor.__int__, Tensor.__array__)
# These clamp a tensor of their own under no_grad, which their rewrites account for.
_EXPORTED_WHOLE = (torch.cosine_similarity, torch.nn.functional.gaussian_nll_loss)


class _CallTracker(TorchFunctionMode):
    """Knows the running PyTorch function, and whether values have left their tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.current: Any = None
        self.has_read_data = False  # into Python
        self.integers_read: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.current = function
        self.has_read_data |= function in _READERS
        result = function(*args, **(kwargs or {}))
        if function in _READERS and type(result) is int:
            self.integers_read.add(result)
        return result


class Observer(Fingerprints):
    """Follows which inputs each tensor is computed from, finds tensors from outside, and refuses unsafe writes."""

    supports_higher_order_operators = True  # so that it gets to refuse them

    def __init__(self, functional: FunctionalModel, state: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__([*state.values(), *inputs])
        self._functional = functional
        self.calls = _CallTracker()
        self._inspects = True
        self._sources = {memory_of(t): frozenset([_WEIGHTS] if t.requires_grad else []) for t in state.values()}
        self._sources |= {
            memory_of(t): frozenset([name]) for t, name in zip(inputs, functional.call.names, strict=True)
        }
        self._read_only = {memory_of(tensor): name for name, tensor in state.items()}
        self._carrying_gradient: set[StorageWeakRef] = set()
        self._outside: list[weakref.ref[Tensor]] = []
        self._backups: dict[StorageWeakRef, tuple[Tensor, Tensor] | None] = {}
        self.failure: tuple[str, set[str]] | None = None  # the module and the inputs of the operator that raised

    @contextlib.contextmanager
    def running(self, *, backward: bool = False) -> Iterator[None]:
        """Autograd itself writes in ways that a forward may not, so a run with a backward pass is not inspected."""
        self._inspects = not backward
        with self, self.calls:
            yield

    def outside_tensors(self) -> list[Tensor]:
        """The tensors that the forward read but neither was given nor made, and that outlive it."""
        return [tensor for reference in self._outside if (tensor := reference()) is not None]

    def start_again(self, kept: Iterable[Tensor]) -> None:
        """Puts the tensors from outside back, and marks what the last run computed from the batch or the weights."""
        self.undo_outside_writes()
        self.forget(self._backups)
        self._sources |= dict.fromkeys(self._backups, frozenset())
        for memory in self._sources.keys() - set(map(memory_of, kept)):
            self._sources[memory] = frozenset([_STALE] if self._sources[memory] else [])

    def holds_data(self, nest: Any) -> bool:
        """Whether a tensor in it was computed from the batch or the weights."""
        return any(self._sources.get(memory_of(tensor)) for tensor in tensors_in(nest))

    def is_stale(self, nest: Any) -> bool:
        """Whether a tensor in it was computed from what the run before `start_again` kept."""
        return any(_STALE in self._sources.get(memory_of(tensor), ()) for tensor in tensors_in(nest))

    def undo_outside_writes(self) -> None:
        for backup in self._backups.values():
            if backup is not None:
                backup[0].data.copy_(backup[1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            self._refuse(f"torch.{func.name()} is not built. Compute both sides and choose with torch.where")
        operands = tensors_in(args, kwargs)
        if func is not torch.ops.aten.lift_fresh.default:
            self._inspect(func, args, kwargs, operands)
        reads_values = not func.name().startswith("aten::new_") and not func.name().endswith("_like")
        sources = frozenset().union(*(self._sources.get(memory_of(t), ()) for t in operands if reads_values))
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        except Exception as error:
            # An index error is the fault of the indices, not of what they index.
            is_index_error = isinstance(error, IndexError) or "out of bounds" in str(error)
            suspects = [t for t in operands if not t.is_floating_point()] if is_index_error else operands
            blamed = set().union(*(self._sources.get(memory_of(tensor), ()) for tensor in suspects)) - {
                _WEIGHTS,
                _STALE,
            }
            self.failure = self._functional.module_state.running_module(), blamed
            raise
        for memory in map(memory_of, tensors_in(result, written_by(func, args, kwargs))):
            self._sources[memory] = self._sources.get(memory, frozenset()) | sources
        return result

    def _inspect(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> None:
        if kwargs.get("generator") is not None:
            self._refuse("it draws from a torch.Generator of its own. Leave it out, and set utils.seed instead")
        if is_random(func) and func not in SAMPLERS and func not in IN_PLACE_SAMPLERS:
            self._refuse(f"sampling with {func.name()} is not built. Use torch.rand or torch.randn, or sample outside")
        for tensor in operands:
            memory = memory_of(tensor)
            if memory not in self._sources:
                self._sources[memory] = frozenset()
                self._backups[memory] = None
            if memory in self._backups:
                self._outside.append(weakref.ref(tensor))
            if tensor.requires_grad:
                self._carrying_gradient.add(memory)
        for tensor in written_by(func, args, kwargs):
            self._inspect_write(tensor)

    def _inspect_write(self, tensor: Tensor) -> None:
        memory = memory_of(tensor)
        if memory in self._read_only:
            self._refuse(f"it edits the parameter {self._read_only[memory]!r} in place. Do that between steps")
        is_recorded = tensor.requires_grad and torch.is_grad_enabled()
        is_excused = is_recorded or not self._inspects or self.calls.current in _EXPORTED_WHOLE
        if memory in self._carrying_gradient and not is_excused:
            self._refuse(
                "it edits a tensor that carries a gradient in place, under no_grad or through detach() or .data. "
                "Edit a clone"
            )
        if memory in self._backups and self._backups[memory] is None:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._backups[memory] = whole, whole.clone()

    def _refuse(self, reason: str) -> None:
        refuse([f"{self._functional.module_state.running_module()}: {reason}."])
