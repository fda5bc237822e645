"""Names the checkpoints of a run's folder, and finds them again. A name alone makes no file fit's own."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ort_trainer._base.errors import CheckpointError
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._shards import rank_tag
from ort_trainer.checkpoint._summary import loop_summary

_NAME = re.compile(r"(step-(\d{8,})(?:-batch-(\d{8,}))?)(?:\.rank(\d+)-of-([1-9]\d*))?\.ckpt")
_HEADER_START = b'{"__metadata__":{"format_version":'  # after the 8 bytes of its length


@dataclass(frozen=True)
class Saved:
    """One checkpoint, which has a part for each rank."""

    parts: tuple[Path, ...]  # those that exist, by rank
    ranks: int
    order: tuple[int, int]  # micro-batches, updates
    eval_loss: float | None = None
    is_ours: bool = True  # if not, the run may go on from it, but never counts or deletes it

    @property
    def is_complete(self) -> bool:
        return len(self.parts) == self.ranks

    def as_message(self) -> list[Any]:
        """For another rank, which may know the folder by another path."""
        return [[part.name for part in self.parts], self.ranks, *self.order, self.eval_loss, self.is_ours]

    @classmethod
    def from_message(cls, folder: Path, message: list[Any]) -> "Saved":
        names, ranks, batches, updates, eval_loss, is_ours = message
        return cls(tuple(folder / name for name in names), ranks, (batches, updates), eval_loss, is_ours)


def free_names(folder: Path, order: tuple[int, int], ranks: int) -> list[str]:
    """The names for a checkpoint's parts. Where someone else's file has one, the step gets another leading zero."""
    batches, updates = order
    number = f"{updates:08d}" + ("" if batches == updates else f"-batch-{batches:08d}")
    tags = [rank_tag(rank, ranks) for rank in range(ranks)] if ranks > 1 else [""]
    choices = ([f"step-{'0' * zeros}{number}{tag}.ckpt" for tag in tags] for zeros in itertools.count())
    return next(names for names in choices if all(_is_free(folder / name) for name in names))


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path) or is_ours(path)


def is_ours(path: Path) -> bool:
    """Whether the file's own header says that `fit` wrote it."""
    try:
        with open_file(path, verify=False) as file:
            return not path.is_symlink() and _was_saved_by_fit(file.state)
    except CheckpointError:
        return False


def _was_saved_by_fit(state: dict[str, Any]) -> bool:
    loop = state.get("resume", {}).get("loop")
    if not isinstance(loop, dict) or "user_dict" in state or "optimizer" not in state:
        return False
    return bool(loop.get("saved_by_fit", True)) and loop.get("counters") == stored_order(state)  # older files lack it


def could_be_ours(path: Path) -> bool:
    """For a damaged checkpoint: whether it is empty, zeroed, or starts as ours do."""
    try:
        with open_file(path, verify=False):
            return is_ours(path)
    except CheckpointError:
        with path.open("rb") as file:
            start = file.read(8 + len(_HEADER_START))
        return not any(start) or start[8:] == _HEADER_START


def scan(folder: Path) -> list[Saved]:
    """Oldest first. Reads headers only, so a checkpoint among these may yet prove damaged."""
    groups: dict[tuple[str, int], list[tuple[int, re.Match[str]]]] = {}
    for path in folder.iterdir():
        if (name := _NAME.fullmatch(path.name)) and path.is_file():
            groups.setdefault((name[1], int(name[5] or 1)), []).append((int(name[4] or 0), name))
    found = []
    for (_, ranks), members in sorted(groups.items()):
        names = [name for _, name in sorted(members, key=lambda member: member[0])]
        found.append(_describe(tuple(folder / name[0] for name in names), ranks, names[0]))
    return sorted(found, key=lambda saved: (saved.order, saved.is_ours))


def _describe(parts: tuple[Path, ...], ranks: int, name: re.Match[str]) -> Saved:
    try:
        with open_file(parts[0], verify=False) as file:
            eval_loss = loop_summary(file.state)["eval_loss"]
            return Saved(parts, ranks, stored_order(file.state), eval_loss, _was_saved_by_fit(file.state))
    except CheckpointError:
        return Saved(parts, ranks, (int(name[3] or name[2]), int(name[2])), is_ours=False)


def stored_order(state: dict[str, Any]) -> tuple[int, int]:
    counters = state.get("train_step_info", {})
    return counters.get("step", 0), counters.get("optimization_step", 0)


def best_of(checkpoints: Iterable[Saved]) -> Saved | None:
    """The one with the lowest evaluation loss; of equals, the first."""
    evaluated = [saved for saved in checkpoints if saved.eval_loss is not None and saved.is_complete]
    return min(evaluated, key=lambda saved: saved.eval_loss or 0.0, default=None)
