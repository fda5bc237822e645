"""Sorts out what a forward writes to Python state.

A step runs no Python. So what the next call would compute with is refused, and what is only kept for the user to look
at is named, for a warning.
"""

import dis
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._torch.capture.generators import hides_its_state
from ort_trainer._torch.capture.influence import Probe
from ort_trainer._torch.capture.observation import Observer
from ort_trainer._torch.compat import tree_leaves
from ort_trainer._torch.watch.libraries import is_installed
from ort_trainer._torch.watch.places import Entry, Item, Path, Place, listed
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.values import is_plain, plain_fact
from ort_trainer._torch.watch.walk import CONTAINERS, Walk, is_hook_table

_MAX_PROBED = 4  # places or hooks that get runs of their own


class Writes:
    """What a second call on the same batch has changed. Make it before that is undone."""

    def __init__(self, changes: Sequence[Place], observer: Observer, reads: Reads, kept: Sequence[Place] = ()) -> None:
        self.kept = kept  # what the first call may have taken from its batch
        self.moving: list[Place] = []  # may hold something else after each call
        self.containers: dict[Path, Place] = {}  # records, unless the call itself reads them back
        self.unread: list[Place] = []  # attributes that get data, and that no code loads
        for place in changes:
            now, has_read_data = place.read(), observer.calls.has_read_data
            has_data = observer.holds_data(now) or (has_read_data and isinstance(now, float | list | np.ndarray))
            if _has_moved(place, now) or (has_read_data and isinstance(now, float)):
                self.moving.append(place)
            elif not has_data:
                continue
            elif isinstance(place, Item) and place.parent is not None:
                self.containers[place.parent.path] = place.parent
            elif now is place.value:
                self.containers[place.path] = place
            elif not isinstance(place, Entry) or place.key not in reads.attributes:
                self.unread.append(place)


def taken_from_data(changes: Sequence[Place], observer: Observer) -> list[Place]:
    """The changes of a first call that may hold values of its batch, such as a loss that later ones are scaled by."""

    def may_be_data(value: Any) -> bool:
        if type(value) is int:
            return value in observer.calls.integers_read
        return isinstance(value, float | np.floating | np.ndarray)

    if not observer.calls.has_read_data:
        return []
    return [place for place in changes if any(map(may_be_data, tree_leaves(place.read())))]


def hidden_state(walk: Walk) -> list[Place]:
    return [place for place in walk.places.values() if place.first is place and hides_its_state(place.value)]


def refuse_memory(places: Iterable[Place]) -> NoReturn:
    names = listed(place.describe() for place in places)
    raise UnsupportedModelError(
        f"This model cannot be trained here:\n  - the forward changes {names}, and "
        "computes with what its previous call kept.\nThe graph would be stuck at the first call. Keep that state in a "
        "buffer of a module, or update it between steps. If it is a list for one call, empty it as the forward begins."
    )


def check_unread(places: Sequence[Place], probe: Probe, walk: Walk) -> None:
    """Refuses the model if the values in these places may reach its results."""
    outermost = [_outermost_new(place, walk) for place in places]
    known = list({place.path: place for place in outermost if _may_be_read(place, walk, probe.reads)}.values())
    if known and not probe.never_reach_results(known):
        guilty = [place for place in known[:_MAX_PROBED] if known[1:] and not probe.never_reach_results([place])]
        refuse_memory(guilty or known)


def records(writes: Writes, probe: Probe, walk: Walk) -> list[str]:
    containers = [place for path, place in writes.containers.items() if path in walk.places]
    unread = [place for place in containers[:_MAX_PROBED] if probe.unread([place.path])]
    return [place.describe() for place in (*writes.moving, *unread, *writes.unread)]


def idle_hooks(probe: Probe, walk: Walk) -> list[Place]:
    """The user's own forward hooks that return nothing, and without which the results are the same."""
    places = walk.places.values()
    hooks = [place for place in places if place.parent and is_hook_table(place.parent) and _only_looks(place.value)]
    if not hooks or probe.is_same_without([hook.path for hook in hooks]):
        return hooks
    idle: list[Place] = []
    for hook in hooks[:_MAX_PROBED] if len(hooks) > 1 else ():
        if probe.is_same_without([place.path for place in (*idle, hook)]):
            idle.append(hook)
    return idle


def describe_hook(place: Place) -> str:
    name = getattr(_function_of(place.value), "__qualname__", "").rpartition("<locals>.")[2]
    owner = place
    while owner.parent is not None:
        owner = owner.parent
    _, of, module = owner.title.partition(" {} of ")
    return f"the forward hook {name!r} of {module}" if of else f"the global forward hook {name!r}"


def _has_moved(place: Place, now: Any) -> bool:
    if is_plain(now):
        return not is_plain(place.value) or plain_fact(now) != plain_fact(place.value)
    if now is place.value:  # changed in place
        return isinstance(now, np.ndarray) or (isinstance(now, CONTAINERS) and _has_other_keys(place))
    if isinstance(now, (tuple, *CONTAINERS)) and type(now) is type(place.value):
        return len(now) != len(place.value) or any(_differ(*pair) for pair in zip(now, place.value, strict=True))
    return isinstance(now, np.ndarray) and not np.array_equal(now, place.value)


def _has_other_keys(place: Place) -> bool:
    """For a container that was changed in place. Its fact has the length or the keys that it had."""
    now, before = place.value, place.fact[1] if isinstance(place.fact, tuple) else None
    return not isinstance(now, list | deque) or len(now) != before


def _differ(a: Any, b: Any) -> bool:
    return is_plain(a) and is_plain(b) and plain_fact(a) != plain_fact(b)


def _outermost_new(place: Place, walk: Walk) -> Place:
    """For a place that the first call made: the attribute that it added, or the container that it added to."""
    while place.path not in walk.places and place.parent is not None:
        owner = walk.places.get(place.parent.path)
        if isinstance(place, Entry) and owner is not None and owner.value is place.parent.value:
            break
        place = place.parent
    return place


def _may_be_read(place: Place, walk: Walk, reads: Reads) -> bool:
    return place.path in walk.places or (isinstance(place, Entry) and place.key in reads.attributes)


def _function_of(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook if inspect.isroutine(hook) else type(hook).__call__


def _only_looks(hook: Any) -> bool:
    code = getattr(_function_of(hook), "__code__", None)
    if code is None or is_installed(code.co_filename):
        return False
    if code.co_name == "<lambda>":  # as in `lambda *args: seen.append(args)`, whose None comes from the call
        return not {"append", "update", "__setitem__", "setattr", "print"}.isdisjoint(code.co_names)
    steps = list(dis.get_instructions(code))
    returned = [before for before, step in itertools.pairwise(steps) if step.opname == "RETURN_VALUE"]
    returned += [step for step in steps if step.opname == "RETURN_CONST"]
    return all(step.opname in ("LOAD_CONST", "RETURN_CONST") and step.argval is None for step in returned)
