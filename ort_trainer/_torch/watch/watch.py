"""Tells whether the Python state is still what a build read, and if not, which places differ."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import chain
from operator import getitem, is_
from typing import Any

import numpy as np
from torch import Tensor, nn

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.watch.places import MISSING, Answer, Entry, Item, Path, Place, Referent, Slot
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.values import MAX_ITEMS, array_fact, is_number, is_plain, plain_fact, tensor_fact
from ort_trainer._torch.watch.walk import Roots, Walk


class Watch:
    """A place is compared by its fact, except in three cases.

    A varying place may hold any number. An ignored place may hold anything of its type. The place of a tensor that
    the graph takes as an input may hold any tensor of that shape and type.
    """

    def __init__(self, roots: Roots, reads: Reads, weights: Mapping[str, Tensor], varying: list[Path]) -> None:
        self._roots, self._reads, self._varying = roots, reads, varying
        self._ignored: set[Path] = set()
        self._inputs: dict[Path, str] = {}
        self.know_weights(weights)

    def know_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = {id(tensor): name for name, tensor in weights.items()}

    def look(self) -> Walk:
        return Walk(self._roots, self._reads, self._ignored)

    def accept(self, walk: Walk, inputs: Mapping[str, Tensor]) -> None:
        """Takes this state as the one to compare with. `inputs` are the graph's tensors other than the weights."""
        names = {id(tensor): name for name, tensor in inputs.items()}
        places = walk.places
        self._inputs = {path: names[id(place.value)] for path, place in places.items() if id(place.value) in names}
        self._facts = self._facts_of(walk)
        self._numbers = [places.get(path) for path in self._varying]
        loose = {*self._varying, *self._ignored}
        unused = [place.value for place in places.values() if self._is_unused_tensor(place)]
        self.tripwire = Tripwire(walk, loose, self._ignored, unused)

    def numbers(self) -> list[Any]:
        """What the varying places hold now."""
        return [MISSING if place is None else place.read() for place in self._numbers]

    def numbers_in(self, walk: Walk) -> list[Any]:
        return [walk.places[path].value if path in walk.places else MISSING for path in self._varying]

    def inputs_in(self, walk: Walk) -> dict[str, Tensor]:
        found = {name: walk.places[path].value for path, name in self._inputs.items() if path in walk.places}
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}

    def differences(self, walk: Walk) -> dict[Path, Place | None]:
        """The outermost places that differ. One that is gone has None."""
        now, before = self._facts_of(walk), self._facts
        if now == before:
            return {}
        paths = {path for path in now.keys() | before.keys() if now.get(path, MISSING) != before.get(path, MISSING)}
        outermost = [path for path in chain(now, before) if path in paths and path[:-1] not in paths]
        return {path: walk.places.get(path) for path in outermost}

    def type_before(self, path: Path) -> type | None:
        return self._facts[path][0] if path in self._facts else None

    def ignore(self, paths: Iterable[Path], reads: Reads) -> None:
        """`reads` are those of the runs which showed that these places do not matter."""
        self._ignored.update(paths)
        self._reads = reads
        self._facts = self._facts_of(self.look())

    def varying_places(self) -> list[Place]:
        return [place for place in self._numbers if place is not None]

    def _is_unused_tensor(self, place: Place) -> bool:
        is_used = place.path in self._inputs or place.path in self._ignored or id(place.value) in self._weights
        return isinstance(place.value, Tensor) and not is_used

    def _facts_of(self, walk: Walk) -> dict[Path, tuple[Any, Hashable]]:
        facts = {path: (type(place.value), place.fact) for path, place in walk.places.items()}
        for path, place in walk.places.items():
            if path in self._ignored:
                facts[path] = type(place.value), None
            elif isinstance(place.value, Tensor) and place.first is place:
                facts[path] = type(place.value), self._tensor_fact(place)
        for path in self._varying:
            if path in facts and is_number(walk.places[path].value):
                facts[path] = float, None
        return facts

    def _tensor_fact(self, place: Place) -> Hashable:
        tensor = place.value
        if id(tensor) in self._weights:
            return self._weights[id(tensor)]
        if place.path in self._inputs:
            return tensor.dtype, tensor.shape, tensor.device, tensor.layout, tensor.requires_grad
        # No operator took it, but `tolist` may have.
        return Opaque(tensor), tensor_fact(tensor)


class Tripwire:
    """Whether every place holds the very object that it held. This runs in every step, so the loops stay inside C."""

    def __init__(self, walk: Walk, loose: Collection[Path], ignored: Collection[Path], tensors: list[Tensor]) -> None:
        places = [place for path, place in walk.places.items() if path not in loose]
        containers = [place.value for place in walk.containers]
        # Globals gain names all the time, and the ones that count are places.
        objects = [namespace for owner, namespace in walk.namespaces if owner.value is not None]
        self._empty = [collection for collection in (*containers, *objects) if not collection]
        self._sized = [collection for collection in (*containers, *objects) if collection]
        self._sizes = list(map(len, self._sized))

        items = [place for place in places if isinstance(place, Item | Entry) and place.value is not MISSING]
        self._holders, self._keys = [place.holder for place in items], [place.key for place in items]
        self._items = [place.value for place in items]

        slots = [place for place in places if isinstance(place, Slot) and place.value is not MISSING]
        modules = [place.value for place in places if isinstance(place.value, nn.Module) and place.first is place]
        self._owners = [place.holder for place in slots] + modules
        self._names = [place.key for place in slots] + ["__class__"] * len(modules)
        self._attributes = [place.value for place in slots] + list(map(type, modules))

        self._keyed = [c for c in containers if isinstance(c, dict | set) and 0 < len(c) <= MAX_ITEMS]
        self._members = list(chain.from_iterable(self._keyed))
        self._tensors, self._writes = tensors, list(map(tensor_fact, tensors))
        self._asked: list[Place] = [place for place in places if isinstance(place, Answer | Referent)]
        self._asked += [place for place in places if isinstance(place, Slot) and place.value is MISSING]
        self._arrays = [place for place in places if isinstance(place.value, np.ndarray) and place.first is place]
        self._typed = [walk.places[path] for path in ignored if path in walk.places]
        self._has_rare = any((self._keyed, tensors, self._asked, self._arrays, self._typed))

    def is_intact(self) -> bool:
        try:
            return (
                not any(self._empty)
                and list(map(len, self._sized)) == self._sizes
                and (not self._has_rare or self._rare_kinds_hold())
                and all(map(is_, map(getitem, self._holders, self._keys), self._items))
                and all(map(is_, map(getattr, self._owners, self._names), self._attributes))
            )
        except (LookupError, AttributeError, ValueError):  # something was deleted
            return False

    def _rare_kinds_hold(self) -> bool:
        return (
            all(map(is_, chain.from_iterable(self._keyed), self._members))
            and list(map(tensor_fact, self._tensors)) == self._writes
            and all(_is_same_answer(place.read(), place.value) for place in self._asked)
            and all(array_fact(place.value) == place.fact for place in self._arrays)
            and all(type(place.read()) is type(place.value) for place in self._typed)
        )


def _is_same_answer(now: Any, before: Any) -> bool:
    return now is before or (is_plain(now) and plain_fact(now) == plain_fact(before))
