"""The tripwires for tensors' storage, and for the places of a walk."""

from collections.abc import Collection, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._runtime.tripwire import Tripwire
from ort_trainer._torch.watch.places import MISSING, Getter, Item, Path, Place, Referent, Slot, StoredItem, Variable
from ort_trainer._torch.watch.values import MAX_ITEMS, array_summary, is_plain, plain_summary, tensor_summary
from ort_trainer._torch.watch.walk import Walk

_shape = attrgetter("shape")


def make_contiguous(tensors: Iterable[Tensor]) -> None:
    """Gives each tensor contiguous storage, in place, since the runtime knows no strides and no lazy conjugates."""
    for tensor in tensors:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def address_tripwire(tensors: Collection[Tensor]) -> Tripwire:
    """Makes tensors contiguous, keeps their storage alive, and tells when a tensor has left it."""
    make_contiguous(tensors)
    tripwire = Tripwire()
    tripwire.keep_alive(tensor.detach() for tensor in tensors)
    tripwire.hold_results(Tensor.data_ptr, tensors)
    return tripwire


def storage_tripwire(tensors: Collection[Tensor]) -> Tripwire:
    """Also tells when a tensor has another shape or order in the same storage."""
    tripwire = address_tripwire(tensors)
    tripwire.hold_results(_shape, tensors)
    tripwire.hold_results(Tensor.is_contiguous, tensors)
    return tripwire


def places_tripwire(
    walk: Walk, varying: Collection[Path], ignored: Collection[Path], tensors: list[Tensor]
) -> Tripwire:
    """Tells whether each place of a walk still holds the very object that it held.

    It leaves out the `varying` places, tests only the type in `ignored` ones, and notices writes to `tensors`.
    """
    left_out = {*varying, *ignored}
    places = [place for path, place in walk.places.items() if path not in left_out]
    tripwire = Tripwire()
    tripwire.hold_lengths(place.value for place in walk.containers)
    # Globals, which have no owner, gain names all the time. Those that count are places.
    tripwire.hold_lengths(namespace for owner, namespace in walk.namespaces if owner.value is not None)
    for place in places:
        if type(place) in (Item, Variable) and place.value is not MISSING:
            tripwire.expect_item(place.holder, place.key, place.value)
        elif isinstance(place, Slot) and place.value is not MISSING:
            tripwire.expect_attribute(place.holder, place.key, place.value)
        if isinstance(place.value, nn.Module) and place.first is place:
            tripwire.hold_results(type, [place.value])
    rare = _RareKinds(walk, places, ignored, tensors)
    if any(vars(rare).values()):
        tripwire.add_test(rare.are_intact)
    return tripwire


class _RareKinds:
    """What most models have none of."""

    def __init__(self, walk: Walk, places: list[Place], ignored: Collection[Path], tensors: list[Tensor]) -> None:
        containers = [place.value for place in walk.containers]
        self._keyed = [c for c in containers if isinstance(c, dict | set) and 0 < len(c) <= MAX_ITEMS]
        self._members = list(chain.from_iterable(self._keyed))
        self._tensors = tensors
        self._tensor_summaries = list(map(tensor_summary, tensors))
        self._read_anew: list[Place] = [place for place in places if isinstance(place, Getter | Referent | StoredItem)]
        self._read_anew += [place for place in places if isinstance(place, Slot) and place.value is MISSING]
        self._arrays = [place for place in places if isinstance(place.value, np.ndarray) and place.first is place]
        self._ignored = [walk.places[path] for path in ignored if path in walk.places]

    def are_intact(self) -> bool:
        return (
            all(map(is_, chain.from_iterable(self._keyed), self._members))
            and list(map(tensor_summary, self._tensors)) == self._tensor_summaries
            and all(_is_same(place.read(), place.value) for place in self._read_anew)
            and all(array_summary(place.value) == place.summary for place in self._arrays)
            and all(type(place.read()) is type(place.value) for place in self._ignored)
        )


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (is_plain(now) and plain_summary(now) == plain_summary(before))
