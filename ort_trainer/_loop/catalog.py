"""Names the checkpoints of a run's folder, and finds them again. A file with any other name is the user's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ort_trainer._errors import CheckpointError
from ort_trainer.checkpoint._read import open_file
from ort_trainer.checkpoint._summary import loop_summary

_NAME = re.compile(r"(step-(\d{8,})(?:-batch-(\d{8,}))?)(?:\.rank(\d+)-of-([1-9]\d*))?\.ckpt")


@dataclass(frozen=True)
class Saved:
    """One checkpoint, which has a part for each rank."""

    parts: tuple[Path, ...]  # those that exist, by rank
    ranks: int
    order: tuple[int, int]  # micro-batches, updates
    eval_loss: float | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.parts) == self.ranks

    def as_message(self) -> list[Any]:
        """For another rank, which may know the folder by another path."""
        return [[part.name for part in self.parts], self.ranks, *self.order, self.eval_loss]

    @classmethod
    def from_message(cls, folder: Path, message: list[Any]) -> "Saved":
        names, ranks, batches, updates, eval_loss = message
        return cls(tuple(folder / name for name in names), ranks, (batches, updates), eval_loss)


def part_paths(folder: Path, order: tuple[int, int], ranks: int) -> tuple[Path, ...]:
    batches, updates = order
    stem = f"step-{updates:08d}" + ("" if batches == updates else f"-batch-{batches:08d}")
    tags = [f".rank{rank}-of-{ranks}" for rank in range(ranks)] if ranks > 1 else [""]
    return tuple(folder / f"{stem}{tag}.ckpt" for tag in tags)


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
    return sorted(found, key=lambda saved: saved.order)


def _describe(parts: tuple[Path, ...], ranks: int, name: re.Match[str]) -> Saved:
    try:
        with open_file(parts[0], verify=False) as file:
            return Saved(parts, ranks, stored_order(file.state), loop_summary(file.state)["eval_loss"])
    except CheckpointError:
        return Saved(parts, ranks, (int(name[3] or name[2]), int(name[2])))


def stored_order(state: dict[str, Any]) -> tuple[int, int]:
    counters = state.get("train_step_info", {})
    return counters.get("step", 0), counters.get("optimization_step", 0)


def best_of(checkpoints: Iterable[Saved]) -> Saved | None:
    """The one with the lowest evaluation loss; of equals, the first."""
    evaluated = [saved for saved in checkpoints if saved.eval_loss is not None and saved.is_complete]
    return min(evaluated, key=lambda saved: saved.eval_loss or 0.0, default=None)
