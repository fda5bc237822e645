"""Finds what an eager run or a trace has written to Python state, and takes it back."""

import contextlib
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from operator import is_
from typing import Any

import numpy as np
from torch import nn

from ort_trainer._torch.watch.places import MISSING, Item, Path, Place, Slot, Variable
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.values import CONTAINERS, MAX_ARRAY_BYTES, array_summary
from ort_trainer._torch.watch.walk import Roots, Walk

_MODULE_TABLES = (dict, OrderedDict, set)


class Undo(Walk, contextlib.AbstractContextManager["Undo"]):
    """A walk that keeps copies. As a context manager, it restores them on the way out."""

    def __init__(self, roots: Roots, reads: Reads) -> None:
        self._postponed: defaultdict[Hashable, list[Place]] = defaultdict(list)
        self._contents: dict[int, tuple[Place, Any]] = {}  # of containers and arrays, by id
        self._variables: dict[int, tuple[Place, Mapping[str, Any], dict[str, Any]]] = {}  # of namespaces, by id
        self._with_postponed_names: set[int] = set()  # the ids of those places
        # The empty containers among the modules' attributes, which are most of all: each with its owner and name.
        self._empty: list[tuple[Any, Place, str]] = []
        with reads.paused():
            super().__init__(roots, reads)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records the reads of a run, and extends the walk to each new place before the code that names it runs."""
        with self._reads.recording(self._follow):
            yield

    def changes(self) -> list[Place]:
        """Returns the changed places, each with its earlier value. A container with other keys counts as one."""
        with self._reads.paused():
            changed = [*self._changed_variables()]
            for place, before in self._changed_contents():
                changed += [place] if isinstance(before, np.ndarray) else self._changed_items(place, before)
        return changed

    def contents_before(self, container: Any) -> Any:
        """Returns the copy of a container, or None if it is none that the walk has met."""
        return self._contents.get(id(container), (None, None))[1]

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        with self._reads.paused():
            for place in list(self._changed_variables()):
                place.write(place.value)
            for place, before in self._changed_contents():
                if isinstance(before, np.ndarray):
                    place.value[...] = before
                else:
                    _refill(place.value, before)

    def remove(self, paths: Iterable[Path]) -> None:
        """Deletes these items, such as hooks, from their containers until the block ends."""
        for path in paths:
            del self.places[path].holder[self.places[path].key]

    def _postpone(self, owner: Place, unread: Iterable[Hashable]) -> None:
        for key in unread:
            self._postponed[key].append(owner)

    def _postpone_unread(self, owner: Place, namespace: Mapping[str, Any]) -> None:
        if id(owner) not in self._with_postponed_names:
            self._with_postponed_names.add(id(owner))
            self._postpone(owner, [type(owner.value), *(namespace.keys() - self._reads.attributes)])

    def _variable(self, owner: Place, namespace: Mapping[str, Any], name: str) -> Variable:
        """Gives the place its value from the start. The run may have written it before any code that reads it ran."""
        place = Variable(owner, namespace, name)
        kept = self._variables.get(_key_of(owner, namespace))
        if kept is not None and self._is_written_by_run(owner, name):
            place.value = kept[2].get(name, MISSING)
        return place

    def _is_written_by_run(self, owner: Place, name: str) -> bool:
        """Tells whether a change of the variable is the run's. Imports and threads write to classes and modules too."""
        is_shared = owner.value is None or isinstance(owner.value, type | types.ModuleType)
        return not is_shared or name in self._reads.assigned

    def _follow(self, news: list[Hashable]) -> None:
        owners = {id(owner): owner for key in news for owner in self._postponed.pop(key, ())}
        self._queue.extend(owners.values())
        if any(key in self._reads.scanned for key in news):
            self._add_globals()
        self._open_queued()

    def _open_queued(self) -> None:
        while self._queue:
            place = self._queue.popleft()
            self._open(place)
            if isinstance(place.value, np.ndarray) and place.value.nbytes <= MAX_ARRAY_BYTES:
                self._contents.setdefault(id(place.value), (place, place.value.copy()))
        for place in self.containers:
            self._keep_contents(place)
        for owner, namespace in self.namespaces:
            self._keep_variables(owner, namespace)
        self.containers.clear()
        self.namespaces.clear()

    def _keep_contents(self, place: Place) -> None:
        value = place.value
        if id(value) not in self._contents:
            self._contents[id(value)] = place, dict(value.items()) if isinstance(value, dict) else list(value)

    def _keep_variables(self, owner: Place, namespace: Mapping[str, Any]) -> None:
        key = _key_of(owner, namespace)
        if key in self._variables:
            return
        self._variables[key] = owner, namespace, dict(namespace)
        if isinstance(owner.value, nn.Module):  # PyTorch itself fills these, as in register_buffer
            for name, value in namespace.items():
                if type(value) in _MODULE_TABLES and not value and id(value) not in self._seen:
                    self._empty.append((value, owner, name))
                elif issubclass(type(value), CONTAINERS):
                    self._keep_contents(self._attribute(owner, name, value))

    def _attribute(self, owner: Place, name: str, value: Any) -> Place:
        """Returns the place of a module's attribute, with the value that the walk found in it."""
        place = self.places.get((*owner.path, name))
        if place is None or place.value is not value:
            place = Variable(owner, vars(owner.value), name)
            place.value = value
        return place

    def _changed_contents(self) -> Iterator[tuple[Place, Any]]:
        """Yields the containers and arrays that have changed in place, each with a copy from before."""
        for value, owner, name in self._empty:
            if value:
                self._contents[id(value)] = self._attribute(owner, name, value), {} if isinstance(value, dict) else []
        for place, before in self._contents.values():
            if isinstance(before, np.ndarray):
                if array_summary(place.value) != array_summary(before):
                    yield place, before
            elif not _holds_same(place.value, before):
                yield place, before

    def _changed_variables(self) -> Iterator[Place]:
        for owner, namespace, before in self._variables.values():
            if _holds_same(namespace, before):
                continue
            for name in dict.fromkeys([*before, *namespace]):
                has_changed = namespace.get(name, MISSING) is not before.get(name, MISSING)
                if has_changed and (*owner.path, name) not in self.places and self._is_written_by_run(owner, name):
                    yield self._variable(owner, namespace, name)
        for place in list(self.places.values()):
            if isinstance(place, Variable | Slot) and place.read() is not place.value:
                yield place

    def _changed_items(self, container: Place, before: Any) -> list[Place]:
        now = container.value
        items = [place for place in self.places.values() if place.parent is container and isinstance(place, Item)]
        if not items or len(now) != len(before) or (isinstance(now, dict) and list(now) != list(before)):
            return [container]
        return [item for item in items if item.read() is not item.value]


def _key_of(owner: Place, namespace: Mapping[str, Any]) -> int:
    return id(owner.value if isinstance(owner.value, type) else namespace)  # a class has a new `vars` each time


def _holds_same(now: Any, before: Any) -> bool:
    if len(now) != len(before) or not all(map(is_, now, before)):
        return False
    return not isinstance(before, dict) or all(map(is_, now.values(), before.values()))


def _refill(container: Any, before: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in before.items():  # `update` would add to a Counter
            container[key] = value
    elif isinstance(container, list | deque):
        container.extend(before)
    else:
        container.update(before)
