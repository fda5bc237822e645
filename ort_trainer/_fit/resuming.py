"""Brings the trainer, the generators and the loader to where the run stands."""

from pathlib import Path
from typing import Any

from ort_trainer._base.errors import CheckpointError, OtherOptimizerError
from ort_trainer._base.turns import turn
from ort_trainer._base.validation import warn
from ort_trainer._engine.ranks import Ranks
from ort_trainer._fit.catalog import Checkpoint, stored_counters, stored_loop
from ort_trainer._fit.config import RunPosition
from ort_trainer._fit.context import FitContext
from ort_trainer._fit.display import Display
from ort_trainer._fit.folder import RunFolder
from ort_trainer._fit.protocols import Generators, Trainer
from ort_trainer._fit.resumable_loader import DataPosition, ResumableLoader, RngSnapshot, position_at
from ort_trainer._fit.starting_model import check_starting_model, note_starting_model
from ort_trainer._fit.tracker import LoopState
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._schema import State
from ort_trainer.checkpoint._summary import loop_summary


def resume(context: FitContext, folder: RunFolder, display: Display) -> tuple[Checkpoint | None, bool]:
    """Loads the folder's newest whole checkpoint, unless the trainer has grown from it.

    Returns that checkpoint, and whether it was loaded and is past this call's goal.
    """
    ranks = context.ranks
    fingerprint = context.cache.fingerprint
    if fingerprint is not None:
        ranks.run_on_first(lambda: check_starting_model(folder.path, fingerprint))
    newest = folder.newest_whole()
    must_load = newest != context.cache.newest or not context.continues_last_call()
    is_past_goal = False
    if newest is not None and any(ranks.maxima(must_load)):
        is_past_goal = any(ranks.run_on_all(lambda: _load(context, newest)))
        display.say(f"Resumed from step {context.step} ({newest.parts[0]}).")
    folder.clear_leftovers()
    if fingerprint is not None:
        ranks.run_on_first(lambda: note_starting_model(folder.path, fingerprint))
    return newest, is_past_goal


def _load(context: FitContext, checkpoint: Checkpoint) -> bool:
    """Loads this rank's part, with the settings that the run had changed. Returns whether it is past the goal."""
    config = context.config
    own = checkpoint.own_part(context.ranks.rank)
    paths = checkpoint.paths_for(context.ranks.rank)
    with open_file(own, verify=False) as file:
        stops = stored_loop(file.state).get("stops", ())
        is_past_goal = config.is_passed_at(_stored_position(file.state), stops)
        changes = stored_loop(file.state).get("changes", ())
    wanted = [change for change in changes if not config.is_passed_at(change["end"], stops)]
    if context.step > checkpoint.step:
        warn(
            f"The trainer was at step {context.step}, and goes back to {own}. To keep its state, choose another folder."
        )
    try:
        with turn(), context.cache.changes.moving_to(wanted):
            _load_files(context.trainer, paths, is_past_goal)
    except CheckpointError as error:
        # The error's own advice is about the arguments of load_checkpoint, which fit does not have.
        raise type(error)(
            f"Cannot resume from {own}: {error.problem} "
            "Make the trainer as it was, or to start a new run, choose another folder."
        ) from error
    return is_past_goal


def _load_files(trainer: Trainer, paths: tuple[Path, ...], is_past_goal: bool) -> None:
    try:
        trainer.load_checkpoint(*paths)
    except CheckpointError as error:
        if not is_past_goal or isinstance(error, OtherOptimizerError):
            raise
        # The script has yet to add the groups or the scheduler of a later call, which then loads these parts.
        trainer.load_checkpoint(*paths, restore_optimizer=False, restore_lr=False)


def _stored_position(state: State) -> RunPosition:
    _, step = stored_counters(state)
    accumulated = state.get("resume", {}).get("accumulated", 0)
    loop = loop_summary(state)
    return (step, accumulated), (loop["epoch"] or 0, loop["batch"] or 0)


def restore_user_state(context: FitContext, is_past_goal: bool) -> None:
    """Gives the objects of the argument `state` what the trainer has loaded for them, if it has loaded anything."""
    is_loaded = not context.continues_last_call()
    stored = context.state.loop if isinstance(context.state.loop, dict) else {}
    if is_loaded:
        context.cache.best = None
        context.cache.user_state.note_load(stored.get("user_state", {}))
    expects_states = is_loaded and bool(stored) and not is_past_goal
    context.cache.user_state.adopt(context.config.state or {}, expects_states=expects_states)


def position_loader(context: FitContext) -> ResumableLoader:
    """Returns this call's loader at the trainer's position in the data, and sets the generators to match."""
    config = context.config
    cache = context.cache
    generators = context.framework.find_generators(config.loader, config.eval_loader)
    stored = context.state.loop
    position = None if stored is None else _own_position(stored, generators, context.ranks)
    loader = ResumableLoader(config.loader, context.framework, generators, context.stop, position)
    if cache.loader is not None and context.continues_last_call():
        loader.take_over(cache.loader, rewinds=cache.was_cut_short)
    else:
        loader.rewind_generators()
    cache.loader = loader
    cache.newest = None  # until the call ends in a known state
    cache.was_cut_short = True
    return loader


def _own_position(stored: Any, generators: Generators, ranks: Ranks) -> DataPosition:
    """Returns the stored position, or the nearest to it if another rank saved it."""
    if not _has_keys(stored, LoopState) or not _has_keys(stored["place"], DataPosition):
        raise CheckpointError("The position in the data is not as fit saves it. Load with restore_steps=False.")
    position: DataPosition = stored["place"]
    if (stored["rank"], stored["ranks"]) == (ranks.rank, ranks.size):
        return position
    batch = position["batch"] * stored["ranks"] // ranks.size
    if batch:
        warn(
            f"The position in the data was saved by rank {stored['rank']} of {stored['ranks']}, and this is rank "
            f"{ranks.rank} of {ranks.size}. The epoch goes on after batch {batch}, so some samples may be repeated or "
            "skipped in it."
        )
    return position_at(position["epoch"], batch, RngSnapshot(generators=generators.state(), loader=None))


def _has_keys(value: object, schema: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= schema.__required_keys__
