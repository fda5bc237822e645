"""Reads a loader epoch by epoch, and finds its place in it again."""

import copy
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import numpy as np
import torch

from ort_trainer._errors import CheckpointError
from ort_trainer._loop import generators
from ort_trainer._loop.batches import leaves
from ort_trainer._loop.signals import StopSignals
from ort_trainer._validation import warn
from ort_trainer.checkpoint._encode import encode

END = object()  # of the epoch
_INEXACT = "so a resumed run may differ from an unbroken one"


class Mark(TypedDict):
    generators: generators.State
    loader: Any  # its own state, if it has one and that is needed


class Place(TypedDict):
    """Plain data, never changed once made."""

    epoch: int  # epochs finished
    batch: int  # batches of this epoch that have been trained on
    start: Mark  # of this epoch
    before: generators.State | None  # the last batch was read
    fingerprint: int | None  # of that batch
    now: Mark


class Feed:
    def __init__(self, loader: Any, sources: generators.Generators, stop: StopSignals, place: Place | None) -> None:
        self._loader, self._generators, self._stop = loader, sources, stop
        self._iterator: Iterator[Any] | None = None
        self._has_yielded = False
        self._is_torchdata = is_torchdata = _is_torchdata(loader)
        self._has_state = _is_stateful(loader)
        # torchdata's state lacks the generators of workers, and those that a plain batch sampler draws from.
        self._replays = not self._has_state or (
            is_torchdata and not _is_stateful(loader.dataset) and (loader.num_workers > 0 or loader.batch_size is None)
        )
        if is_torchdata and self._replays and not self._has_stateful_part():
            self._has_state = False
        self._is_state_checked = False
        self._is_in_place = place is None  # whether the loader has got to `place` by itself
        self.place = place or self.start_of(0, None)

    def start_of(self, epoch: int, loader_state: Any) -> Place:
        mark = Mark(generators=self._generators.state(), loader=loader_state)
        return Place(epoch=epoch, batch=0, start=mark, before=None, fingerprint=None, now=mark)

    def _has_stateful_part(self) -> bool:
        return any(map(_is_stateful, _parts(self._loader)[1:]))

    def warn_if_inexact(self, is_saved: bool) -> None:
        loader = self._loader
        if not getattr(loader, "num_workers", 0) or not (is_saved or self.place["batch"]):
            return
        if getattr(loader, "persistent_workers", False):
            warn(f"The generators of persistent workers cannot be saved, {_INEXACT}. Pass persistent_workers=False.")
        elif not getattr(loader, "in_order", True):
            warn(f"The loader yields batches as they come, {_INEXACT}. Pass in_order=True.")
        elif self._is_torchdata and not self._replays and self.place["batch"]:
            warn(
                "A StatefulDataLoader does not save the generators of its workers. This resume is exact only if all "
                "that is random in them is covered by the dataset's state_dict."
            )

    def carry_on(self, is_same_iterator: bool) -> None:
        """For a place that an earlier call left in this process, perhaps in a loader that can be read only once."""
        self._is_in_place = not self.place["batch"]
        if is_same_iterator:
            self._iterator = self._loader

    def open_epoch(self, on_replay: Callable[[int], None]) -> None:
        """Leaves the loader before the next batch, and the generators as `place` has them."""
        if self._iterator is not None:
            return
        place = self.place
        if not self._is_in_place and (self._replays or not place["batch"]):
            self._enter_epoch(place["start"]["loader"])
        self._is_in_place = True
        self._generators.restore(place["start"]["generators"])
        self._set_epoch(place["epoch"])
        if not place["batch"]:
            self._start()
            return
        try:
            if self._replays or place["now"]["loader"] is None:
                on_replay(place["batch"])
                self._replay()
            else:
                self._load_state(place["now"]["loader"])
                self._start()
        finally:
            self._generators.restore(place["now"]["generators"])

    def _enter_epoch(self, state: Any) -> None:
        if state is None or not self._has_state:
            return
        self._load_state(state)
        if self._is_torchdata:  # whose state is from the last batch of the epoch before
            self._start()
            while self.read() is not END:
                pass

    def _load_state(self, state: Any) -> None:
        try:
            self._loader.load_state_dict(copy.deepcopy(state))
        except Exception as error:
            raise CheckpointError(f"The loader cannot load its saved state ({error!r}). Make it as before.") from error

    def _set_epoch(self, epoch: int) -> None:
        for part in _parts(self._loader):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def _start(self) -> None:
        self._iterator = self._stop.load(iter, self._loader)
        self._has_yielded = False
        self._stop.shield_from_workers()

    def read(self) -> Any:
        """The next batch or END. `place` stays until `advance` or `close_epoch`."""
        batch = self._stop.load(next, self._iterator, END)
        if not self._has_yielded:  # a generator that wraps a DataLoader starts its workers only now
            self._has_yielded = True
            self._stop.shield_from_workers()
        return batch

    def _replay(self) -> None:
        place, batch = self.place, END
        self._start()
        for remaining in range(place["batch"], 0, -1):
            if remaining == 1 and place["before"] is not None:  # `on_step` may have drawn from them
                self._generators.restore(place["before"])
            if (batch := self.read()) is END:
                break
        if batch is END or place["fingerprint"] not in (None, _fingerprint(batch)):
            warn(
                f"The loader does not give batch {place['batch']} of epoch {place['epoch'] + 1} as it did before, so "
                "this run differs from an unbroken one. Its data or settings have changed, or it has randomness that "
                "fit cannot save. Give it state_dict and load_state_dict methods, or seed it in set_epoch."
            )

    def advance(self, batch: Any) -> None:
        """Notes that `batch` has been trained on."""
        place = self.place
        now = Mark(generators=self._generators.state(), loader=self._loader_state())
        self.place = Place(
            epoch=place["epoch"],
            batch=place["batch"] + 1,
            start=place["start"],
            before=place["now"]["generators"] if place["batch"] else None,
            fingerprint=_fingerprint(batch) if self._replays else None,
            now=now,
        )

    def note_draws(self) -> None:
        """Call after the user's code has run."""
        now = Mark(generators=self._generators.state(), loader=self.place["now"]["loader"])
        self.place = {**self.place, "now": now, "start": self.place["start"] if self.place["batch"] else now}

    def close_epoch(self) -> None:
        # Given the state of a finished pass, torchdata's distributed sampler skips all of the next one.
        state = self.place["now"]["loader"] if self._is_torchdata else self._loader_state()
        if self._is_torchdata and not self._has_stateful_part():
            state = None
        self.place = self.start_of(self.place["epoch"] + 1, state)
        self.release()

    def release(self) -> None:
        """Ends the workers of a pass that is under way."""
        self._iterator = None

    def _loader_state(self) -> Any:
        if not self._has_state:
            return None
        state = self._loader.state_dict()
        if not self._is_state_checked:
            self._is_state_checked = True
            try:
                encode({"loader.state_dict()": state})
            except CheckpointError as error:
                warn(f"{error} A resume will read the loader again from the start of the epoch.")
                self._has_state, self._replays = False, True
                return None
        return copy.deepcopy(state)


def generators_for(loader: Any, eval_loader: Any) -> generators.Generators:
    # A loader with a state of its own knows best what its generators must be after a load.
    minds_itself = _is_stateful(loader) and not _is_torchdata(loader)
    return generators.Generators(loader=None if minds_itself else loader, eval_loader=eval_loader)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _is_torchdata(loader: Any) -> bool:
    return any(kind.__module__.startswith("torchdata.stateful") for kind in type(loader).__mro__)


def _is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def _parts(loader: Any) -> list[Any]:
    """The loader, then its samplers and its dataset, each once."""
    paths = (["sampler"], ["batch_sampler"], ["batch_sampler", "sampler"], ["sampler", "sampler"], ["dataset"])
    found = [functools.reduce(lambda owner, name: getattr(owner, name, None), path, loader) for path in paths]
    return list({id(part): part for part in (loader, *found) if part is not None}.values())


def _fingerprint(batch: Any) -> int:
    """Of the shapes and a spread of the values, which is cheap enough for every step."""
    checksum = 0
    for leaf in leaves(batch):
        checksum = zlib.crc32(str(tuple(leaf.shape)).encode(), checksum)
        try:
            values = leaf.numpy() if isinstance(leaf, torch.Tensor) else leaf
        except (TypeError, RuntimeError):  # on a GPU, or of a type that NumPy lacks
            continue
        if not values.dtype.hasobject:
            checksum = zlib.crc32(np.asarray(values).flat[:: values.size // 256 | 1].tobytes(), checksum)
    return checksum
