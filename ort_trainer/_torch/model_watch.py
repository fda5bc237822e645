"""Decides, before each step, whether a captured graph still fits the live model. See docs/internals/python-watch.md."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._runtime.tripwire import Tripwire
from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.mode_watch import ModeWatch
from ort_trainer._torch.tensors import state_ref
from ort_trainer._torch.watch.baseline import Baseline
from ort_trainer._torch.watch.places import Path, Place, listed
from ort_trainer._torch.watch.tripwires import storage_tripwire
from ort_trainer._torch.watch.values import CONTAINERS, is_number, is_number_type, is_plain, plain_summary
from ort_trainer._torch.watch.walk import Walk, is_argument, is_hook_table


class ModelWatch:
    """Follows the tensors and the Python state that one graph was captured from.

    It has three tests, each slower than the one before: `holds`, `review` and `ignore_if_unused`. Call `start` first.
    """

    def __init__(self, functional: FunctionalModel, weights: Mapping[str, Tensor]) -> None:
        self.functional = functional
        self.weights = weights
        self._tape = functional.python.tape
        if self._tape is not None and not self._tape.replay(self._tape.traced_numbers):
            raise UnsupportedModelError("The forward does not compute the same from them twice.")
        self._has_new_weights = False  # since the baseline last accepted a state
        self._differences: dict[Path, Place | None] = {}  # as of the last review
        self._only_modes_differ = False
        self._known_to_matter: set[frozenset[Path]] = set()
        self._tensor_types = self._current_tensor_types()
        self._bind_tensors()

    def start(self) -> None:
        """Takes the Python state of this moment as the one that the graph is right for."""
        python = self.functional.python
        self._requires_grad_read = dict(python.requires_grad_read)
        self._baseline = Baseline(
            self.functional.roots(), python.reads, self.weights, python.varying, python.overwritten
        )
        self._accept(self._baseline.walk())
        self._modes = ModeWatch(self.functional)

    def fill(self) -> None:
        """Stores the texts and flags that the forward's first call stores. The graph is right with them too."""
        if filled := self.functional.python.filled:
            places = self._baseline.walk().places
            if filled.keys() <= places.keys():
                for path, value in filled.items():
                    places[path].write(value)

    def set_weights(self, weights: Mapping[str, Tensor], module_state: ModuleState) -> None:
        """Takes other tensors for the weights, under the same names."""
        self.weights = weights
        state = {**self.functional.state, **weights}
        self.functional = replace(self.functional, module_state=module_state, state=state)
        self._needs_binding = True
        self._has_new_weights = True
        self._baseline.set_weights(weights)

    def follow_tensors(self) -> bool:
        """Renews `refs` if a tensor has moved. Returns False if one has another shape or type than at the capture."""
        if self._needs_binding or not self._storage.is_intact():
            if self._current_tensor_types() != self._tensor_types:
                return False
            self._bind_tensors()
        return True

    def holds(self) -> bool:
        """Tells whether every place holds the very object that it held. Feeds the graph the numbers that vary."""
        if self._has_new_weights or not self._modes.holds() or not self._baseline.tripwire.is_intact():
            return False
        if self._requires_grad_read and not self._requires_grad_is_same():
            return False
        return self._feed_numbers() and self.follow_tensors()

    def tripwire(self) -> Tripwire:
        """Returns one that does the work of `holds`, for as long as the modes and the tensors stay as they are now."""
        tripwire = Tripwire(self._baseline.tripwire, self._storage)
        tripwire.hold_attributes(self, "weights", "refs")
        tripwire.hold_attributes(self._baseline, "tripwire")
        if self._requires_grad_read:
            tripwire.add_test(self._requires_grad_is_same)
        if self._tape is not None:
            tripwire.add_test(self._feed_numbers)
        return tripwire

    def review(self) -> bool:
        """Tells whether every place holds something that acts the same. Binds the tensors that have been replaced."""
        self._only_modes_differ = False
        walk = self._baseline.walk()
        self._differences = self._baseline.differences(walk)
        if self._is_as_after_first_call():
            self._differences = {}
        if self._differences or not self._requires_grad_is_same():
            return False
        if self._tape is not None and not self._tape.replay(self._baseline.numbers_in(walk)):
            return False
        inputs = self._baseline.inputs_in(walk)
        if any(tensor is not self.functional.state[name] for name, tensor in inputs.items()):
            self.functional = replace(self.functional, state=self.functional.state | inputs)
            self._needs_binding = True
        self._accept(walk)
        if not self.follow_tensors():
            return False
        self._only_modes_differ = not self._modes.holds()
        return not self._only_modes_differ

    def accept_modes(self) -> bool:
        """Tells whether the last review has failed only for modes that act like those of the capture."""
        if not self._only_modes_differ:
            return False
        reads = self._baseline.reads.copy()
        if is_alike := self._modes.accept_if_alike(self.functional, reads, self._baseline.is_settled()):
            self._baseline.ignore((), reads)
        return is_alike

    def changes_may_be_unused(self) -> bool:
        """Tells whether `ignore_if_unused` has a chance with the differences that the last review found."""
        if not self._differences or frozenset(self._differences) in self._known_to_matter:
            return False
        if self.functional.python.has_other_sides:  # which the eager runs would not go down
            return False
        if not self._modes.is_as_at_capture():  # what is unused in these modes may be used in those
            return False
        return all(place is not None and self._can_be_blanked(place) for place in self._differences.values())

    def ignore_if_unused(self, inputs: Sequence[Tensor]) -> bool:
        """Tells, by eager runs, whether the forward does without the places that differ. If so, stops watching them."""
        ablation = Ablation(self.functional, inputs)
        paths = set(self._differences)
        # A whole argument that is ignored costs nothing to watch, whatever it holds.
        wider = {path[:1] if is_argument(path) else path for path in paths}
        unused = ablation.unused(wider)
        if not unused and wider != paths:
            unused = ablation.unused(paths)
        if unused:
            self._baseline.ignore(unused, ablation.reads)
            self._modes.forget_others()
        else:
            self._known_to_matter.add(frozenset(paths))
        return bool(unused)

    def changes(self) -> str:
        """Names what has changed since the capture, for a message. It is empty if nothing has."""
        if self.holds() or self.review():
            return ""
        if not self._differences and not self._modes.holds():
            return f"the mode of {listed(map(self._name_of, self._modes.changed_modules()))}"
        places = [*filter(None, self._differences.values())] or filter(None, self._baseline.varying_places)
        return listed(place.describe() for place in places)

    def changed_numbers(self) -> list[Path]:
        """Returns the places that held a number at the capture, and hold another."""
        if self.holds() or self.review():
            return []
        numbers = [place for place in filter(None, self._differences.values()) if is_number(place.value)]
        return [place.path for place in numbers if is_number_type(self._baseline.type_before(place.path))]

    def _feed_numbers(self) -> bool:
        return self._tape is None or self._tape.replay(self._baseline.numbers())

    def _name_of(self, module: nn.Module) -> str:
        path = self.functional.module_state.modules[module]
        return f"module {path!r}" if path else "the model"

    def _is_as_after_first_call(self) -> bool:
        """Tells whether the differences are just what the forward stores. The eager run has called it with that."""
        filled = self.functional.python.filled
        now = {path: place and place.summary for path, place in self._differences.items()}
        return now == {path: plain_summary(value) for path, value in filled.items()}

    def _bind_tensors(self) -> None:
        state = self.functional.state
        self._storage = storage_tripwire(state.values())
        self.refs = {name: state_ref(tensor) for name, tensor in state.items()}
        self._needs_binding = False

    def _current_tensor_types(self) -> list[tuple]:
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in self.functional.state.values()]

    def _requires_grad_is_same(self) -> bool:
        state = self.functional.state
        return all(state[name].requires_grad is flag for name, flag in self._requires_grad_read.items())

    def _accept(self, walk: Walk) -> None:
        inputs = {name: tensor for name, tensor in self.functional.state.items() if name not in self.weights}
        self._baseline.accept(walk, inputs)
        self._has_new_weights = False
        self.store_places = {store: store.locate(walk) for store in self.functional.python.stores}

    def _can_be_blanked(self, place: Place) -> bool:
        value = place.value
        if type(value) is not self._baseline.type_before(place.path) or is_hook_table(place):
            return False
        if is_plain(value):
            return value is not None and not isinstance(value, bool)  # a blank would not notice a test with `is`
        if isinstance(value, (Tensor, np.ndarray, tuple, *CONTAINERS)):
            return True
        return is_argument(place.path) and not callable(value) and not isinstance(value, enum.Enum)


class VaryingNumbers:
    """Remembers which Python numbers the graphs of a trainer take as inputs.

    A number becomes an input once it has changed. If a build fails with that, it stays a constant for good.
    """

    def __init__(self) -> None:
        self._inputs: list[Path] = []
        self._constants: set[Path] = set()

    def choices(self, changed: Iterable[Path]) -> list[tuple[Path, ...]]:
        """Returns the sets of inputs that a build should try, the largest first."""
        return list(dict.fromkeys([(*self._inputs, *self._undecided(changed)), (*self._inputs,), ()]))

    def settle(self, changed: Iterable[Path], chosen: Collection[Path]) -> None:
        """Notes the choice with which a build has succeeded."""
        undecided = self._undecided(changed)
        self._inputs += [path for path in undecided if path in chosen]
        self._constants.update(path for path in undecided if path not in chosen)

    def make_constant(self, paths: Iterable[Path]) -> None:
        """Gives each later value of these numbers a build of its own."""
        self._constants.update(paths)
        self._inputs = [path for path in self._inputs if path not in self._constants]

    def _undecided(self, paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if path not in self._constants and path not in self._inputs]
