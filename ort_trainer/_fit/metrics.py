"""The history of a run, one row for each update: in memory, in `metrics.jsonl` and in TensorBoard."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from ort_trainer._base.atomic import atomic_write
from ort_trainer._base.errors import ConfigError
from ort_trainer._base.validation import is_integer, warn

FILE_NAME = "metrics.jsonl"
_OTHER_NAME = "metrics.fit.jsonl"  # where someone else's file has the first
_ROW_START = b'{"step": 0, "loss": '
Row = dict[str, Any]


def path_in(folder: Path) -> Path:
    """The file with the history of the folder's run."""
    usual, other = folder / FILE_NAME, folder / _OTHER_NAME
    return other if other.exists() or _is_foreign(usual) else usual


def _is_foreign(path: Path) -> bool:
    if not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        is_empty = not file.peek(1)
        return not is_empty and not any(_own_row(line) or _is_torn(line) for line in file)


def read_rows(path: Path) -> list[Row]:
    """Passes over lines that are not rows, such as the one that a kill cut short."""
    return [row for line in path.read_bytes().splitlines() if (row := _parse(line))]


def has_rows(folder: Path) -> bool:
    path = path_in(folder)
    return path.is_file() and any(map(_own_row, path.read_bytes().splitlines()))


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and is_integer(row.get("step")) else None


def _own_row(line: bytes) -> Row | None:
    """None for a line that `fit` did not write, even if it has a step."""
    row = _parse(line)
    if row is None or "loss" not in row:
        return None
    is_of_update = row.keys() >= {"epoch", "lr", "grad_norm", "samples_per_second"}
    return row if is_of_update or (row["loss"] is None and "eval_loss" in row) else None


def _is_torn(line: bytes) -> bool:
    """Whether it is a row that a kill cut short, or that a loss of power left as zeros."""
    start = re.sub(rb"\d+", b"0", line.rstrip(b"\0"), count=1)[: len(_ROW_START)]
    return not line.endswith(b"\n") and _parse(line) is None and _ROW_START.startswith(start)


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


class Metrics:
    def __init__(self, folder: Path | None, board_folder: Path | None, step: int, *, writes: bool) -> None:
        """Takes over the folder's rows up to `step`. Later ones are from updates that will be made again."""
        self.rows: list[Row] = []
        self._file: Any = None
        self._last_row_at: int | None = None
        self._board = _open_board(board_folder, step) if board_folder and writes else None
        if folder is not None:
            path = path_in(folder)
            if writes and path.name != FILE_NAME and not path.exists():
                warn(f"{folder / FILE_NAME} is not fit's own. It stays, and the history is in {path.name}.")
            self._take_over(path, step, writes)

    def _take_over(self, path: Path, step: int, writes: bool) -> None:
        before = path.read_bytes() if path.exists() else b""
        lines: list[bytes] = []
        for line in before.splitlines(keepends=True):
            row = _own_row(line)
            if not _is_torn(line) and (row is None or 0 < row["step"] <= step):
                if row and row["step"] == step:
                    self._last_row_at = sum(map(len, lines))
                lines.append(line.removesuffix(b"\n") + b"\n")
                self.rows += [row] if row else []
        if writes:
            if (after := b"".join(lines)) != before or not path.exists():
                with atomic_write(path, overwrite=True) as temporary:
                    temporary.write_bytes(after)
            self._file = path.open("r+b", buffering=0)

    def record(self, step: int, figures: Row) -> None:
        """Starts the row of this step, or adds to it."""
        # JSON has no NaN.
        figures = {key: value if value is None or math.isfinite(value) else None for key, value in figures.items()}
        is_new = not self.rows or self.rows[-1]["step"] != step
        if is_new:
            self.rows.append({"step": step, "loss": None})
        self.rows[-1] |= figures
        if self._file is not None:
            self._write_last_row(is_new)
        if self._board is not None:
            for key, value in figures.items():
                if value is not None:
                    self._board.add_scalar(key, value, step)

    def _write_last_row(self, is_new: bool) -> None:
        try:
            if is_new or self._last_row_at is None:
                self._last_row_at = self._file.seek(0, os.SEEK_END)
                self._file.write(_line(self.rows[-1]))
            else:
                self._file.seek(self._last_row_at)
                appended = self._file.read().partition(b"\n")[2]  # by the script
                self._file.seek(self._last_row_at)
                self._file.write(_line(self.rows[-1]) + appended)
                self._file.truncate()
        except OSError as error:
            self._give_up(error)

    def sync(self) -> None:
        """Call before a save, so that no checkpoint outlives its rows."""
        if self._board is not None:
            self._board.flush()
        try:
            if self._file is not None:
                os.fsync(self._file.fileno())
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        file, self._file = self._file, None
        file.close()
        warn(f"Cannot write {file.name}: {error.strerror}. Training goes on without it.")

    def close(self) -> None:
        for output in (self._file, self._board):
            if output is not None:
                output.close()


def _open_board(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ConfigError("TensorBoard is not installed. Run `pip install tensorboard`.") from error
    return SummaryWriter(str(folder), purge_step=step + 1)  # which hides what a killed run logged after its checkpoint
