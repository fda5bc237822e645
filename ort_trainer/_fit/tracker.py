"""Keeps the loop's state in the trainer's, so that a checkpoint resumes whenever it is saved, and by whomever."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

from ort_trainer._fit.catalog import Checkpoint, Counters
from ort_trainer._fit.changes import Change
from ort_trainer._fit.config import RunPosition
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.resumable_loader import DataPosition, ResumableLoader


class LoopState(TypedDict):
    """What a checkpoint holds as `resume.loop`. Later releases must read it: add keys, and change none."""

    place: DataPosition
    rank: int
    ranks: int
    counters: Counters  # steps outside `fit` outdate the next three
    losses: list[float]  # of the open accumulation window
    eval_loss: float | None  # of these very weights
    owes_evaluation: bool
    changes: NotRequired[list[Change]]
    saved_by_fit: NotRequired[bool]  # and not by the script, whatever the file's name


class SaveStatus(enum.Enum):
    SAVED = enum.auto()
    UNSAVED = enum.auto()
    UNSAVABLE = enum.auto()  # a change is half made, or a save has failed


class Tracker:
    """Where the run stands. Its public attributes are those of `LoopState`, and are changed inside `changing`."""

    def __init__(self, context: FitContext, loader: ResumableLoader, newest: Checkpoint | None) -> None:
        self._context = context
        self.loader = loader
        stored: dict[str, Any] = context.state.loop or {}
        if stored.get("counters") != context.counters:
            stored = {}
        self.losses: list[float] = stored.get("losses", [])
        self.eval_loss: float | None = stored.get("eval_loss")
        self.owes_evaluation: bool = stored.get("owes_evaluation", False) and context.config.eval_loader is not None
        is_saved = newest is not None and newest.counters == context.counters
        self.status = SaveStatus.SAVED if is_saved else SaveStatus.UNSAVED
        self.publish()

    @property
    def position(self) -> RunPosition:
        data = self.loader.position
        return (self._context.step, self._context.state.accumulator.count), (data["epoch"], data["batch"])

    def is_at_goal(self) -> bool:
        return self._context.config.is_reached_at(self.position)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Surrounds a change to the state. If the block raises, the state stays unsavable."""
        self.status = SaveStatus.UNSAVABLE
        yield
        self.publish()
        self.status = SaveStatus.UNSAVED

    def publish(self, *, saved_by_fit: bool = False) -> None:
        """Replaces the trainer's copy of the loop's state."""
        context = self._context
        state: Any = LoopState(
            place=self.loader.position,
            rank=context.ranks.rank,
            ranks=context.ranks.size,
            counters=context.counters,
            losses=self.losses,
            eval_loss=self.eval_loss,
            owes_evaluation=self.owes_evaluation,
            changes=context.cache.changes.made,
            saved_by_fit=saved_by_fit,
        )
        context.state.loop = context.cache.published = state
