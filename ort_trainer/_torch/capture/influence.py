"""Finds out, by runs in PyTorch, whether a part of the Python state has any say in what the forward computes."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from ort_trainer._torch.capture.functional_model import FunctionalModel, plain_autograd
from ort_trainer._torch.capture.generators import GlobalGenerators
from ort_trainer._torch.capture.observation import Observer
from ort_trainer._torch.watch.places import Path, Place
from ort_trainer._torch.watch.spy import Inquiry, Spy
from ort_trainer._torch.watch.stand_ins import shadowed_functions
from ort_trainer._torch.watch.undo import Undo
from ort_trainer._torch.watch.values import is_plain

# Of one question. A forward that has more ways through its branches counts as depending on them.
_MAX_RUNS = 8


class Probe:
    """Changes nothing, not even what the subject knows of its reads."""

    def __init__(self, functional: FunctionalModel, inputs: Sequence[Tensor]) -> None:
        self._functional, self._inputs = functional, inputs
        self.reads = functional.python.reads.copy()  # grows by the branches that the questions go down

    def run_as_it_is(self) -> Hashable:
        return self._usual

    def unread(self, paths: Collection[Path]) -> set[Path] | None:
        """None if the values in these places may matter. Otherwise the places, with all others that share a value."""
        spied: set[Path] = set()
        return spied if self._passes(functools.partial(_place_spies, paths, spied), lenient=False) else None

    def never_reach_results(self, places: Collection[Place]) -> bool:
        """The forward may take their values apart, as for a report. An attribute among them need not exist yet."""

        def place_spies(inquiry: Inquiry, undo: Undo) -> None:
            _place_spies([place.path for place in places if place.path in undo.places], set(), inquiry, undo)
            for place in places:
                if place.path not in undo.places:
                    place.write(Spy(inquiry))

        return self._passes(place_spies, lenient=True)

    def is_same_without(self, hooks: Collection[Path]) -> bool:
        return self._is_usual(self._functional, functools.partial(remove_hooks, hooks))

    def is_same_in_eval_mode(self) -> bool:
        return self._is_usual(replace(self._functional, keep_eval_mode=True), lambda _: None)

    def is_same_with_own_parameters(self) -> bool:
        return self._is_usual(replace(self._functional, keeps_parameters=True), lambda _: None)

    def _passes(self, place_spies: Callable[[Inquiry, Undo], None], *, lenient: bool) -> bool:
        """Whether the forward computes as usual on each way that the spies' answers lead it."""
        plans: list[list[bool]] = [[]]
        for _ in range(_MAX_RUNS):
            inquiry = Inquiry(plans.pop(), lenient=lenient)
            if not self._is_usual(self._functional, functools.partial(place_spies, inquiry)) or inquiry.needed_value:
                return False
            plans += inquiry.alternatives()
            if not plans:
                return True
        return False

    @functools.cached_property
    def _usual(self) -> Hashable:
        return next(iter(self._fingerprints(self._functional, lambda _: None)), None)

    def _is_usual(self, functional: FunctionalModel, prepare: Callable[[Undo], None]) -> bool:
        return self._usual is not None and set(self._fingerprints(functional, prepare)) == {self._usual}

    def _fingerprints(self, functional: FunctionalModel, prepare: Callable[[Undo], None]) -> list[Hashable]:
        """One for each call. It is empty if the forward raises."""
        generators = GlobalGenerators()
        try:
            with _quietly(), plain_autograd(), Undo(functional.roots(), self.reads) as undo:
                prepare(undo)
                with shadowed_functions(undo, self.reads), undo.recording(), functional.in_mode():
                    return self._call(functional)
        except Exception:
            return []
        finally:
            generators.restore()

    def _call(self, functional: FunctionalModel) -> list[Hashable]:
        """Calls twice if the forward writes to Python state, since a spy may reach the results by that way."""
        state, inputs = functional.stand_ins(), [tensor.clone() for tensor in self._inputs]
        observer, fingerprints = Observer(functional, state, inputs), list[Hashable]()
        backward = functional.training and functional.python.has_custom_backward
        try:
            with Undo(functional.roots(), self.reads) as written, written.recording():
                while not fingerprints or (len(fingerprints) == 1 and written.changes()):
                    observer.start_again([*state.values(), *inputs])
                    for tensor in state.values():
                        tensor.grad = None
                    with observer.running(backward=backward):
                        result = functional.run(state, inputs, backward=backward)
                    fingerprints.append(observer.of_result(result, state))
                    del result
        finally:
            observer.undo_outside_writes()
        return fingerprints


def remove_hooks(paths: Collection[Path], undo: Undo) -> None:
    for place in map(undo.places.__getitem__, paths):
        del place.holder[place.key]


def _place_spies(paths: Collection[Path], spied: set[Path], inquiry: Inquiry, undo: Undo) -> None:
    values = [undo.places[path].value for path in paths]
    spies = {id(value): Spy(inquiry, value) for value in values}
    shared = {id(value) for value in values if not is_plain(value) and not isinstance(value, tuple)}
    for path, place in list(undo.places.items()):
        if path in paths or id(place.value) in shared:
            place.write(spies[id(place.value)])
            spied.add(path)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
