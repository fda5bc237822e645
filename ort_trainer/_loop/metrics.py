"""The history of a run, one row for each update: in memory, in `metrics.jsonl` and in TensorBoard."""

import json
import math
import os
from pathlib import Path
from typing import Any

from ort_trainer._atomic import atomic_write
from ort_trainer._errors import ConfigError
from ort_trainer._validation import is_integer, warn

FILE_NAME = "metrics.jsonl"
Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """Passes over lines that are not rows, such as the one that a kill cut short."""
    return [row for line in path.read_bytes().splitlines() if (row := _parse(line))]


def has_rows(folder: Path) -> bool:
    return (folder / FILE_NAME).is_file() and bool(read_rows(folder / FILE_NAME))


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and is_integer(row.get("step")) else None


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
            self._take_over(folder / FILE_NAME, step, writes)

    def _take_over(self, path: Path, step: int, writes: bool) -> None:
        before = path.read_bytes() if path.exists() else b""
        lines: list[bytes] = []
        for line in before.splitlines(keepends=True):
            row = _parse(line)
            is_torn = row is None and not line.endswith(b"\n")
            if not is_torn and (row is None or 0 < row["step"] <= step):
                self._last_row_at = sum(map(len, lines)) if row and row["step"] == step else None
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
                self._file.write(_line(self.rows[-1]))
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
