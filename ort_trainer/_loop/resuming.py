"""Brings the trainer, the generators and the place in the data to where the run stands."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from ort_trainer._errors import CheckpointError
from ort_trainer._loop.catalog import Saved
from ort_trainer._loop.feed import Mark, Place
from ort_trainer._loop.generators import Generators
from ort_trainer._loop.team import Team
from ort_trainer._validation import warn
from ort_trainer.checkpoint._load import to_torch
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._shards import is_shard

if TYPE_CHECKING:
    from ort_trainer._trainer.trainer import ORTTrainer


class LoopState(TypedDict):
    """What a checkpoint holds as `resume.loop`."""

    place: Place
    rank: int
    ranks: int
    losses: list[float]  # of the open accumulation window
    eval_loss: float | None  # of these very weights
    owes_evaluation: bool


@dataclass
class Memory:
    """What one call of `fit` leaves for the next on the same trainer."""

    team: Team | None = None
    state: LoopState | None = None  # a load replaces this object
    ended_at: Saved | None = None  # if that was its goal: whatever the script did afterwards is newer than the file
    iterator: Any = None  # a loader that can be read only once


def load(trainer: "ORTTrainer", saved: Saved, team: Team) -> LoopState | None:
    """Returns this rank's own loop state, which merged shards would not."""
    own = saved.parts[team.rank % saved.ranks]
    with open_file(own, _read_loop_only, verify=False) as file:
        paths = saved.parts if is_shard(file.state) else (own,)
        state: LoopState | None = file.state.get("resume", {}).get("loop")
    try:
        trainer.load_checkpoint(*paths)
    except CheckpointError as error:
        raise type(error)(
            f"Cannot resume from {own}: {str(error).partition(' Pass ')[0]} "
            "Make the trainer as it was, or to start a new run, choose another folder."
        ) from error
    return state


def _read_loop_only(stored: Any, tag: str, path: tuple[object, ...]) -> Any:
    if path[:2] != ("resume", "loop"):
        return stored
    return stored.read() if tag == "array" else to_torch(stored.read())


def place_for(state: LoopState, generators: Generators, team: Team) -> Place:
    """The state's place, or the nearest to it if the state is another rank's."""
    if not isinstance(state, dict) or not state.keys() >= LoopState.__required_keys__:
        raise CheckpointError("The position in the data is not as fit saves it. Load with restore_steps=False.")
    place = state["place"]
    if (state["rank"], state["ranks"]) == (team.rank, team.size):
        return place
    batch = place["batch"] * state["ranks"] // team.size
    if batch:
        warn(
            f"The position in the data was saved by rank {state['rank']} of {state['ranks']}, and this is rank "
            f"{team.rank} of {team.size}. The epoch goes on after batch {batch}, so some samples may be repeated or "
            "skipped in it."
        )
    mark = Mark(generators=generators.state(), loader=None)
    return Place(epoch=place["epoch"], batch=batch, start=mark, before=None, fingerprint=None, now=mark)
