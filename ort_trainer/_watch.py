"""Notices changes between steps. It runs in every step, so all loops stay inside C."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor

_shape = attrgetter("shape")


class MemoryWatch:
    """Keeps the memory of bound tensors alive, and tells when one of them has moved."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        for tensor in self._tensors:
            if not tensor.is_contiguous():
                tensor.data = tensor.data.contiguous()  # the runtime knows no strides
        self._memory = [tensor.detach() for tensor in self._tensors]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._shapes = list(map(_shape, self._tensors))

    def moved(self) -> bool:
        tensors = self._tensors
        return (
            list(map(Tensor.data_ptr, tensors)) != self._addresses
            or list(map(_shape, tensors)) != self._shapes
            or not all(map(Tensor.is_contiguous, tensors))
        )


class ContentsWatch:
    """Tells when lists or dict views no longer hold the very same objects."""

    def __init__(self, collections: Iterable[Iterable[Any]]) -> None:
        self._collections = list(collections)
        self._contents = list(chain.from_iterable(self._collections))  # held, so that no id is used again
        self._ids = list(map(id, self._contents))

    def changed(self) -> bool:
        return list(map(id, chain.from_iterable(self._collections))) != self._ids
