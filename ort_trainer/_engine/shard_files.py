"""Saves a ZeRO shard without replacing another rank's, even if all ranks name one path.

A rank may save alone, so the ranks cannot talk. The first to come takes the path, and the others save beside it.
"""

from pathlib import Path

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.lock import locked
from ort_trainer._base.validation import warn
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._schema import State
from ort_trainer.checkpoint._shards import is_shard, path_beside, place_of, rank_tag
from ort_trainer.checkpoint._write import explaining_failure, write


def write_shard(path: Path, state: State, *, overwrite: bool) -> None:
    rank, size = place_of(state)
    if rank_tag(rank, size) in path.name:
        write(path, state, overwrite=overwrite)
        return
    with explaining_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_name(f".{path.name[:48]}.lock"), wait=True):
            if not _is_another_ranks(path, state, overwrite):
                write(path, state, overwrite=overwrite)
                return
    beside = path_beside(path, rank, size)
    write(beside, state, overwrite=overwrite)
    warn(
        f"{path} holds another rank's shard, so that of rank {rank} is in {beside.name}. "
        f"Keep the files together: loading {path.name} reads them all."
    )


def _is_another_ranks(path: Path, state: State, overwrite: bool) -> bool:
    """Tells whether the file is another rank's shard of this save.

    With `overwrite`, a shard of an earlier save counts too: its rank is about to replace it.
    """
    try:
        with open_file(path, verify=False) as file:
            found = file.state
    except CheckpointError:
        return False
    rank, size = place_of(state)
    their_rank, their_size = place_of(found)
    is_same_save = found.get("train_step_info") == state["train_step_info"]
    return is_shard(found) and their_size == size and their_rank != rank and (overwrite or is_same_save)
