"""Shows on stderr what a build is doing, once it has taken long enough for the user to wonder.

A build spends seconds inside single calls of other libraries, so a thread keeps the time.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TextIO

from tqdm import tqdm

_logger = logging.getLogger("ort_trainer")

_PATIENCE = 2.0  # seconds
_SECONDS_BETWEEN_DRAWS = 0.25
_BETWEEN_STAGES = "preparing"

_current: ContextVar["_Report | None"] = ContextVar("current", default=None)
_is_silenced = ContextVar("is_silenced", default=False)


@contextlib.contextmanager
def showing(title: str) -> Iterator[None]:
    """Surrounds a build. The title follows the word "Building"."""
    if _is_silenced.get() or sys.stderr is None or not _logger.isEnabledFor(logging.WARNING):
        yield
        return
    report = _Report(title, sys.stderr)
    token = _current.set(report)
    try:
        report.start()
        yield
        report.has_succeeded = True
    finally:
        _current.reset(token)
        report.end()


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Names what the build does within. Outside a build, it has no effect."""
    report = _current.get()
    stages = [] if report is None else report.stages
    stages.append(name)
    try:
        yield
    finally:
        stages.pop()


@contextlib.contextmanager
def silenced(condition: bool) -> Iterator[None]:
    """If the condition holds, the builds within show nothing."""
    token = _is_silenced.set(condition or _is_silenced.get())
    try:
        yield
    finally:
        _is_silenced.reset(token)


def bar_size(stream: TextIO) -> dict[str, Any]:
    """Returns tqdm's arguments for its size. It would draw nothing where none is reported, as in some containers."""
    try:
        is_known = all(os.get_terminal_size(stream.fileno()))
    except (OSError, ValueError):
        is_known = False
    return {"dynamic_ncols": True} if is_known else {"ncols": 100, "nrows": 24}


class _Report:
    """A line with the title, then the stages, then a line with the time. All are written by its own thread."""

    def __init__(self, title: str, stream: TextIO) -> None:
        self.stages = [_BETWEEN_STAGES]  # each lies within the one before
        self.has_succeeded = False
        self._title = title
        self._stream = stream
        self._started = time.monotonic()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._show, name="ort_trainer progress", daemon=True)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            self._thread.start()

    def end(self) -> None:
        self._has_ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        if self._has_ended.wait(_PATIENCE):
            return
        with contextlib.suppress(OSError, ValueError):  # a closed stderr must not disturb the training
            self._say(f"Building {self._title}")
            if self._stream.isatty():
                self._draw_stages()
            else:
                self._list_stages()
            if self.has_succeeded:
                self._say(f"Built in {self._seconds()}")

    def _draw_stages(self) -> None:
        """Rewrites one line. tqdm puts it below the other bars, and clears it afterwards."""
        with tqdm(file=self._stream, bar_format="{desc}", leave=False, **bar_size(self._stream)) as line:
            for _ in self._ticks():
                line.set_description_str(self._status(self.stages[-1]))

    def _list_stages(self) -> None:
        shown = {_BETWEEN_STAGES}
        for _ in self._ticks():
            if (stage := self.stages[-1]) not in shown:
                shown.add(stage)
                self._say(self._status(stage))

    def _ticks(self) -> Iterator[None]:
        yield
        while not self._has_ended.wait(_SECONDS_BETWEEN_DRAWS):
            yield

    def _status(self, stage: str) -> str:
        return f"  {self._seconds()}: {stage}"

    def _seconds(self) -> str:
        return f"{time.monotonic() - self._started:.0f} s"

    def _say(self, text: str) -> None:
        tqdm.write(text, file=self._stream, nolock=True)  # making its lock would fix multiprocessing's start method
        self._stream.flush()
