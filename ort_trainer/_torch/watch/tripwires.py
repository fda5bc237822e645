"""Quick tests of whether objects are still the very same. They run in every step, so their loops stay inside C."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._torch.watch.places import MISSING, Getter, Item, Path, Place, Referent, Slot, StoredItem, Variable
from ort_trainer._torch.watch.values import MAX_ITEMS, array_summary, is_plain, plain_summary, tensor_summary
from ort_trainer._torch.watch.walk import Walk

_address = Tensor.data_ptr
_shape = attrgetter("shape")
_is_contiguous = Tensor.is_contiguous


def make_contiguous(tensors: Iterable[Tensor]) -> None:
    """Gives each tensor contiguous storage, in place, since the runtime knows no strides and no lazy conjugates."""
    for tensor in tensors:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


class StorageTripwire:
    """Makes tensors contiguous, keeps their storage alive, and tells when a tensor has left it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        make_contiguous(self._tensors)
        self._kept_alive = [tensor.detach() for tensor in self._tensors]
        self._addresses = list(map(_address, self._tensors))
        self._shapes = list(map(_shape, self._tensors))

    def moved(self) -> bool:
        return list(map(_address, self._tensors)) != self._addresses

    def reshaped(self) -> bool:
        return list(map(_shape, self._tensors)) != self._shapes or not all(map(_is_contiguous, self._tensors))


class ContentsTripwire:
    """Tells when lists or dicts have ceased to hold the very same objects."""

    def __init__(self, collections: Iterable[Collection[Any]]) -> None:
        collections = list(collections)
        self._empty = [collection for collection in collections if not collection]
        self._filled = [c.values() if isinstance(c, dict) else c for c in collections if c]
        self._filled.append([object()])  # so that a longer or shorter sequence differs in some position
        self._contents = list(chain.from_iterable(self._filled))

    def changed(self) -> bool:
        return any(self._empty) or not all(map(is_, chain.from_iterable(self._filled), self._contents))


class PlacesTripwire:
    """Tells whether each place of a walk still holds the very object that it held."""

    def __init__(self, walk: Walk, varying: Collection[Path], ignored: Collection[Path], tensors: list[Tensor]) -> None:
        """Leaves out the `varying` places, tests only the type in `ignored` ones, and notices writes to `tensors`."""
        left_out = {*varying, *ignored}
        places = [place for path, place in walk.places.items() if path not in left_out]
        containers = [place.value for place in walk.containers]
        # Globals, which have no owner, gain names all the time. Those that count are places.
        namespaces = [namespace for owner, namespace in walk.namespaces if owner.value is not None]
        self._empty = [collection for collection in (*containers, *namespaces) if not collection]
        self._filled = [collection for collection in (*containers, *namespaces) if collection]
        self._lengths = list(map(len, self._filled))

        items = [place for place in places if type(place) in (Item, Variable) and place.value is not MISSING]
        self._holders = [place.holder for place in items]
        self._keys = [place.key for place in items]
        self._items = [place.value for place in items]

        slots = [place for place in places if isinstance(place, Slot) and place.value is not MISSING]
        modules = [place.value for place in places if isinstance(place.value, nn.Module) and place.first is place]
        self._owners = [place.holder for place in slots] + modules
        self._names = [place.key for place in slots] + ["__class__"] * len(modules)
        self._attributes = [place.value for place in slots] + list(map(type, modules))

        self._keyed = [c for c in containers if isinstance(c, dict | set) and 0 < len(c) <= MAX_ITEMS]
        self._members = list(chain.from_iterable(self._keyed))
        self._tensors = tensors
        self._tensor_summaries = list(map(tensor_summary, tensors))
        self._read_anew: list[Place] = [place for place in places if isinstance(place, Getter | Referent | StoredItem)]
        self._read_anew += [place for place in places if isinstance(place, Slot) and place.value is MISSING]
        self._arrays = [place for place in places if isinstance(place.value, np.ndarray) and place.first is place]
        self._ignored = [walk.places[path] for path in ignored if path in walk.places]
        self._has_rare_kinds = any((self._keyed, tensors, self._read_anew, self._arrays, self._ignored))

    def is_intact(self) -> bool:
        try:
            return (
                not any(self._empty)
                and list(map(len, self._filled)) == self._lengths
                and (not self._has_rare_kinds or self._rare_kinds_are_intact())
                and all(map(is_, map(getitem, self._holders, self._keys), self._items))
                and all(map(is_, map(getattr, self._owners, self._names), self._attributes))
            )
        except (LookupError, AttributeError, ValueError):  # something was deleted
            return False

    def _rare_kinds_are_intact(self) -> bool:
        return (
            all(map(is_, chain.from_iterable(self._keyed), self._members))
            and list(map(tensor_summary, self._tensors)) == self._tensor_summaries
            and all(_is_same(place.read(), place.value) for place in self._read_anew)
            and all(array_summary(place.value) == place.summary for place in self._arrays)
            and all(type(place.read()) is type(place.value) for place in self._ignored)
        )


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (is_plain(now) and plain_summary(now) == plain_summary(before))
