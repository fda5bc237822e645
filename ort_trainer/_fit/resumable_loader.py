"""Reads a loader epoch by epoch, and finds its position in it again: from its state, or by a replay of the epoch."""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.validation import warn
from ort_trainer._fit.protocols import Framework, Generators, GeneratorStates
from ort_trainer._fit.signals import StopSignals
from ort_trainer.checkpoint._tree import encode

END = object()  # of the epoch
_Checksums = tuple[int, int]  # of the last batch, and of all in the epoch up to it
_NO_BATCHES = (0, 0)


class RngSnapshot(TypedDict):
    generators: GeneratorStates
    loader: Any  # its own state, if it has one and that is needed


class DataPosition(TypedDict):
    """Plain data, never changed once made. Checkpoints hold it, so its keys must stay."""

    epoch: int  # epochs finished
    batch: int  # batches of this epoch that have been trained on
    start: RngSnapshot  # of this epoch
    before: GeneratorStates | None  # the last batch was read
    fingerprints: _Checksums | None
    now: RngSnapshot
    previous: "DataPosition | None"  # the end of the epoch before, if this one has not begun and may depend on it


def position_at(epoch: int, batch: int, now: RngSnapshot, previous: DataPosition | None = None) -> DataPosition:
    return DataPosition(epoch=epoch, batch=batch, start=now, before=None, fingerprints=None, now=now, previous=previous)


class ResumableLoader:
    def __init__(
        self,
        source: Iterable[Any],
        framework: Framework,
        generators: Generators,
        stop: StopSignals,
        position: DataPosition | None,
    ) -> None:
        self._loader = framework.wrap_loader(source)
        self._checksum = framework.checksum
        self.generators = generators
        self._stop = stop
        self.position = position or position_at(0, 0, self._snapshot(None))
        self._replays = not self._loader.has_sufficient_state
        self._saves_state = self._loader.has_state
        self._is_state_checked = False
        self._iterator: Iterator[Any] | None = None
        self._has_yielded = False
        self._is_ahead = False  # of `position`, by a read whose batch has not been trained on
        self._is_in_position = position is None  # whether the loader has got to `position` by itself

    def length(self) -> int | None:
        return self._loader.length()

    def warn_if_inexact(self, is_saved: bool) -> None:
        """Warns of a loader that may not resume exactly, if this call resumes or a later one may."""
        loads_state = not self._replays and self.position["batch"] > 0
        if (is_saved or not self._is_in_position) and (reason := self._loader.why_inexact(loads_state)):
            warn(reason)

    def rewind_generators(self) -> None:
        self.generators.restore(self.position["now"]["generators"])

    def take_over(self, earlier: "ResumableLoader", *, rewinds: bool) -> None:
        """Goes on where an earlier call left off in this process. Unless it `rewinds`, later draws stay drawn."""
        if rewinds:
            self.rewind_generators()
        else:
            self.generators.take_over(earlier.generators, self.position["now"]["generators"])
            self.note_draws()
        if self._loader.source is earlier._loader.source:
            self._iterator = earlier._iterator
            self._is_in_position = earlier._is_in_position and not earlier._is_ahead and not self.position["batch"]

    def pause(self) -> None:
        """Ends the pass under way, unless a later call can simply go on with it."""
        is_idle = self._replays and not self._is_ahead and not self._loader.has_workers()
        if not (is_idle or self._loader.is_one_shot):
            self._iterator = None

    def sample(self) -> list[Any]:
        """Returns some batch or none, and leaves the generators as they were. It is for use between calls of `fit`."""
        before = self.generators.state()
        self._iterator = None
        self._is_ahead = True
        try:
            return list(itertools.islice(self._loader.source, 1))
        finally:
            self.generators.restore(before)

    def open_epoch(self, on_replay: Callable[[int], None]) -> None:
        """Leaves the loader before the next batch, and the generators as `position` has them."""
        if self._iterator is not None:
            return
        if self._replays and not self._is_in_position:
            if previous := self.position["previous"]:
                self._seek(previous, on_replay)
                self.read()  # its end
            elif self.position["epoch"] and self._loader.keeps_workers():
                self._start_pass()  # as only its first pass draws a seed for them, which would shift the shuffle's
        self._seek(self.position, on_replay)

    def read(self) -> Any:
        """Returns the next batch or END. `position` stays until `advance` or `close_epoch`."""
        self._is_ahead = True
        batch = self._stop.load(next, self._iterator, END)
        if not self._has_yielded:  # a generator that wraps a loader starts its workers only here
            self._has_yielded = True
            self._stop.shield_from_workers()
        return batch

    def advance(self, batch: Any) -> None:
        """Notes that `batch` has been trained on."""
        old = self.position
        now = self._snapshot(self._loader_state())
        checksums = old["fingerprints"] if old["batch"] else _NO_BATCHES
        self.position = DataPosition(
            epoch=old["epoch"],
            batch=old["batch"] + 1,
            start=old["start"],
            before=old["now"]["generators"] if old["batch"] else None,
            fingerprints=self._extend(checksums, batch) if self._replays and checksums else None,
            now=now,
            previous=None,
        )
        self._is_ahead = False
        self._is_in_position = True

    def note_draws(self) -> None:
        """Takes in what the user's code has drawn from the generators since the last batch."""
        now = self._snapshot(self.position["now"]["loader"])
        start = self.position["start"] if self.position["batch"] else now
        self.position = {**self.position, "now": now, "start": start}

    def close_epoch(self) -> None:
        if self._loader.has_lagging_state:
            state = self.position["now"]["loader"] if self._loader.has_stateful_part else None
        else:
            state = self._loader_state()
        previous = self.position if self._replays and self._loader.may_remember_passes() else None
        self.position = position_at(self.position["epoch"] + 1, 0, self._snapshot(state), previous)
        self._iterator = None
        self._is_ahead = False
        self._is_in_position = True

    def _seek(self, position: DataPosition, on_replay: Callable[[int], None]) -> None:
        if not self._is_in_position and (self._replays or not position["batch"]):
            self._load_start_of_epoch(position["start"]["loader"])
        self.generators.restore(position["start"]["generators"])
        self._loader.set_epoch(position["epoch"])
        if not position["batch"]:
            self._start_pass()
            return
        if self._replays or position["now"]["loader"] is None:
            on_replay(position["batch"])
            self._replay(position)
        else:
            self._load_state(position["now"]["loader"])
            self._start_pass()
        self.generators.restore(position["now"]["generators"])

    def _load_start_of_epoch(self, state: Any) -> None:
        if state is None or not self._saves_state:
            return
        self._load_state(state)
        if self._loader.has_lagging_state:
            self._start_pass()
            while self.read() is not END:
                pass

    def _start_pass(self) -> None:
        self._has_yielded = False
        self._is_ahead = True
        self._iterator = self._stop.load(iter, self._loader.source)
        self._stop.shield_from_workers()

    def _replay(self, position: DataPosition) -> None:
        """Reads the batches that were trained on, and warns if they have come out differently."""
        found = _NO_BATCHES
        is_undisturbed = True
        self._start_pass()
        for number in range(1, position["batch"] + 1):
            if number == position["batch"] and position["before"] is not None:
                # If `on_step` drew from the generators, only the last batch can come out as it did.
                is_undisturbed = self.generators.are_at(position["before"])
                self.generators.restore(position["before"])
            if (batch := self.read()) is END:
                break
            found = self._extend(found, batch)
        last, whole = position["fingerprints"] or found
        if batch is END or found[0] != last or (is_undisturbed and found[1] != whole):
            warn(
                f"The loader does not give the batches of epoch {position['epoch'] + 1} as it did before, so "
                "this resumed run differs from an unbroken one. Its data or settings have changed, or it has a state "
                "that fit cannot save. Give it state_dict and load_state_dict methods, or seed it in set_epoch."
            )

    def _extend(self, checksums: _Checksums, batch: Any) -> _Checksums:
        last = self._checksum(batch)
        return last, zlib.crc32(last.to_bytes(4), checksums[1])

    def _snapshot(self, loader_state: Any) -> RngSnapshot:
        return RngSnapshot(generators=self.generators.state(), loader=loader_state)

    def _loader_state(self) -> Any:
        """Returns a copy of the loader's state, or None if it has none that is needed and that a file can hold."""
        if not self._saves_state:
            return None
        state = self._loader.source.state_dict()
        if not self._is_state_checked:
            self._is_state_checked = True
            try:
                encode({"loader.state_dict()": state})
            except CheckpointError as error:
                warn(f"{error} A resume will read the loader again from the start of the epoch.")
                self._saves_state = False
                self._replays = True
                return None
        return copy.deepcopy(state)

    def _load_state(self, state: Any) -> None:
        try:
            self._loader.source.load_state_dict(copy.deepcopy(state))
        except Exception as error:
            raise CheckpointError(f"The loader cannot load its saved state ({error!r}). Make it as before.") from error
