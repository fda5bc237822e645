"""Keeps the loop's state in the trainer's, so that a checkpoint resumes whenever it is saved, and by whomever."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

from ort_trainer._fit.catalog import Checkpoint, Counters
from ort_trainer._fit.changes import Change
from ort_trainer._fit.config import EarlyStop, RunPosition
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.metrics import Row
from ort_trainer._fit.monitor import Figures, Monitor, Standing, after_evaluation, monitor_of, standing_from
from ort_trainer._fit.resumable_loader import DataPosition, ResumableLoader


class LoopState(TypedDict):
    """What a checkpoint holds as `resume.loop`. Later releases must read it: add keys, and change none."""

    place: DataPosition
    rank: int
    ranks: int
    counters: Counters  # steps outside `fit` outdate the next four
    losses: list[float]  # of the open accumulation window
    eval_loss: float | None  # of these very weights
    figures: NotRequired[Figures]  # likewise, that loss and the metrics
    owes_evaluation: bool
    standing: NotRequired[Standing | None]
    stops: NotRequired[list[EarlyStop]]
    user_state: NotRequired[dict[str, Any]]  # only in what `fit` saves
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
        self.standing: Standing | None = stored.get("standing")
        self.stops: list[EarlyStop] = stored.get("stops", [])
        if stored.get("counters") != context.counters:
            stored = {}
        self.losses: list[float] = stored.get("losses", [])
        self.figures: Figures = stored.get("figures", {})
        if not self.figures and stored.get("eval_loss") is not None:  # as the first release saved it
            self.figures = {"eval_loss": stored["eval_loss"]}
        self.owes_evaluation: bool = stored.get("owes_evaluation", False) and context.config.eval_loader is not None
        is_saved = newest is not None and newest.counters == context.counters
        self.status = SaveStatus.SAVED if is_saved else SaveStatus.UNSAVED
        self.publish()

    @property
    def position(self) -> RunPosition:
        data = self.loader.position
        return (self._context.step, self._context.state.accumulator.count), (data["epoch"], data["batch"])

    @property
    def monitor(self) -> Monitor:
        """That of the latest call with an evaluation loader."""
        return monitor_of(self.standing)

    def is_at_goal(self) -> bool:
        return self._context.config.is_reached_at(self.position, self.stops)

    def is_past_goal(self) -> bool:
        return self._context.config.is_passed_at(self.position, self.stops)

    def is_out_of_patience(self) -> bool:
        patience = self._context.config.patience
        return patience is not None and self.standing is not None and self.standing["misses"] >= patience

    def follow_monitor(self, rows: list[Row]) -> None:
        """Takes on this call's monitor and patience. `rows` are the history so far."""
        config = self._context.config
        if config.eval_loader is None:
            return
        self.owes_evaluation |= bool(self.figures) and config.monitor.name not in self.figures
        if self.standing is None or self.monitor != config.monitor:
            settled = [row for row in rows if row["step"] != self._context.step or not self.owes_evaluation]
            self.standing = standing_from(settled, config.monitor)
        self._stop_if_out_of_patience()
        self.publish()

    def note_evaluation(self, figures: Figures) -> None:
        assert self.standing is not None
        self.figures = figures
        self.owes_evaluation = False
        self.standing = after_evaluation(self.standing, self._context.step, figures)
        self._stop_if_out_of_patience()

    def _stop_if_out_of_patience(self) -> None:
        if self.is_out_of_patience() and not self.is_at_goal():
            self.stops = [*self.stops, EarlyStop(terms=self._context.config.terms, position=self.position)]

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
            eval_loss=self.figures.get("eval_loss"),
            figures=self.figures,
            owes_evaluation=self.owes_evaluation,
            standing=self.standing,
            stops=self.stops,
            changes=context.cache.changes.made,
            saved_by_fit=saved_by_fit,
        )
        if saved_by_fit and (user_state := context.cache.user_state.states()):
            state["user_state"] = user_state
        context.state.loop = context.cache.published = state
