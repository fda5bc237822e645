"""The tensors that a forward leaves in Python state for its caller, such as an auxiliary loss or a hook's features.

A graph for a `Caller` has them as further outputs, and each call puts them where the forward would have.
"""

import enum
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ort_trainer._torch.watch.places import Path, Place, Variable
from ort_trainer._torch.watch.walk import Walk


class Kind(enum.Enum):
    ASSIGN = enum.auto()  # a variable
    APPEND = enum.auto()  # to a list
    REFILL = enum.auto()  # a list
    UPDATE = enum.auto()  # items of a dict


class Store(NamedTuple):
    kind: Kind
    path: Path

    def locate(self, walk: Walk) -> Place | None:
        """Finds the place. A walk has none for an attribute that is absent, or that nothing reads."""
        if self.path in walk.places or self.kind is not Kind.ASSIGN:
            return walk.places.get(self.path)
        owners = (found for found in walk.namespaces if found[0].path == self.path[:-1])
        return next((Variable(owner, namespace, self.path[-1]) for owner, namespace in owners), None)

    def apply(self, place: Place, value: Any) -> None:
        """Repeats the write, with the value that `Collector.stored` has given for it."""
        if self.kind is Kind.ASSIGN:
            place.write(value)
        elif self.kind is Kind.UPDATE:
            place.read().update(value)
        else:
            if self.kind is Kind.REFILL:
                place.read().clear()
            place.read().extend(value)


class Collector:
    """Notes what the places hold before a run, to tell afterwards what it has stored."""

    def __init__(self, stores: Sequence[Store], walk: Walk) -> None:
        self._found = []
        for store in stores:
            place = store.locate(walk)
            assert place is not None
            self._found.append((store.kind, place, None if store.kind is Kind.ASSIGN else place.read().copy()))

    def stored(self) -> list[Any]:
        return [new_part(kind, before, place.read()) for kind, place, before in self._found]


def new_part(kind: Kind, before: Any, now: Any) -> Any:
    if kind is Kind.UPDATE:
        return {key: item for key, item in now.items() if key not in before or before[key] is not item}
    if kind is Kind.ASSIGN:
        return now
    assert isinstance(now, list | deque)
    return list(now)[len(before) if kind is Kind.APPEND else 0 :]
