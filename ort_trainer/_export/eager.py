"""Runs the subject in PyTorch with its randomness pinned, watching every operator for what an export would lose."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ort_trainer._export.randomness import IN_PLACE_SAMPLERS, SAMPLERS, is_random
from ort_trainer._export.subject import Subject
from ort_trainer._graph.passes import refuse
from ort_trainer._runtime.noise import pinned_noise

# The source of whatever is computed from trainable weights.
_WEIGHTS = ""

# These clamp a tensor of their own under no_grad, which their rewrites account for.
_EXPORTED_WHOLE = (torch.cosine_similarity, torch.nn.functional.gaussian_nll_loss)


def _pinned_draw(distribution: Any, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(pinned_noise(distribution, math.prod(shape))).reshape(tuple(shape))


class PinnedRandomness(TorchDispatchMode):
    """Samples from the draws that a graph is fed when it is checked. PyTorch's generators stay as they are."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SAMPLERS:
            return SAMPLERS[func](_pinned_draw, *args, **kwargs)
        if func in IN_PLACE_SAMPLERS:
            return args[0].copy_(IN_PLACE_SAMPLERS[func](_pinned_draw, *args, **kwargs))
        return func(*args, **kwargs)


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(*nests: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nests) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


class _CallTracker(TorchFunctionMode):
    """Knows the running PyTorch function."""

    current: Any = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.current = function
        return function(*args, **(kwargs or {}))


class Observer(PinnedRandomness):
    """Follows which inputs each tensor is computed from, finds tensors from outside, and refuses unsafe writes."""

    supports_higher_order_operators = True  # so that it gets to refuse them

    def __init__(self, subject: Subject, state: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._subject = subject
        self.calls = _CallTracker()  # to be entered as well
        self._sources = {_memory(t): frozenset([_WEIGHTS] if t.requires_grad else []) for t in state.values()}
        self._sources |= {_memory(t): frozenset([name]) for t, name in zip(inputs, subject.call.names, strict=True)}
        self._read_only = {_memory(tensor): name for name, tensor in state.items()}
        self._carrying_gradient: set[StorageWeakRef] = set()
        self._outside: list[weakref.ref[Tensor]] = []
        self._backups: dict[StorageWeakRef, tuple[Tensor, Tensor] | None] = {}
        self._stale: set[StorageWeakRef] = set()
        self.failure: tuple[str, set[str]] | None = None  # the module and the inputs of the operator that raised

    def outside_tensors(self) -> list[Tensor]:
        """The tensors that the forward read but neither was given nor made, and that outlive it."""
        return [tensor for reference in self._outside if (tensor := reference()) is not None]

    def start_again(self, kept: Iterable[Tensor]) -> None:
        """From now on, refuses to read what the last run computed from the batch or the weights."""
        self._stale = {memory for memory, sources in self._sources.items() if sources} - set(map(_memory, kept))

    def undo_outside_writes(self) -> None:
        for backup in self._backups.values():
            if backup is not None:
                backup[0].data.copy_(backup[1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            self._refuse(f"torch.{func.name()} is not built. Compute both sides and choose with torch.where")
        operands = _tensors(args, kwargs)
        if func is not torch.ops.aten.lift_fresh.default:
            self._inspect(func, args, kwargs, operands)
        reads_values = not func.name().startswith("aten::new_") and not func.name().endswith("_like")
        sources = frozenset().union(*(self._sources.get(_memory(t), ()) for t in operands if reads_values))
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        except Exception as error:
            # An index error is the fault of the indices, not of what they index.
            is_index_error = isinstance(error, IndexError) or "out of bounds" in str(error)
            suspects = [t for t in operands if not t.is_floating_point()] if is_index_error else operands
            blamed = set().union(*(self._sources.get(_memory(tensor), ()) for tensor in suspects)) - {_WEIGHTS}
            self.failure = self._subject.inventory.running_module(), blamed
            raise
        for memory in map(_memory, _tensors(result)):
            self._sources[memory] = self._sources.get(memory, frozenset()) | sources
        return result

    def _inspect(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> None:
        if kwargs.get("generator") is not None:
            self._refuse("it draws from a torch.Generator of its own. Leave it out, and set utils.seed instead")
        if is_random(func) and func not in SAMPLERS and func not in IN_PLACE_SAMPLERS:
            self._refuse(f"sampling with {func.name()} is not built. Use torch.rand or torch.randn, or sample outside")
        for tensor in operands:
            memory = _memory(tensor)
            if memory not in self._sources:
                self._sources[memory] = frozenset()
                self._backups[memory] = None
            if memory in self._backups:
                self._outside.append(weakref.ref(tensor))
            if memory in self._stale:
                self._refuse("it reads a tensor that its previous call kept. Use a buffer, or pass that state in")
            if tensor.requires_grad:
                self._carrying_gradient.add(memory)
        for tensor in _written(func, args, kwargs):
            self._inspect_write(tensor)

    def _inspect_write(self, tensor: Tensor) -> None:
        memory = _memory(tensor)
        if memory in self._read_only:
            self._refuse(f"it edits the parameter {self._read_only[memory]!r} in place. Do that between steps")
        is_recorded = tensor.requires_grad and torch.is_grad_enabled()
        if memory in self._carrying_gradient and not is_recorded and self.calls.current not in _EXPORTED_WHOLE:
            self._refuse(
                "it edits a tensor that carries a gradient in place, under no_grad or through detach() or .data. "
                "Edit a clone"
            )
        if memory in self._backups and self._backups[memory] is None:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._backups[memory] = whole, whole.clone()

    def _refuse(self, reason: str) -> None:
        refuse([f"{self._subject.inventory.running_module()}: {reason}."])


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if func is torch.ops.aten.native_batch_norm.default:  # its schema does not own up to the running statistics
        return _tensors(args[3:5]) if args[5] else []
    if not func._schema.is_mutable or func is torch.ops.aten.detach_.default:
        return []
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return _tensors([given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write])
