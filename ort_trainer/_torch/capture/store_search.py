"""Chooses the writes to Python state that a call can repeat. See stores.py."""

from collections.abc import Iterable, Sequence
from operator import is_not
from typing import Any

from torch import Tensor

from ort_trainer._base import nesting
from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.capture.observer import Observer
from ort_trainer._torch.capture.stores import Kind, Store, new_part
from ort_trainer._torch.capture.written_state import singly_tested
from ort_trainer._torch.watch.places import Item, Path, Place, Slot, Variable
from ort_trainer._torch.watch.undo import Undo
from ort_trainer._torch.watch.walk import Walk

Candidates = dict[Store, Place]


def candidates(second_call: Undo, observer: Observer, state: Iterable[Tensor], loaded: set[str]) -> Candidates:
    """Sorts the changes of a call that has followed another. `loaded` are the attributes that any code reads."""
    own = set(map(id, state))
    found = {}
    for change in second_call.changes():
        place = change.parent if isinstance(change, Item) and change.parent is not None else change
        now = place.read()
        before = second_call.contents_before(now) if now is place.value else None
        if (kind := _kind_of(place, before, now)) is None:
            continue
        leaves: list[Any] = []
        nesting.split(new_part(kind, before, now), leaves, lambda _: None)
        # A number that is read back may be a running sum, and nothing would show that.
        is_unread = kind is Kind.APPEND or (kind is Kind.ASSIGN and place.path[-1] not in loaded)
        allowed: tuple[type, ...] = (Tensor, str, bool, type(None), *((float, int) if is_unread else ()))
        is_new = not observer.is_stale(leaves) and own.isdisjoint(map(id, leaves))
        has_data = observer.holds_data(leaves) or (observer.calls.has_read_data and float in map(type, leaves))
        if has_data and is_new and all(isinstance(leaf, allowed) for leaf in leaves):
            found[Store(kind, place.path)] = place
    return found


def _kind_of(place: Place, before: Any, now: Any) -> Kind | None:
    if before is None:
        return Kind.ASSIGN if isinstance(place, Variable | Slot) else None
    if isinstance(now, dict):
        return Kind.UPDATE if now.keys() == before.keys() else None
    if type(now) is not list:
        return None
    if len(now) == len(before):
        return Kind.REFILL if all(map(is_not, now, before)) else None
    return Kind.APPEND if len(now) > len(before) and not any(map(is_not, now, before)) else None


def unread(stores: Sequence[Store], ablation: Ablation, walk: Walk) -> tuple[list[Store], set[Path]]:
    """Returns the stores whose earlier values have no say in the results, and the places that need no watch then."""
    unwatched = [store for store in stores if store.path not in walk.places and store.locate(walk) is not None]
    watched = [store for store in stores if store.path in walk.places]
    if not watched or (ignored := ablation.unused([store.path for store in watched])):
        return unwatched + watched, ignored if watched else set()
    singly = {store: ablation.unused([store.path]) for store in singly_tested(watched)}
    return unwatched + [store for store, paths in singly.items() if paths], set().union(*singly.values())
