"""The history of a run, one row for each update: in memory, in `metrics.jsonl` and in TensorBoard."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ort_trainer._base.atomic import atomic_write
from ort_trainer._base.validation import is_integer, warn
from ort_trainer._fit.protocols import Board

FILE_NAME = "metrics.jsonl"
_OTHER_NAME = "metrics.fit.jsonl"  # where someone else's file has the first
_ROW_START = b'{"step": 0, "loss": '
Row = dict[str, Any]


def path_in(folder: Path) -> Path:
    """Returns the file with the history of the folder's run."""
    usual = folder / FILE_NAME
    other = folder / _OTHER_NAME
    return other if other.exists() or _is_foreign(usual) else usual


def _is_foreign(path: Path) -> bool:
    if not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        is_empty = not file.peek(1)
        return not is_empty and not any(_own_row(line) or _is_torn(line) for line in file)


def read_rows(path: Path) -> list[Row]:
    """Returns the rows, and passes over other lines, such as the one that a kill cut short."""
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
    """Returns None for a line that `fit` did not write, even if it has a step."""
    row = _parse(line)
    if row is None or "loss" not in row:
        return None
    is_of_update = row.keys() >= {"epoch", "lr", "grad_norm", "samples_per_second"}
    is_of_evaluation = row["loss"] is None and "eval_loss" in row
    return row if is_of_update or is_of_evaluation else None


def _is_torn(line: bytes) -> bool:
    """Tells whether it is a row that a kill cut short, or that a loss of power left as zeros."""
    start = re.sub(rb"\d+", b"0", line.rstrip(b"\0"), count=1)[: len(_ROW_START)]
    return not line.endswith(b"\n") and _parse(line) is None and _ROW_START.startswith(start)


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


class Metrics:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.board: Board | None = None
        self._file: BinaryIO | None = None
        self._last_row_at: int | None = None  # its offset in the file

    def take_over(self, folder: Path, step: int, *, writes: bool) -> None:
        """Goes on from the folder's rows up to `step`. Later ones are from updates that will be made again."""
        path = path_in(folder)
        if writes and path.name != FILE_NAME and not path.exists():
            warn(f"{folder / FILE_NAME} is not fit's own. It stays, and the history is in {path.name}.")
        before = path.read_bytes() if path.exists() else b""
        after = bytearray()
        for line in before.splitlines(keepends=True):
            row = _own_row(line)
            if _is_torn(line) or (row and not 0 < row["step"] <= step):
                continue
            if row:
                self.rows.append(row)
                if row["step"] == step:
                    self._last_row_at = len(after)
            after += line.removesuffix(b"\n") + b"\n"
        if writes:
            if after != before or not path.exists():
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
            with self._giving_up_on_error(self._file):
                self._write_last_row(self._file, is_new)
        if self.board is not None:
            for key, value in figures.items():
                if value is not None:
                    self.board.add_scalar(key, value, step)

    def _write_last_row(self, file: BinaryIO, is_new: bool) -> None:
        if is_new or self._last_row_at is None:
            self._last_row_at = file.seek(0, os.SEEK_END)
            file.write(_line(self.rows[-1]))
        else:
            file.seek(self._last_row_at)
            appended = file.read().partition(b"\n")[2]  # by the script
            file.seek(self._last_row_at)
            file.write(_line(self.rows[-1]) + appended)
            file.truncate()

    def sync(self) -> None:
        """Puts the rows on the disk. Call it before a save, so that no checkpoint outlives its rows."""
        if self.board is not None:
            self.board.flush()
        if self._file is not None:
            with self._giving_up_on_error(self._file):
                os.fsync(self._file.fileno())

    @contextlib.contextmanager
    def _giving_up_on_error(self, file: BinaryIO) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._file = None
            file.close()
            warn(f"Cannot write {file.name}: {error.strerror}. Training goes on without it.")

    def close(self) -> None:
        for output in (self._file, self.board):
            if output is not None:
                output.close()


class Throughput:
    """Counts the samples and the seconds of an update."""

    def __init__(self) -> None:
        self.samples = 0
        self._started = time.perf_counter()

    def lap(self) -> float:
        """Returns the seconds of this update, and starts on the next."""
        seconds = max(time.perf_counter() - self._started, 1e-9)
        self._started += seconds
        self.samples = 0
        return seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = time.perf_counter()
        yield
        self._started += time.perf_counter() - paused_at
