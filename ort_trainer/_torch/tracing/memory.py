"""Keeps tensors that share memory in step, although the graph writes nothing in place."""

from collections.abc import Callable

import torch

from ort_trainer._torch.tracing import inverses
from ort_trainer._torch.tracing.layouts import Layouts
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.symbols import example_of, is_one, require_same
from ort_trainer._torch.tracing.tensor import Alias, new_tensor
from ort_trainer._torch.tracing.values import Value


class Memory:
    def __init__(self, recorder: Recorder, layouts: Layouts, trace: Callable[..., Value]) -> None:
        """`trace(function, *args)` traces a function of tensors, and returns the value of its result."""
        self._recorder = recorder
        self._layouts = layouts
        self._trace = trace

    def read(self, alias: Alias) -> Value:
        if alias.value is None:
            assert alias.parent is not None
            with torch.enable_grad():
                alias.value = self._trace(inverses.apply, alias.view, new_tensor(self.read(alias.parent)))
        return alias.value

    def write(self, target: Alias, value: Value) -> None:
        """Carries the value up to the root. The other aliases are made from that again when they are read."""
        for size, new_size in zip(target.type.shape, value.type.shape, strict=True):
            require_same(size, new_size)  # an operand may not broadcast the tensor that is written to
        self._separate_copies(target.root())
        tracked = target.root(within_autograd=True)
        is_unseen = tracked.parent is not None or not torch.is_grad_enabled()
        before = self.read(target.root()) if is_unseen else None
        alias = target
        written = {alias: value}
        while alias.parent is not None:
            if alias is tracked:
                value = self._recorder.without_gradient(value)
            base = new_tensor(self.read(alias.parent))
            value = self._trace(inverses.written_back, alias.view, base, new_tensor(value))
            alias = alias.parent
            written[alias] = value
        for other in alias.tree():
            other.value = written.get(other)
        if before is not None and before.is_differentiable:
            for other in alias.tree():
                other.value = None
            alias.value = self.with_gradient_of(before, value)
        if written[tracked].is_differentiable:
            for other in tracked.tree(within_autograd=True):
                if (tensor := other.tensor()) is not None and not tensor.requires_grad:
                    tensor.requires_grad_()

    def with_gradient_of(self, old: Value, new: Value) -> Value:
        """Returns a leaf's value after an edit that autograd does not see. Its gradient goes on to the old value."""
        if old in self._recorder.leaves:  # nothing lies behind it, and the next read makes another
            return new
        if not old.is_leaf:
            raise NotImplementedError("it edits a tensor that carries a gradient in place, without autograd")
        with torch.enable_grad():
            edited = self._trace(lambda x, data: data + (x - x.detach()), new_tensor(old), new_tensor(new))
        edited.is_leaf = True
        return edited

    def _separate_copies(self, root: Alias) -> None:
        """Gives memory of their own to the results of `reshape` and `contiguous` that are copies in PyTorch."""
        for alias in [alias for alias in root.tree() if alias.may_be_copy]:
            assert alias.parent is not None
            assert alias.view is not None
            alias.may_be_copy = False
            is_copy = self._layouts.is_copy(alias.parent, alias.view)
            for size in alias.parent.type.shape:
                if example_of(size) == 1 or (is_copy and example_of(size) is not None):
                    is_one(size)  # a guard, since PyTorch ignores the stride of an axis of size 1
            if is_copy:
                self.read(alias)
                alias.parent.children.remove(alias)
                alias.parent = alias.view = None
