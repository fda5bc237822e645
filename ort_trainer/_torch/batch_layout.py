"""Splits the arguments of a step into tensors, which a graph takes, and the rest, which is Python state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ort_trainer._base import nesting
from ort_trainer._base.nesting import Constant, Container, Layout, Named, Opaque
from ort_trainer._torch.tensors import TENSOR_TYPES
from ort_trainer._torch.watch.values import is_plain, plain_summary

_OTHER = Named("")


@dataclass
class SplitBatch:
    is_in_optimizer: Callable[[Tensor], bool]  # a weight that is passed in is state, and no input
    tensors: list[Any] = field(default_factory=list)
    others: list[Any] = field(default_factory=list)  # the largest parts that hold no tensor

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layout:
        """Collects the parts, and returns their layout. A single container may be the whole batch, so it is opened."""
        is_single = len(args) == 1 and not kwargs
        return Container(tuple, None, (self._split(args, 2 if is_single else 1), self._split(kwargs, 1)))

    def _split(self, value: Any, open_levels: int = 0) -> Layout:
        if isinstance(value, TENSOR_TYPES) and not self._is_weight(value):
            self.tensors.append(value)
            return None
        if value is None or isinstance(value, bool):
            return Constant(type(value), value)
        if (contents := nesting.children_of(value)) is not None:
            keys, items = contents
            tensor_count, other_count = len(self.tensors), len(self.others)
            children = tuple([self._split(item, open_levels - 1) for item in items])
            if open_levels > 0 or len(self.tensors) > tensor_count:
                return Container(type(value), keys, children)
            del self.others[other_count:]
        self.others.append(value)
        return _OTHER

    def _is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and self.is_in_optimizer(value)


def is_same(a: Any, b: Any) -> bool:
    """Tells whether two of the other parts are alike to any model."""
    return a is b or nesting.split(a, [], _summary) == nesting.split(b, [], _summary)


def with_names(layout: Layout, prefix: str, names: list[str]) -> Layout:
    """Names each of the other parts, as in `batch['path']`, and appends the names."""
    if isinstance(layout, Named):
        names.append(f"{prefix} of loss_fn" if prefix in names else prefix)  # the model may take a `label` too
        return Named(names[-1])
    if not isinstance(layout, Container):
        return layout
    pairs = zip(layout.keys or range(len(layout.children)), layout.children, strict=True)
    return layout._replace(children=tuple([with_names(child, f"{prefix}[{key!r}]", names) for key, child in pairs]))


def _summary(value: Any) -> Constant:
    return Constant(type(value), plain_summary(value) if is_plain(value) else Opaque(value))
