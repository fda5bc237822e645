"""A run's folder: which checkpoint to go on from, and which to delete."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ort_trainer._base.atomic import remove_leftovers
from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.lock import LOCK_NAME, locked
from ort_trainer._base.validation import warn
from ort_trainer._fit import catalog, metrics
from ort_trainer._fit.catalog import Saved
from ort_trainer._fit.team import Team
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._summary import loop_summary


class RunFolder:
    """All ranks know the same checkpoints. Each writes its own part; rank 0 alone locks, renames and deletes."""

    def __init__(self, path: Path, keep: int | None, team: Team) -> None:
        self.path, self._keep, self._team = path, keep, team
        self._saved: list[Saved] = []  # oldest first
        self._broken: list[Saved] = []  # newer than the one to go on from

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            found = self._team.leader(lambda: [saved.as_message() for saved in self._claim(stack, resume)])
            self._saved = [Saved.from_message(self.path, message) for message in found]
            self._team.each(self._check_shared)
            yield

    def _claim(self, stack: contextlib.ExitStack, resume: bool) -> list[Saved]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self.path / LOCK_NAME))
            found = catalog.scan(self.path)
            if not resume and (found or metrics.has_rows(self.path)):
                reached = f" that has reached step {found[-1].order[1]}" if found else ""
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

    def newest_whole(self) -> Saved | None:
        """Changes nothing in the folder, and raises rather than start again over checkpoints that were whole once."""
        flaws = []
        while self._saved and (flaw := self._flaw(self._saved[-1])):
            flaws.append(flaw)
            self._broken.append(self._saved.pop())
        if not self._saved and (len(self._broken) > 1 or any(saved.is_complete for saved in self._broken)):
            raise CheckpointError(
                f"No checkpoint in {self.path} is whole. {flaws[0]} To start afresh, choose another folder."
            )
        if flaws and self._team.leads:
            instead = f"goes on from {self._saved[-1].parts[0].name}" if self._saved else "starts from the beginning"
            warn(f"{' '.join(flaws)} The run {instead}.")
        return self._saved[-1] if self._saved else None

    def _flaw(self, saved: Saved) -> str | None:
        if not saved.is_complete:
            return f"{saved.parts[0]} is incomplete: only {len(saved.parts)} of its {saved.ranks} parts exist."
        ours = saved.parts[self._team.rank :: self._team.size]
        verdicts = [verdict for share in self._team.each(lambda: list(map(_examine, ours))) for verdict in share]
        if flaw := next((flaw for flaw, _ in verdicts if flaw), None):
            return flaw
        is_mixed = len({moment for _, moment in verdicts}) > 1  # a kill came while the ranks were replacing them
        return f"The parts of {saved.parts[0]} are from different saves." if is_mixed else None

    def clear_leftovers(self) -> None:
        """Call once the run is known to be this folder's."""
        self._team.leader(self._clear_leftovers)
        self._saved = [saved for saved in self._saved if saved.is_ours]

    def _clear_leftovers(self) -> None:
        for pattern in ("step-*", metrics.path_in(self.path).name):
            remove_leftovers(self.path, pattern)
        for path in (part for saved in self._broken for part in saved.parts):
            with _trying(f"rename {path}"):
                _set_aside(path)

    def improves(self, eval_loss: float | None) -> bool:
        if eval_loss is None or not math.isfinite(eval_loss):
            return False
        best = catalog.best_of(self._saved)
        return best is None or best.eval_loss is None or eval_loss < best.eval_loss

    def add(self, order: tuple[int, int], eval_loss: float | None, write: Callable[[Path], None]) -> Saved:
        """Has every rank write its part, and only then deletes what is no longer kept."""
        names = self._team.leader(lambda: catalog.free_names(self.path, order, self._team.size))
        parts = tuple(self.path / name for name in names)
        self._team.each(lambda: write(parts[self._team.rank]))
        is_known = eval_loss is not None and math.isfinite(eval_loss)
        new = Saved(parts, len(parts), order, eval_loss if is_known else None)
        self._saved = [saved for saved in self._saved if saved.parts != parts] + [new]
        self._prune()
        return new

    def _prune(self) -> None:
        if self._keep is None:
            return
        kept = [*[saved for saved in self._saved if saved.is_complete][-self._keep :], catalog.best_of(self._saved)]
        if self._team.leads:
            for path in (part for saved in self._saved if saved not in kept for part in saved.parts):
                if catalog.is_ours(path):  # the script may have saved over it
                    with _trying(f"delete {path}"):
                        path.unlink()
        self._saved = [saved for saved in self._saved if saved in kept]


def _examine(path: Path) -> tuple[str | None, str]:
    """What is wrong with the file, and the moment of the run that it is from."""
    try:
        with open_file(path) as file:
            return None, repr((catalog.stored_order(file.state), loop_summary(file.state)))
    except CheckpointError as error:
        # A file that cannot be read today, or that a later release wrote, may be whole. Going back would lose work.
        if isinstance(error.__cause__, OSError) or "has format version" in str(error):
            raise
        return str(error).partition(". Use an earlier")[0].rstrip(".") + ".", ""


def _set_aside(path: Path) -> None:
    """Kept, since most of it may be of use; renamed, so that it is never taken for a part of a later save."""
    if catalog.could_be_ours(path):
        names = itertools.chain([f"{path}.damaged"], (f"{path}.{number}.damaged" for number in itertools.count(2)))
        path.rename(next(name for name in names if not os.path.lexists(name)))


@contextlib.contextmanager
def _trying(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"Cannot {what}: {error.strerror}.")
