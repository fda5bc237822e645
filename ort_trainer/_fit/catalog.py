"""Names the checkpoints of a run's folder, and finds them again. A name alone makes no file fit's own."""

import itertools
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ort_trainer._base.errors import CheckpointError
from ort_trainer._fit.monitor import Figures, Monitor
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._schema import State
from ort_trainer.checkpoint._shards import is_shard, rank_tag
from ort_trainer.checkpoint._summary import loop_summary

_NAME = re.compile(
    r"(?P<stem>step-(?P<updates>\d{8,})(?:-batch-(?P<batches>\d{8,}))?)"
    r"(?:\.rank(?P<rank>\d+)-of-(?P<ranks>[1-9]\d*))?\.ckpt"
)
_HEADER_START = b'{"__metadata__":{"format_version":'  # after the 8 bytes of its length

Counters = tuple[int, int]  # micro-batches, updates


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint, which has a part for each rank."""

    parts: tuple[Path, ...]  # those that exist, by rank
    ranks: int
    counters: Counters
    figures: Figures = field(default_factory=dict)  # the finite ones, if these very weights have been evaluated
    monitor: Monitor = field(default_factory=Monitor)  # the run's, when this was saved
    is_ours: bool = True  # if not, the run may go on from it, but never counts or deletes it

    @property
    def is_complete(self) -> bool:
        return len(self.parts) == self.ranks

    @property
    def step(self) -> int:
        return self.counters[1]

    def own_part(self, rank: int) -> Path:
        return self.parts[rank % self.ranks]

    def paths_for(self, rank: int) -> tuple[Path, ...]:
        """Returns the files that this rank has to load."""
        with open_file(self.own_part(rank), verify=False) as file:
            return self.parts if is_shard(file.state) else (self.own_part(rank),)

    def as_message(self) -> list[Any]:
        """Returns its description for another rank, which may know the folder by another path."""
        names = [part.name for part in self.parts]
        return [names, self.ranks, *self.counters, self.figures, self.monitor, self.is_ours]

    @classmethod
    def from_message(cls, folder: Path, message: list[Any]) -> "Checkpoint":
        names, ranks, batches, updates, figures, monitor, is_ours = message
        parts = tuple(folder / name for name in names)
        return cls(parts, ranks, (batches, updates), figures, Monitor(*monitor), is_ours)


def free_names(folder: Path, counters: Counters, ranks: int) -> list[str]:
    """Returns names for a checkpoint's parts. If someone else's file has one, the step gets another leading zero."""
    batches, updates = counters
    number = f"{updates:08d}"
    if batches != updates:
        number += f"-batch-{batches:08d}"
    tags = [rank_tag(rank, ranks) for rank in range(ranks)] if ranks > 1 else [""]
    choices = ([f"step-{'0' * zeros}{number}{tag}.ckpt" for tag in tags] for zeros in itertools.count())
    return next(names for names in choices if all(_is_free(folder / name) for name in names))


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path) or is_ours(path)


def is_ours(path: Path) -> bool:
    """Tells whether the file's own header says that `fit` wrote it."""
    try:
        with open_file(path, verify=False) as file:
            return not path.is_symlink() and _was_saved_by_fit(file.state)
    except CheckpointError:
        return False


def _was_saved_by_fit(state: State) -> bool:
    if "user_dict" in state or "optimizer" not in state:
        return False
    loop = stored_loop(state)
    says_so = bool(loop.get("saved_by_fit", True))  # older files lack the key
    return says_so and loop.get("counters") == stored_counters(state)


def could_be_ours(path: Path) -> bool:
    """Tells whether a damaged checkpoint is empty, zeroed, or starts as ours do."""
    try:
        with open_file(path, verify=False):
            return is_ours(path)
    except CheckpointError:
        with path.open("rb") as file:
            start = file.read(8 + len(_HEADER_START))
        return not any(start) or start[8:] == _HEADER_START


def scan(folder: Path) -> list[Checkpoint]:
    """Returns the folder's checkpoints, oldest first. It reads headers only, so one may yet prove damaged."""
    groups: dict[tuple[str, int], list[re.Match[str]]] = {}
    for path in folder.iterdir():
        if (name := _NAME.fullmatch(path.name)) and path.is_file():
            groups.setdefault((name["stem"], int(name["ranks"] or 1)), []).append(name)
    found = [_describe(folder, names, ranks) for (_, ranks), names in sorted(groups.items())]
    return sorted(found, key=lambda checkpoint: (checkpoint.counters, checkpoint.is_ours))


def _describe(folder: Path, names: list[re.Match[str]], ranks: int) -> Checkpoint:
    names = sorted(names, key=lambda name: int(name["rank"] or 0))
    parts = tuple(folder / name.string for name in names)
    try:
        with open_file(parts[0], verify=False) as file:
            state = file.state
            summary = loop_summary(state)
            monitor = Monitor(summary["monitor"], summary["mode"])
            return Checkpoint(
                parts, ranks, stored_counters(state), summary["figures"], monitor, _was_saved_by_fit(state)
            )
    except CheckpointError:
        updates = int(names[0]["updates"])
        batches = int(names[0]["batches"] or updates)
        return Checkpoint(parts, ranks, (batches, updates), is_ours=False)


def stored_counters(state: State) -> Counters:
    info = state.get("train_step_info", {})
    return info.get("step", 0), info.get("optimization_step", 0)


def stored_loop(state: State) -> dict[str, Any]:
    """Returns the loop's part of a state, which is empty if `fit` had not run."""
    loop = state.get("resume", {}).get("loop")
    return loop if isinstance(loop, dict) else {}


def best_of(checkpoints: Iterable[Checkpoint], monitor: Monitor | None = None) -> Checkpoint | None:
    """Returns the best by `monitor`, or by that of the last one; of equals, the first."""
    complete = [one for one in checkpoints if one.is_complete]
    if not complete:
        return None
    cost = (monitor or complete[-1].monitor).cost
    best = min(complete, key=lambda one: cost(one.figures))
    return best if math.isfinite(cost(best.figures)) else None
