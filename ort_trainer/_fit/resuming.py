"""Brings the trainer, the generators and the place in the data to where the run stands."""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from ort_trainer._base.errors import CheckpointError, OtherOptimizerError
from ort_trainer._base.turns import turn
from ort_trainer._base.validation import warn
from ort_trainer._fit.catalog import Saved, stored_order
from ort_trainer._fit.changes import Change, Changes
from ort_trainer._fit.config import FitConfig, Position
from ort_trainer._fit.resumable_loader import Mark, Place, ResumableLoader, place_at
from ort_trainer._fit.team import Team
from ort_trainer._torch.generators import Generators
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._schema import State
from ort_trainer.checkpoint._shards import is_shard
from ort_trainer.checkpoint._summary import loop_summary

if TYPE_CHECKING:
    from ort_trainer._trainer import ORTTrainer


class LoopState(TypedDict):
    """What a checkpoint holds as `resume.loop`. Later releases must read it: add keys, and change none."""

    place: Place
    rank: int
    ranks: int
    counters: tuple[int, int]  # micro-batches and updates; steps outside `fit` outdate all below
    losses: list[float]  # of the open accumulation window
    eval_loss: float | None  # of these very weights
    owes_evaluation: bool
    changes: NotRequired[list[Change]]
    saved_by_fit: NotRequired[bool]  # and not by the script, whatever the file's name


@dataclass
class FitCache:
    """What one call of `fit` leaves for the next on the same trainer."""

    changes: Changes
    fingerprint: str | None = None  # of the ONNX model that the trainer was made from
    state: LoopState | None = None  # a load replaces this object
    feed: ResumableLoader | None = None
    newest: Saved | None = None  # of the folder, if the trainer has grown from it and so need not load it
    was_cut_short: bool = False
    lock: AbstractContextManager[object] = field(default_factory=threading.RLock)  # one call at a time


def load(trainer: "ORTTrainer", saved: Saved, plan: FitConfig, changes: Changes, team: Team) -> bool:
    """Returns whether the checkpoint is past this call's goal, so that a later call of the script goes on from it."""
    own = saved.parts[team.rank % saved.ranks]
    with open_file(own, verify=False) as file:
        paths = saved.parts if is_shard(file.state) else (own,)
        is_past = plan.is_passed_at(_position_in(file.state))
        wanted = [change for change in _changes_in(file.state) if not plan.is_passed_at(change["end"])]
    if (ahead := trainer.train_step_info.optimization_step) > saved.order[1]:
        warn(f"The trainer was at step {ahead}, and goes back to {own}. To keep its state, choose another folder.")
    try:
        with turn(), changes.moving_to(wanted):
            _load_files(trainer, paths, is_past)
    except CheckpointError as error:
        raise type(error)(
            f"Cannot resume from {own}: {str(error).partition(' Pass ')[0]} "
            "Make the trainer as it was, or to start a new run, choose another folder."
        ) from error
    return is_past


def _load_files(trainer: "ORTTrainer", paths: tuple[Path, ...], is_past: bool) -> None:
    try:
        trainer.load_checkpoint(*paths)
    except CheckpointError as error:
        if not is_past or isinstance(error, OtherOptimizerError):
            raise
        # The script has yet to add the groups or the scheduler of a later call, which then loads these parts.
        trainer.load_checkpoint(*paths, restore_optimizer=False, restore_lr=False)


def _position_in(state: State) -> Position:
    resume, loop = state.get("resume", {}), loop_summary(state)
    return (stored_order(state)[1], resume.get("accumulated", 0)), (loop["epoch"] or 0, loop["batch"] or 0)


def _changes_in(state: State) -> list[Change]:
    loop = state.get("resume", {}).get("loop")
    return list(loop.get("changes", ())) if isinstance(loop, dict) else []


def place_for(state: Any, generators: Generators, team: Team) -> Place:
    """The state's place, or the nearest to it if the state is another rank's."""
    if not _has_keys(state, LoopState) or not _has_keys(state["place"], Place):
        raise CheckpointError("The position in the data is not as fit saves it. Load with restore_steps=False.")
    place: Place = state["place"]
    if (state["rank"], state["ranks"]) == (team.rank, team.size):
        return place
    batch = place["batch"] * state["ranks"] // team.size
    if batch:
        warn(
            f"The position in the data was saved by rank {state['rank']} of {state['ranks']}, and this is rank "
            f"{team.rank} of {team.size}. The epoch goes on after batch {batch}, so some samples may be repeated or "
            "skipped in it."
        )
    return place_at(place["epoch"], batch, Mark(generators=generators.state(), loader=None))


def _has_keys(value: Any, schema: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= schema.__required_keys__
