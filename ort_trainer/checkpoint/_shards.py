"""Merges the files that the ranks of a ZeRO or Megatron run saved into the state of a single rank."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ort_trainer._base.errors import CheckpointError
from ort_trainer.checkpoint._schema import State
from ort_trainer.checkpoint._stored import AnyArray, in_memory, is_array, same_bits

# Joins the values that several ranks hold for a weight or a moment, given its partition_info and its path.
Join = Callable[[list[AnyArray], State, str], AnyArray]

_ONE_RANK = {"zero_stage": 0, "world_rank": 0, "world_size": 1, "data_parallel_size": 1, "horizontal_parallel_size": 1}
_MUST_AGREE = ("mixed_precision", "world_size", "zero_stage", "optimizer_name", "horizontal_parallel_size")
_OWN_RESUME = ("gradients", "loop")  # what each rank has for itself
_COUNTER_SLOTS = ("Update_Count", "Step")


def is_shard(state: Mapping[str, Any]) -> bool:
    if _option(state, "world_size") <= 1:
        return False
    return _option(state, "zero_stage") > 0 or _option(state, "horizontal_parallel_size") > 1


def place_of(state: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the rank that saved it, and the world size."""
    return _option(state, "world_rank"), _option(state, "world_size")


def rank_tag(rank: int, size: int) -> str:
    """Returns the part of a file's name that says whose it is."""
    return f".rank{rank}-of-{size}"


def path_beside(path: Path, rank: int, size: int) -> Path:
    """Returns where a rank's shard is, if it was saved to a path that another rank had taken."""
    return path.with_name(f"{path.stem}{rank_tag(rank, size)}{path.suffix}")


def resume_for(state: Mapping[str, Any], rank: int, size: int) -> State:
    """Returns `resume` as this rank takes it. Refuses an open accumulation window of another rank."""
    resume: State = state["resume"]
    saved_rank, saved_size = place_of(state)
    if "ranks" in resume:
        saved_size = len(resume["ranks"])
        saved_rank = rank if saved_size == size else 0
        resume = resume | resume["ranks"][str(saved_rank)]
    if resume["accumulated"] and saved_size != size:
        raise CheckpointError(
            f"The state was saved inside an accumulation window at world size {saved_size}, and this run's is {size}.",
            advice="Pass restore_steps=False to load the rest, or call flush() before saving.",
        )
    if resume["accumulated"] and saved_rank != rank:
        raise CheckpointError(
            f"The state holds the open accumulation window of rank {saved_rank}, and this is rank {rank}. "
            "Load this rank's own file, or call flush() before saving."
        )
    return resume


def merge(files: list[tuple[str, State]]) -> State:
    """Merges (file name, state) pairs, given in any order. Only the arrays that were cut are read into memory."""
    _check_same_save(files)
    states = _in_rank_order(files)
    # Ranks that are `width` apart hold the same Megatron slice, which ZeRO may have cut further.
    width = max(1, _option(states[0], "horizontal_parallel_size"))
    slices = [_combine(states[start::width], _join_zero) for start in range(min(width, len(states)))]
    merged = _combine(slices, _join_megatron)
    del merged["partition_info"]
    merged["trainer_options"] = merged["trainer_options"] | _ONE_RANK
    if all("resume" in state for state in states):
        merged["resume"] = _merge_resumes([state["resume"] for state in states])
    return merged


def _merge_resumes(resumes: list[State]) -> State:
    for key in ("seed", "accumulated"):
        _common([resume.get(key) for resume in resumes], f"resume/{key}")
    own = {str(rank): {key: resume.get(key) for key in _OWN_RESUME} for rank, resume in enumerate(resumes)}
    return resumes[0] | {"gradients": {}, "ranks": own}


def _option(state: Mapping[str, Any], name: str) -> int:
    value = state.get("trainer_options", {}).get(name, _ONE_RANK[name])
    if not isinstance(value, int | np.integer):
        raise CheckpointError(f"The checkpoint is damaged: trainer_options/{name} is not an integer. Use another one.")
    return int(value)


def _check_same_save(files: list[tuple[str, State]]) -> None:
    first_name, first = files[0]
    for name, state in files:
        if not is_shard(state):
            raise CheckpointError(f"{name} is a whole checkpoint, not a shard of a ZeRO run. Load it alone.")
        for key in _MUST_AGREE:
            ours = first["trainer_options"].get(key)
            theirs = state["trainer_options"].get(key)
            if not _same(ours, theirs):
                raise _wrong_files(
                    f"{first_name} and {name} are from different runs: {key} is {ours!r} and {theirs!r}."
                )
        if first.get("train_step_info") != state.get("train_step_info"):
            raise _wrong_files(
                f"{first_name} and {name} are shards from different steps: "
                f"{first.get('train_step_info')} and {state.get('train_step_info')}."
            )


def _in_rank_order(files: list[tuple[str, State]]) -> list[State]:
    first = files[0][1]
    world_size = _option(first, "world_size")
    by_rank: dict[int, tuple[str, State]] = {}
    for name, state in files:
        rank = _option(state, "world_rank")
        if not 0 <= rank < world_size:
            raise _wrong_files(f"{name} is damaged: it claims rank {rank} of {world_size}.")
        if rank in by_rank:
            raise _wrong_files(f"The shard of rank {rank} is repeated: {by_rank[rank][0]} and {name}.")
        by_rank[rank] = name, state
    # Without ZeRO, the first Megatron group has everything, and the other ranks are copies of it.
    needed = world_size if _option(first, "zero_stage") > 0 else _option(first, "horizontal_parallel_size")
    if missing := [rank for rank in range(min(needed, len(files) + 8)) if rank not in by_rank]:
        ranks = ", ".join(map(str, missing))
        if needed > len(files) + 8:
            ranks += ", ..."
        raise _wrong_files(f"{files[0][0]} is one of {needed} shards, and rank {ranks} is missing.")
    return [by_rank[rank][1] for rank in range(needed)]


def _combine(states: list[State], join: Join) -> State:
    merged = {part: values[0] for part, values in _gather(states).items()}  # user_dict and the like: the first one
    partitions = {name: infos[0] for name, infos in _gather([s.get("partition_info", {}) for s in states]).items()}

    def combine(values: list[Any], weight: str | None, path: str) -> Any:
        return join(values, partitions[weight], path) if weight in partitions else _common(values, path)

    weights = _gather([state["model"]["full_precision"] for state in states])
    for name in merged.get("resume", {}).get("buffers", ()):  # they follow rank 0
        del weights.get(name, [])[1:]
    merged["model"] = {"full_precision": {name: combine(values, name, name) for name, values in weights.items()}}
    if len({"optimizer" in state for state in states}) > 1:
        raise _wrong_files("Only some of the shards have optimizer state.")
    if "optimizer" in merged:
        merged["optimizer"] = {
            name: {
                slot: combine(values, None if slot in _COUNTER_SLOTS else name, f"{name}/{slot}")
                for slot, values in _gather(slots).items()
            }
            for name, slots in _gather([state["optimizer"] for state in states]).items()
        }
    return merged | {"partition_info": partitions}


def _gather(tables: list[State]) -> dict[str, list[Any]]:
    gathered: dict[str, list[Any]] = {}
    for table in tables:
        for name, value in table.items():
            gathered.setdefault(name, []).append(value)
    return gathered


def _same(first: object, second: object) -> bool:
    if is_array(first) and is_array(second):
        return same_bits(first, second)
    return not is_array(first) and not is_array(second) and first == second


def _common(values: list[Any], path: str) -> Any:
    if not all(_same(values[0], other) for other in values[1:]):
        raise _wrong_files(f"The shards disagree on {path!r}: they are from different steps or runs.")
    return values[0]


def _join_zero(pieces: list[AnyArray], partition: State, path: str) -> AnyArray:
    try:
        shape = tuple(int(length) for length in partition.get("original_dim", pieces[0].shape))
        if all(piece.size == math.prod(shape) for piece in pieces):  # float32 weights are whole in every file
            whole = _common(pieces, path)
            return whole if whole.shape == shape else in_memory(whole).reshape(shape)
        return np.concatenate([in_memory(piece).reshape(-1) for piece in pieces], casting="no").reshape(shape)
    except (ValueError, TypeError, AttributeError) as error:
        raise _misfit(path, error) from error


def _join_megatron(pieces: list[AnyArray], partition: State, path: str) -> AnyArray:
    try:
        (split,) = np.ravel(partition.get("megatron_row_partition", -1))
        if split == -1 or len(pieces) == 1:
            return _common(pieces, path)
        return np.concatenate([in_memory(piece) for piece in pieces], axis=-1 if split == 0 else 0, casting="no")
    except (ValueError, TypeError, AttributeError) as error:
        raise _misfit(path, error) from error


def _wrong_files(problem: str) -> CheckpointError:
    return CheckpointError(problem, advice="Pass each rank's file from one save, once.")


def _misfit(path: str, error: Exception) -> CheckpointError:
    return _wrong_files(f"The shards' pieces of {path!r} do not fit together ({error}).")
