"""The tensors that a model is given while it is traced."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ort_trainer._torch import compat
from ort_trainer._torch.tracing.lengths import is_only_for_lengths
from ort_trainer._torch.tracing.values import TensorType, Value


class View(NamedTuple):
    """A call of an operator whose results share their first operand's memory."""

    operator: Any
    args: Sequence[Any]  # after that operand
    kwargs: dict[str, Any]
    position: int | None = None  # among the results, if there is a list of them


@dataclass(eq=False, slots=True)
class Alias:
    """One way to see a piece of memory. The aliases of that memory form a tree, whose root sees all of it."""

    type: TensorType
    value: Value | None  # None after a write through another alias, until it is read again
    parent: "Alias | None" = None
    view: View | None = None  # makes it from its parent
    children: list["Alias"] = field(default_factory=list)
    may_be_copy: bool = False  # `reshape` and `contiguous` copy for some strides. That is settled at the first write
    tensor: Callable[[], Tensor | None] = lambda: None  # a weak reference

    def add_child(self, view: View, value: Value) -> "Alias":
        self.children.append(Alias(value.type, value, self, view))
        return self.children[-1]

    def root(self, *, within_autograd: bool = False) -> "Alias":
        """With `within_autograd`, it stops at the result of a `detach`."""
        alias = self
        while alias.parent is not None and not (within_autograd and alias._is_detached()):
            alias = alias.parent
        return alias

    def tree(self, *, within_autograd: bool = False) -> list["Alias"]:
        """Returns this alias and all that are made from it. With `within_autograd`, it crosses no `detach`."""
        aliases = [self]
        for alias in aliases:
            aliases += [child for child in alias.children if not (within_autograd and child._is_detached())]
        return aliases

    def _is_detached(self) -> bool:
        return self.view is not None and self.view.operator is torch.ops.aten.detach.default


class TracedTensor(Tensor):
    """Has a shape of symbols and no memory. It claims to be contiguous: `layouts.py` knows its true strides."""

    alias: Alias

    __module__ = "torch"  # opt_einsum and others choose their backend by it
    __torch_function__ = compat.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(alias: Alias, requires_grad: bool) -> "TracedTensor":
        kind = alias.type
        tensor: TracedTensor = compat.tensor_without_memory(
            TracedTensor, kind.shape, kind.strides, kind.dtype, requires_grad
        )
        tensor.alias = alias
        alias.tensor = weakref.ref(tensor)
        return tensor

    def become(self, other: "TracedTensor") -> None:
        """Takes the other's shape and memory, and keeps its own identity."""
        with compat.plain_tensors():
            self.data = other
            if self.requires_grad != other.requires_grad:
                self.requires_grad_(other.requires_grad)
        self.alias = other.alias
        self.alias.tensor = weakref.ref(self)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if operator is torch.ops.aten._has_compatible_shallow_copy_type.default:  # asked when `.data` is set
            return True
        raise RuntimeError("a tensor is used outside the thread or the forward pass that made it")

    def tolist(self) -> Any:
        if is_only_for_lengths():
            return self
        if has_torch_function((self,)):  # the modes see one call, as they do in an eager run
            return handle_torch_function(Tensor.tolist, (self,), self)
        return [row.tolist() for row in self.unbind()] if self.dim() else self.item()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __format__(self, specification: str) -> str:
        is_known = getattr(self.alias.value, "constant", None) is not None  # as in `experts[f"expert_{index}"]`
        return format(self.item(), specification) if is_known and not self.dim() else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.alias.type.shape)}, dtype={self.alias.type.dtype})"


def new_tensor(value: Value) -> TracedTensor:
    """Returns a tensor with memory of its own."""
    return TracedTensor.of(Alias(value.type, value), value.is_differentiable)
