"""Decides, before each step, whether a program still fits the Python state."""

import enum
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ort_trainer._torch.capture.influence import Probe
from ort_trainer._torch.watch.bound_state import BoundState
from ort_trainer._torch.watch.places import Path, Place
from ort_trainer._torch.watch.values import is_number, is_number_type, is_plain
from ort_trainer._torch.watch.walk import CONTAINERS, Walk, is_argument, is_hook_table
from ort_trainer._torch.watch.watch import Watch


class StateGuard:
    """Has three tests, each dearer than the one before: `holds`, `review` and `unread`."""

    def __init__(self, bound: BoundState, weights: Mapping[str, Tensor]) -> None:
        python = bound.functional.python
        assert python.roots is not None
        self._bound = bound
        self._tape = python.tape
        self._weights = weights
        self._watch = Watch(python.roots, python.reads, weights, python.varying)
        self._flags_read = dict(python.flags_read)
        self._is_fresh = True  # the watch has seen the current weights
        self._influential: set[frozenset[Path]] = set()
        self.differences: dict[Path, Place | None] = {}  # as of the last review
        self._accept(self._watch.look())

    def know_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, self._is_fresh = weights, False
        self._watch.know_weights(weights)

    def holds(self) -> bool:
        """Whether every place holds the very object that it held. Feeds the program the numbers that vary."""
        if not (self._is_fresh and self._watch.tripwire.is_intact()):
            return False
        if self._flags_read and not self._flags_hold():
            return False
        return self._tape is None or self._tape.follow(self._watch.numbers())

    def review(self) -> bool:
        """Whether every place holds something that acts the same. Binds the tensors that have been replaced."""
        walk = self._watch.look()
        self.differences = self._watch.differences(walk)
        if self.differences or not self._flags_hold():
            return False
        if self._tape is not None and not self._tape.follow(self._watch.numbers_in(walk)):
            return False
        self._bound.replace(self._watch.inputs_in(walk))
        self._accept(walk)
        return self._bound.follow()

    def is_worth_probing(self) -> bool:
        """Whether the differences that the last review found might be of no consequence."""
        places = self.differences.values()
        is_known = frozenset(self.differences) in self._influential
        return bool(places) and not is_known and all(place is not None and self._can_spy(place) for place in places)

    def unread(self, probe: Probe) -> bool:
        """Whether the forward never reads the places that differ. They are then watched no longer."""
        paths = set(self.differences)
        # A whole argument that is never read costs nothing to watch, whatever it holds.
        wider = {path[:1] if is_argument(path) else path for path in paths}
        unread = probe.unread(wider) or (wider != paths and probe.unread(paths))
        if not unread:
            self._influential.add(frozenset(paths))
            return False
        self._watch.ignore(unread, probe.reads)
        return True

    def causes(self) -> list[str]:
        """Describes what the last review found changed."""
        places = [place for place in self.differences.values() if place is not None]
        return [place.describe() for place in places or self._watch.varying_places()]

    def changed_numbers(self) -> list[Path]:
        """Among the differences, the places that held a number and hold another."""
        return [
            path
            for path, place in self.differences.items()
            if place is not None and is_number(place.value) and is_number_type(self._watch.type_before(path))
        ]

    def _flags_hold(self) -> bool:
        state = self._bound.functional.state
        return all(state[name].requires_grad is flag for name, flag in self._flags_read.items())

    def _accept(self, walk: Walk) -> None:
        inputs = {name: tensor for name, tensor in self._bound.functional.state.items() if name not in self._weights}
        self._watch.accept(walk, inputs)
        self._is_fresh = True

    def _can_spy(self, place: Place) -> bool:
        """A spy cannot stand for None or a flag, since `is` does not ask it."""
        value = place.value
        if type(value) is not self._watch.type_before(place.path) or is_hook_table(place):
            return False
        if is_plain(value):
            return value is not None and not isinstance(value, bool)
        if isinstance(value, (Tensor, np.ndarray, tuple, *CONTAINERS)):
            return True
        return is_argument(place.path) and not callable(value) and not isinstance(value, enum.Enum)
