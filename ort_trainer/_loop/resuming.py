"""Brings the trainer, the generators and the place in the data to where the run stands."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from ort_trainer._errors import CheckpointError
from ort_trainer._loop.catalog import Saved
from ort_trainer._loop.feed import Feed, Mark, Place, place_at
from ort_trainer._loop.generators import Generators
from ort_trainer._loop.team import Team
from ort_trainer._validation import warn
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._shards import is_shard

if TYPE_CHECKING:
    from ort_trainer._trainer.trainer import ORTTrainer


class LoopState(TypedDict):
    """What a checkpoint holds as `resume.loop`. Later releases must read it: add keys, and change none."""

    place: Place
    rank: int
    ranks: int
    counters: tuple[int, int]  # micro-batches and updates; steps outside `fit` outdate all below
    losses: list[float]  # of the open accumulation window
    eval_loss: float | None  # of these very weights
    owes_evaluation: bool


@dataclass
class Memory:
    """What one call of `fit` leaves for the next on the same trainer."""

    state: LoopState | None = None  # a load replaces this object
    feed: Feed | None = None
    newest: Saved | None = None  # of the folder, if the trainer has grown from it and so need not load it
    was_cut_short: bool = False


def load(trainer: "ORTTrainer", saved: Saved, team: Team) -> None:
    own = saved.parts[team.rank % saved.ranks]
    with open_file(own, verify=False) as file:
        paths = saved.parts if is_shard(file.state) else (own,)
    if (ahead := trainer.train_step_info.optimization_step) > saved.order[1]:
        warn(f"The trainer was at step {ahead}, and goes back to {own}. To keep its state, choose another folder.")
    try:
        trainer.load_checkpoint(*paths)
    except CheckpointError as error:
        raise type(error)(
            f"Cannot resume from {own}: {str(error).partition(' Pass ')[0]} "
            "Make the trainer as it was, or to start a new run, choose another folder."
        ) from error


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
