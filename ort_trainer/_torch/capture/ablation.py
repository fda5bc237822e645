"""Finds out whether a part of the Python state matters to the forward, by running the forward without it."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ort_trainer._torch.capture.functional_model import FunctionalModel, plain_autograd
from ort_trainer._torch.capture.global_generators import GlobalGenerators
from ort_trainer._torch.capture.observer import Observer
from ort_trainer._torch.watch.blanks import Blank, BlankRun
from ort_trainer._torch.watch.places import Path, Place, Written, write_all
from ort_trainer._torch.watch.proxies import functions_accepting_proxies
from ort_trainer._torch.watch.undo import Undo
from ort_trainer._torch.watch.values import is_plain

# For one question. A forward that has more ways through its branches on blanks counts as depending on them.
_MAX_RUNS = 8

Edit = Callable[[Undo], None]  # changes the Python state for one run


class Ablation:
    """Compares eager runs of an edited model with one of the unedited model. It leaves everything as it was."""

    def __init__(self, functional: FunctionalModel, inputs: Sequence[Tensor], unedited: Hashable = None) -> None:
        """`unedited` is the fingerprint of the unedited model, if a run has given it already."""
        self._known = unedited
        self._functional = functional
        self._inputs = inputs
        self.reads = functional.python.reads.copy()  # grows by the branches that these runs go down

    def record_backward_reads(self) -> None:
        """Adds to `reads` what the backward of a custom autograd Function reads."""
        _ = self._unedited

    def unused(self, paths: Collection[Path]) -> set[Path]:
        """Returns these places and all that share a value with them, or an empty set if their values may matter."""
        blanked: set[Path] = set()
        is_same = self._is_same_with_blanks(lambda run, undo: blanked.update(_put_blanks(paths, run, undo)))
        return blanked if is_same else set()

    def never_reach_results(self, places: Collection[Place]) -> bool:
        """Tells whether the results do without these values, even if the forward takes them apart, as for a log."""

        def put_blanks(run: BlankRun, undo: Undo) -> None:
            _put_blanks([place.path for place in places if place.path in undo.places], run, undo)
            for place in places:
                if place.path not in undo.places:  # an attribute that only the forward adds
                    place.write(Blank(run))

        return self._is_same_with_blanks(put_blanks, lenient=True)

    def is_same_with_values(self, written: Written) -> bool:
        return self._is_same(self._functional, lambda _: write_all(written))

    def is_same_without_hooks(self, hooks: Collection[Path]) -> bool:
        return self._is_same(self._functional, lambda undo: undo.remove(hooks))

    def is_same_with(self, **fields: Any) -> bool:
        """Tells whether the results stay the same with other values in these fields of the functional model."""
        return self._is_same(replace(self._functional, **fields))

    def _is_same_with_blanks(self, put_blanks: Callable[[BlankRun, Undo], None], *, lenient: bool = False) -> bool:
        """Tells whether the results stay the same, whichever way each branch on a blank goes."""
        plans: list[list[bool]] = [[]]
        for _ in range(_MAX_RUNS):
            run = BlankRun(plans.pop(), lenient=lenient)
            if not self._is_same(self._functional, functools.partial(put_blanks, run)) or run.needed_value:
                return False
            plans += run.other_plans()
            if not plans:
                return True
        return False

    @functools.cached_property
    def _unedited(self) -> Hashable:
        return self._known or next(iter(self._fingerprints(self._functional)), None)

    def _is_same(self, functional: FunctionalModel, edit: Edit | None = None) -> bool:
        return self._unedited is not None and set(self._fingerprints(functional, edit)) == {self._unedited}

    def _fingerprints(self, functional: FunctionalModel, edit: Edit | None = None) -> list[Hashable]:
        """Returns the fingerprint of each call, or none at all if the forward raises."""
        generators = GlobalGenerators()
        try:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(action="ignore"),
                plain_autograd(),
                Undo(functional.roots(), self.reads) as undo,
            ):
                if edit is not None:
                    edit(undo)
                with functions_accepting_proxies(undo, self.reads), undo.recording(), functional.in_mode():
                    return self._call(functional)
        except Exception:
            return []
        finally:
            generators.restore()

    def _call(self, functional: FunctionalModel) -> list[Hashable]:
        state = functional.detached_state()
        inputs = self._functional.private_inputs(self._inputs)
        observer = Observer(functional, state, inputs)
        backward = functional.training and functional.python.has_custom_backward

        def call_once() -> Hashable:
            observer.start_again([*state.values(), *inputs])
            for tensor in state.values():
                tensor.grad = None
            with (
                contextlib.nullcontext() if backward else functional.without_backward(),
                observer.running(backward=backward),
            ):
                result = functional.run(state, inputs, backward=backward)
            return observer.of_result(result, state)

        try:
            with Undo(functional.roots(), self.reads) as undo, undo.recording():
                first = call_once()
                # What the first call has written may carry a blank into the results of the second.
                return [first, call_once()] if undo.changes() else [first]
        finally:
            observer.undo_outside_writes()


def _put_blanks(paths: Collection[Path], run: BlankRun, undo: Undo) -> list[Path]:
    """Puts blanks into these places, and into all others that share a mutable value with them. Returns them all."""
    values = [undo.places[path].value for path in paths]
    blanks = {id(value): Blank(run, value) for value in values}
    mutable = {id(value) for value in values if not is_plain(value) and not isinstance(value, tuple)}
    places = [place for path, place in undo.places.items() if path in paths or id(place.value) in mutable]
    for place in places:
        place.write(blanks[id(place.value)])
    return [place.path for place in places]
