"""Reads a loader epoch by epoch, and finds its place in it again."""

import copy
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.validation import warn
from ort_trainer._fit.batches import fingerprint
from ort_trainer._fit.signals import StopSignals
from ort_trainer._torch import loaders
from ort_trainer._torch.generators import Generators, State
from ort_trainer.checkpoint._encode import encode

END = object()  # of the epoch
_NO_BATCHES = (0, 0)
_INEXACT = "so a resumed run may differ from an unbroken one"


class Mark(TypedDict):
    generators: State
    loader: Any  # its own state, if it has one and that is needed


class Place(TypedDict):
    """Plain data, never changed once made."""

    epoch: int  # epochs finished
    batch: int  # batches of this epoch that have been trained on
    start: Mark  # of this epoch
    before: State | None  # the last batch was read
    fingerprints: tuple[int, int] | None  # of that batch, and of all in this epoch
    now: Mark
    previous: "Place | None"  # the end of the epoch before, if this one has not begun and may depend on it


def place_at(epoch: int, batch: int, mark: Mark, previous: Place | None = None) -> Place:
    return Place(epoch=epoch, batch=batch, start=mark, before=None, fingerprints=None, now=mark, previous=previous)


def _extend(fingerprints: tuple[int, int], batch: Any) -> tuple[int, int]:
    last = fingerprint(batch)
    return last, zlib.crc32(last.to_bytes(4), fingerprints[1])


class ResumableLoader:
    def __init__(self, loader: Any, generators: Generators, stop: StopSignals, place: Place | None) -> None:
        self.loader, self.generators, self._stop = loader, generators, stop
        self._iterator: Iterator[Any] | None = None
        self._has_yielded = False
        self._is_ahead = False  # of `place`: by a read whose batch has not been trained on
        self._is_torchdata = loaders.is_torchdata(loader)
        self._has_stateful_part = any(map(loaders.is_stateful, loaders.parts_of(loader)[1:]))
        self._replays = not loaders.has_sufficient_state(loader)
        self._has_state = not self._replays or (self._is_torchdata and self._has_stateful_part)
        self._is_state_checked = False
        self._is_in_place = place is None  # whether the loader has got to `place` by itself
        self.place = place or place_at(0, 0, self._mark(None))

    def _mark(self, loader_state: Any) -> Mark:
        return Mark(generators=self.generators.state(), loader=loader_state)

    def warn_if_inexact(self, is_saved: bool) -> None:
        loader = self.loader
        if not loaders.has_workers(loader) or (self._is_in_place and not is_saved):
            return
        if loaders.keeps_workers(loader):
            warn(f"The generators of persistent workers cannot be saved, {_INEXACT}. Pass persistent_workers=False.")
        elif not getattr(loader, "in_order", True):
            warn(f"The loader yields batches as they come, {_INEXACT}. Pass in_order=True.")
        elif self._is_torchdata and not self._replays and self.place["batch"]:
            warn(
                "A StatefulDataLoader does not save the generators of its workers. This resume is exact only if all "
                "that is random in them is covered by the dataset's state_dict."
            )

    def succeed(self, earlier: "ResumableLoader", *, rewinds: bool) -> None:
        """Goes on where an earlier call left off in this process. Unless it `rewinds`, later draws stay drawn."""
        if rewinds:
            self.generators.restore(self.place["now"]["generators"])
        else:
            self.generators.succeed(earlier.generators, self.place["now"]["generators"])
            self.note_draws()
        if self.loader is earlier.loader:
            self._iterator = earlier._iterator
            self._is_in_place = earlier._is_in_place and not earlier._is_ahead and not self.place["batch"]

    def pause(self) -> None:
        """Ends the pass under way, unless a later call can simply go on with it."""
        is_idle = self._replays and not self._is_ahead and not loaders.has_workers(self.loader)
        if not (is_idle or loaders.is_one_shot(self.loader)):
            self._iterator = None

    def sample(self) -> Any:
        """Some batch or END, for use between calls of `fit`."""
        before, self._iterator, self._is_ahead = self.generators.state(), None, True
        try:
            return next(iter(self.loader), END)
        finally:
            self.generators.restore(before)

    def open_epoch(self, on_replay: Callable[[int], None]) -> None:
        """Leaves the loader before the next batch, and the generators as `place` has them."""
        if self._iterator is not None:
            return
        place = self.place
        if not self._is_in_place and place["previous"] and self._replays:
            self._seek(place["previous"], on_replay)
            self.read()  # its end
        elif not self._is_in_place and place["epoch"] and self._replays and loaders.keeps_workers(self.loader):
            self._start()  # as only its first pass draws a seed for them, which would shift the shuffle's
        self._seek(place, on_replay)

    def _seek(self, place: Place, on_replay: Callable[[int], None]) -> None:
        if not self._is_in_place and (self._replays or not place["batch"]):
            self._enter_epoch(place["start"]["loader"])
        self.generators.restore(place["start"]["generators"])
        for part in loaders.parts_of(self.loader):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(place["epoch"])
        if not place["batch"]:
            self._start()
            return
        if self._replays or place["now"]["loader"] is None:
            on_replay(place["batch"])
            self._replay(place)
        else:
            self._load_state(place["now"]["loader"])
            self._start()
        self.generators.restore(place["now"]["generators"])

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
            self.loader.load_state_dict(copy.deepcopy(state))
        except Exception as error:
            raise CheckpointError(f"The loader cannot load its saved state ({error!r}). Make it as before.") from error

    def _start(self) -> None:
        self._has_yielded, self._is_ahead = False, True
        self._iterator = self._stop.load(iter, self.loader)
        self._stop.shield_from_workers()

    def read(self) -> Any:
        """The next batch or END. `place` stays until `advance` or `close_epoch`."""
        self._is_ahead = True
        batch = self._stop.load(next, self._iterator, END)
        if not self._has_yielded:  # a generator that wraps a DataLoader starts its workers only now
            self._has_yielded = True
            self._stop.shield_from_workers()
        return batch

    def _replay(self, place: Place) -> None:
        found, is_undisturbed = _NO_BATCHES, True
        self._start()
        for remaining in range(place["batch"], 0, -1):
            if remaining == 1 and place["before"] is not None:
                # If `on_step` drew from them, only the last batch can come out as it did.
                is_undisturbed = self.generators.are_at(place["before"])
                self.generators.restore(place["before"])
            if (batch := self.read()) is END:
                break
            found = _extend(found, batch)
        last, whole = place["fingerprints"] or found
        if batch is END or found[0] != last or (is_undisturbed and found[1] != whole):
            warn(
                f"The loader does not give the batches of epoch {place['epoch'] + 1} as it did before, so "
                "this resumed run differs from an unbroken one. Its data or settings have changed, or it has a state "
                "that fit cannot save. Give it state_dict and load_state_dict methods, or seed it in set_epoch."
            )

    def advance(self, batch: Any) -> None:
        """Notes that `batch` has been trained on."""
        place, now = self.place, self._mark(self._loader_state())
        so_far = place["fingerprints"] if place["batch"] else _NO_BATCHES
        self.place = Place(
            epoch=place["epoch"],
            batch=place["batch"] + 1,
            start=place["start"],
            before=place["now"]["generators"] if place["batch"] else None,
            fingerprints=_extend(so_far, batch) if self._replays and so_far else None,
            now=now,
            previous=None,
        )
        self._is_ahead, self._is_in_place = False, True

    def note_draws(self) -> None:
        """Call after the user's code has run."""
        now = self._mark(self.place["now"]["loader"])
        self.place = {**self.place, "now": now, "start": self.place["start"] if self.place["batch"] else now}

    def close_epoch(self) -> None:
        if self._is_torchdata:  # given the state of a finished pass, its distributed sampler skips all of the next
            state = self.place["now"]["loader"] if self._has_stateful_part else None
        else:
            state = self._loader_state()
        previous = self.place if self._replays and loaders.may_remember_passes(self.loader) else None
        self.place = place_at(self.place["epoch"] + 1, 0, self._mark(state), previous)
        self._iterator, self._is_ahead, self._is_in_place = None, False, True

    def _loader_state(self) -> Any:
        if not self._has_state:
            return None
        state = self.loader.state_dict()
        if not self._is_state_checked:
            self._is_state_checked = True
            try:
                encode({"loader.state_dict()": state})
            except CheckpointError as error:
                warn(f"{error} A resume will read the loader again from the start of the epoch.")
                self._has_state, self._replays = False, True
                return None
        return copy.deepcopy(state)
