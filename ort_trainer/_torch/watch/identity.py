"""Notices changes between steps. It runs in every step, so all loops stay inside C."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

_address, _shape, _is_contiguous = Tensor.data_ptr, attrgetter("shape"), Tensor.is_contiguous


class MemoryWatch:
    """Keeps the memory of bound tensors alive, and tells when one of them no longer matches it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        for tensor in self._tensors:
            if not tensor.is_contiguous():
                tensor.data = tensor.data.contiguous()  # the runtime knows no strides
        self._memory = [tensor.detach() for tensor in self._tensors]
        self._addresses = list(map(_address, self._tensors))
        self._shapes = list(map(_shape, self._tensors))

    def moved(self) -> bool:
        return list(map(_address, self._tensors)) != self._addresses

    def reshaped(self) -> bool:
        return list(map(_shape, self._tensors)) != self._shapes or not all(map(_is_contiguous, self._tensors))


class ContentsWatch:
    """Tells when lists or dicts no longer hold the very same objects."""

    def __init__(self, collections: Iterable[Collection[Any]]) -> None:
        collections = list(collections)
        self._empty = [collection for collection in collections if not collection]
        self._filled = [c.values() if isinstance(c, dict) else c for c in collections if c]
        self._filled.append([object()])  # so that a longer or shorter sequence differs in some place
        self._contents = list(chain.from_iterable(self._filled))

    def changed(self) -> bool:
        return any(self._empty) or not all(map(is_, chain.from_iterable(self._filled), self._contents))
