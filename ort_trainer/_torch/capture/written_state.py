"""Sorts out what a forward writes to Python state, which a step cannot do because it runs no Python.

Carried state, which the next call computes with, is refused. Records, which only the user looks at, get a warning.
"""

import dis
import functools
import inspect
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from io import IOBase
from typing import Any, NoReturn, TypeVar

import numpy as np

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.capture.observer import Observer
from ort_trainer._torch.capture.stores import Store
from ort_trainer._torch.compat import tree_leaves
from ort_trainer._torch.watch.libraries import is_installed
from ort_trainer._torch.watch.places import Item, Path, Place, Variable, Written, listed
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.values import CONTAINERS, is_plain, plain_summary
from ort_trainer._torch.watch.walk import Walk, is_hook_table

T = TypeVar("T")

_MAX_SINGLY_TESTED = 4  # places or hooks that get ablation runs of their own


class Writes:
    """Sorts what a second call on the same batch has changed. Make it before those changes are undone."""

    def __init__(
        self, changes: Sequence[Place], observer: Observer, reads: Reads, from_batch: Sequence[Place] = ()
    ) -> None:
        self.from_batch = from_batch  # what the first call may have taken from its batch
        self.moving: list[Place] = []  # may hold something else after each call
        self.containers: dict[Path, Place] = {}  # records, unless the call itself reads them back
        self.unread: list[Place] = []  # attributes that get data, and that no code loads
        self.loaded: list[Place] = []  # the others that get data, perhaps only for the forward itself
        self.stores: dict[Store, Place] = {}  # those that a call might repeat, if there is a caller
        has_read_data = observer.calls.has_read_data
        for place in changes:
            now = place.read()
            has_data = observer.holds_data(now) or (has_read_data and isinstance(now, float | list | np.ndarray))
            if _has_moved(place, now) or (has_read_data and isinstance(now, float)):
                self.moving.append(place)
            elif not has_data:
                continue
            elif isinstance(place, Item) and place.parent is not None:
                self.containers[place.parent.path] = place.parent
            elif now is place.value:
                self.containers[place.path] = place
            elif not isinstance(place, Variable) or place.key not in reads.attributes:
                self.unread.append(place)
            else:
                self.loaded.append(place)


def taken_from_batch(changes: Sequence[Place], observer: Observer) -> list[Place]:
    """Returns the changes that may hold values of the batch, such as a first loss that later ones are scaled by."""

    def may_be_data(value: Any) -> bool:
        if type(value) is int:
            return value in observer.calls.integers_read
        return isinstance(value, float | np.floating | np.ndarray)

    if not observer.calls.has_read_data:
        return []
    return [place for place in changes if any(map(may_be_data, tree_leaves(place.read())))]


def filled(changes: Sequence[Place]) -> dict[Path, str | bool]:
    """Returns what the first call has stored, if that is only texts and flags.

    A number may be a size of its batch, which the graph takes from each batch anew.
    """
    values = {place.path: place.read() for place in changes}
    return values if all(type(value) in (str, bool) for value in values.values()) else {}


def texts_apart(written_once: Written, ablation: Ablation) -> dict[Path, str | bool]:
    """Returns the texts that the first call has stored among other things, if a call with them alone is the same."""
    texts = [(place, value) for place, value in written_once if type(value) is str]
    return {place.path: value for place, value in texts} if texts and ablation.is_same_with_values(texts) else {}


def refuse_carried(places: Iterable[Place]) -> NoReturn:
    names = listed(place.describe() for place in places)
    raise UnsupportedModelError(
        f"This model cannot be trained here:\n  - the forward changes {names}, and "
        "computes with what its previous call kept.\nThe graph would be stuck at the first call. Keep that state in a "
        "buffer of a module, or update it between steps. If it is a list for one call, empty it as the forward begins."
    )


def refuse_if_carried(writes: Writes, ablation: Ablation, walk: Walk) -> None:
    """Refuses the model if a value that changes from call to call may reach its results."""
    hidden = [place for place in walk.places.values() if place.first is place and _advances_unseen(place.value)]
    outermost = [_outermost_new(place, walk) for place in (*writes.from_batch, *writes.moving, *hidden)]
    suspects = list({place.path: place for place in outermost if _may_be_read(place, walk, ablation.reads)}.values())
    if not suspects or ablation.never_reach_results(suspects):
        return
    guilty = [place for place in singly_tested(suspects) if not ablation.never_reach_results([place])]
    refuse_carried(guilty or suspects)


def records(writes: Writes, ablation: Ablation, walk: Walk) -> list[str]:
    """Describes the places that the forward writes for the user alone."""
    containers = [place for path, place in writes.containers.items() if path in walk.places]
    unused = [place for place in containers[:_MAX_SINGLY_TESTED] if ablation.unused([place.path])]
    return [place.describe() for place in (*writes.moving, *unused, *writes.unread)]


def unrepeated(writes: Writes, stores: Sequence[Store]) -> list[str]:
    """Describes the other places that the forward writes. A caller's loop may read any of them."""
    repeated = {store.path for store in stores}
    places = *writes.moving, *writes.containers.values(), *writes.unread, *writes.loaded
    return [place.describe() for place in places if repeated.isdisjoint((place.path, place.path[:-1]))]


def idle_hooks(ablation: Ablation, walk: Walk) -> list[Place]:
    """Returns the user's own forward hooks that return nothing, and without which the results are the same."""
    hooks = [place for place in walk.places.values() if place.parent and is_hook_table(place.parent)]
    hooks = [hook for hook in hooks if _is_users_and_returns_none(hook.value)]
    if not hooks or ablation.is_same_without_hooks([hook.path for hook in hooks]):
        return hooks
    idle: list[Place] = []
    for hook in singly_tested(hooks):
        if ablation.is_same_without_hooks([place.path for place in (*idle, hook)]):
            idle.append(hook)
    return idle


def describe_hook(place: Place) -> str:
    name = getattr(_function_of(place.value), "__qualname__", "").rpartition("<locals>.")[2]
    root = place
    while root.parent is not None:
        root = root.parent
    return f"the forward hook {name!r} of {root.scope}" if root.scope else f"the global forward hook {name!r}"


def singly_tested(suspects: list[T]) -> list[T]:
    """Returns those to test one by one, after a test of all together has failed."""
    return suspects[:_MAX_SINGLY_TESTED] if len(suspects) > 1 else []


def _advances_unseen(value: Any) -> bool:
    """Tells whether it is an iterator or a random generator, which moves on without a change that a walk sees."""
    is_iterator = issubclass(type(value), Iterator) and not isinstance(value, IOBase)
    return is_iterator or issubclass(type(value), random.Random | np.random.Generator | np.random.RandomState)


def _has_moved(place: Place, now: Any) -> bool:
    """Tells whether the place holds other plain data than before. Another tensor does not count."""
    if is_plain(now):
        return not is_plain(place.value) or _plain_values_differ(now, place.value)
    if now is place.value:  # changed in place
        if isinstance(now, list | deque):
            length_before = place.summary[1] if isinstance(place.summary, tuple) else None
            return len(now) != length_before
        return isinstance(now, np.ndarray | dict | set)
    if isinstance(now, (tuple, *CONTAINERS)) and type(now) is type(place.value):
        return len(now) != len(place.value) or any(map(_plain_values_differ, now, place.value))
    return isinstance(now, np.ndarray) and not np.array_equal(now, place.value)


def _plain_values_differ(a: Any, b: Any) -> bool:
    return is_plain(a) and is_plain(b) and plain_summary(a) != plain_summary(b)


def _outermost_new(place: Place, walk: Walk) -> Place:
    """Returns, for a place that the first call made, the attribute that it added or the container that it added to."""
    while place.path not in walk.places and place.parent is not None:
        owner = walk.places.get(place.parent.path)
        if isinstance(place, Variable) and owner is not None and owner.value is place.parent.value:
            break
        place = place.parent
    return place


def _may_be_read(place: Place, walk: Walk, reads: Reads) -> bool:
    return place.path in walk.places or (isinstance(place, Variable) and place.key in reads.attributes)


def _function_of(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook if inspect.isroutine(hook) else type(hook).__call__


def _is_users_and_returns_none(hook: Any) -> bool:
    code = getattr(_function_of(hook), "__code__", None)
    if code is None or is_installed(code.co_filename):
        return False
    if code.co_name == "<lambda>":  # as in `lambda *args: seen.append(args)`, whose None comes from the call
        return not {"append", "update", "__setitem__", "setattr", "print"}.isdisjoint(code.co_names)
    steps = list(dis.get_instructions(code))
    returned = [before for before, step in itertools.pairwise(steps) if step.opname == "RETURN_VALUE"]
    returned += [step for step in steps if step.opname == "RETURN_CONST"]
    return all(step.opname in ("LOAD_CONST", "RETURN_CONST") and step.argval is None for step in returned)
