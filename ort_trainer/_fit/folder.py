"""A run's folder: which checkpoint to go on from, and which to delete."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ort_trainer._base.atomic import remove_leftovers
from ort_trainer._base.errors import CheckpointError, NewerFormatError
from ort_trainer._base.lock import LOCK_NAME, locked
from ort_trainer._base.validation import warn
from ort_trainer._engine.ranks import Ranks
from ort_trainer._fit import catalog, metrics
from ort_trainer._fit.catalog import Checkpoint, Counters
from ort_trainer._fit.monitor import Figures, Monitor, finite
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._summary import loop_summary


class RunFolder:
    """All ranks know the same checkpoints. Each writes its own part; rank 0 alone locks, renames and deletes."""

    def __init__(self, path: Path, keep: int | None, ranks: Ranks) -> None:
        self.path = path
        self._keep = keep
        self._ranks = ranks
        self._checkpoints: list[Checkpoint] = []  # oldest first
        self._broken: list[Checkpoint] = []  # newer than the one to go on from

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        """Locks the folder, and lists its checkpoints."""
        with contextlib.ExitStack() as stack:
            messages = self._ranks.run_on_first(lambda: list(map(Checkpoint.as_message, self._claim(stack, resume))))
            self._checkpoints = [Checkpoint.from_message(self.path, message) for message in messages]
            self._ranks.run_on_all(self._check_shared)
            yield

    def _claim(self, stack: contextlib.ExitStack, resume: bool) -> list[Checkpoint]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self.path / LOCK_NAME))
            found = catalog.scan(self.path)
            if not resume and (found or metrics.has_rows(self.path)):
                reached = f" that has reached step {found[-1].step}" if found else ""
                raise CheckpointError(
                    f"{self.path} already holds a run{reached}, and resume=False would mix a new one into it. "
                    "Choose another folder, or pass resume=True to go on."
                )
        except CheckpointError:
            raise
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
            raise CheckpointError(f"Cannot keep checkpoints in {self.path}: {cause}. Choose another folder.") from error
        return found

    def _check_shared(self) -> None:
        if not (self.path / LOCK_NAME).exists():
            raise CheckpointError(f"{self.path} is not the folder that rank 0 uses. Choose one that all ranks share.")

    def newest_whole(self) -> Checkpoint | None:
        """Returns the checkpoint to go on from, and changes nothing in the folder.

        It raises rather than start again over checkpoints that were whole once.
        """
        flaws = []
        while self._checkpoints and (flaw := self._flaw(self._checkpoints[-1])):
            flaws.append(flaw)
            self._broken.append(self._checkpoints.pop())
        newest = self._checkpoints[-1] if self._checkpoints else None
        had_whole_one = len(self._broken) > 1 or any(checkpoint.is_complete for checkpoint in self._broken)
        if newest is None and had_whole_one:
            raise CheckpointError(
                f"No checkpoint in {self.path} is whole. {flaws[0]} To start afresh, choose another folder."
            )
        if flaws and self._ranks.rank == 0:
            instead = f"goes on from {newest.parts[0].name}" if newest else "starts from the beginning"
            warn(f"{' '.join(flaws)} The run {instead}.")
        return newest

    def _flaw(self, checkpoint: Checkpoint) -> str | None:
        """Returns what is wrong with a checkpoint, if anything. The ranks share the reading of its parts."""
        parts = checkpoint.parts
        if not checkpoint.is_complete:
            return f"{parts[0]} is incomplete: only {len(parts)} of its {checkpoint.ranks} parts exist."
        own_parts = parts[self._ranks.rank :: self._ranks.size]
        shares = self._ranks.run_on_all(lambda: list(map(_examine, own_parts)))
        flaws, moments = zip(*itertools.chain(*shares), strict=True)
        if any(flaws):
            return next(filter(None, flaws))
        is_mixed = len(set(moments)) > 1  # a kill came while the ranks were replacing them
        return f"The parts of {parts[0]} are from different saves." if is_mixed else None

    def clear_leftovers(self) -> None:
        """Clears away what a killed run left. Call it once the run is known to be this folder's."""
        self._ranks.run_on_first(self._clear_leftovers)
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.is_ours]

    def _clear_leftovers(self) -> None:
        for pattern in ("step-*", metrics.path_in(self.path).name):
            remove_leftovers(self.path, pattern)
        for path in (part for checkpoint in self._broken for part in checkpoint.parts):
            with _warning_on_failure(f"rename {path}"):
                _set_aside(path)

    def best(self, monitor: Monitor) -> Checkpoint | None:
        return catalog.best_of(self._checkpoints, monitor)

    def add(self, counters: Counters, figures: Figures, monitor: Monitor, write: Callable[[Path], None]) -> Checkpoint:
        """Has every rank write its part, and only then deletes what is no longer kept."""
        names = self._ranks.run_on_first(lambda: catalog.free_names(self.path, counters, self._ranks.size))
        parts = tuple(self.path / name for name in names)
        self._ranks.run_on_all(lambda: write(parts[self._ranks.rank]))
        new = Checkpoint(parts, len(parts), counters, finite(figures), monitor)
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.parts != parts] + [new]
        self._prune()
        return new

    def _prune(self) -> None:
        if self._keep is None:
            return
        complete = [checkpoint for checkpoint in self._checkpoints if checkpoint.is_complete]
        kept = [*complete[-self._keep :], catalog.best_of(complete)]
        dropped = [part for checkpoint in self._checkpoints if checkpoint not in kept for part in checkpoint.parts]
        if self._ranks.rank == 0:
            for path in dropped:
                if catalog.is_ours(path):  # the script may have saved over it
                    with _warning_on_failure(f"delete {path}"):
                        path.unlink()
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint in kept]


def _examine(path: Path) -> tuple[str | None, str]:
    """Returns what is wrong with the file, and the moment of the run that it is from."""
    try:
        with open_file(path) as file:
            return None, repr((catalog.stored_counters(file.state), loop_summary(file.state)))
    except CheckpointError as error:
        # A file that cannot be read today, or that a later release wrote, may be whole. Going back would lose work.
        if isinstance(error.__cause__, OSError) or isinstance(error, NewerFormatError):
            raise
        return error.problem.rstrip(".") + ".", ""


def _set_aside(path: Path) -> None:
    """Renames a damaged file, so that it is never taken for a part of a later save. Most of it may be of use."""
    if catalog.could_be_ours(path):
        numbered = (f"{path}.{number}.damaged" for number in itertools.count(2))
        names = itertools.chain([f"{path}.damaged"], numbered)
        path.rename(next(name for name in names if not os.path.lexists(name)))


@contextlib.contextmanager
def _warning_on_failure(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"Cannot {what}: {error.strerror}.")
