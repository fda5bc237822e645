"""Turns SIGTERM and Ctrl-C into a request to stop, so that neither lands in the middle of a step."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from ort_trainer._base.interrupts import ECHO

T = TypeVar("T")

# Windows sends no SIGTERM. There, Ctrl-Break and launchers send SIGBREAK.
_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK")
_PATIENCE = 2.0  # with a loader that is asked for a batch when the signal comes


class Interrupted(BaseException):
    """The loader was given up, because the run is to stop."""


class StopSignals:
    def __init__(self) -> None:
        self.number = 0  # of the signal that asked for the stop
        self._since = 0.0
        self._is_loading = False
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()
        self._nudge: threading.Timer | None = None

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                self._previous[number] = signal.signal(number, self._on_stop)
        return self

    def __exit__(self, *_: object) -> None:
        if self._nudge is not None:
            self._nudge.cancel()
            self._nudge.join()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def request(self, number: int) -> None:
        if not self.number:
            self.number, self._since = number, time.monotonic()

    def end_as_asked(self) -> None:
        """Call once the work is safe."""
        if not self.number:
            return
        handler = self._previous.get(self.number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.number, None)
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)

    def load(self, function: Callable[..., T], *args: Any) -> T:
        """Calls into a loader. Raises Interrupted if a stop is asked for and the loader fails or keeps us waiting."""
        try:
            try:
                self._is_loading = True
                if self.number:
                    raise Interrupted
                return function(*args)
            finally:
                self._is_loading = False
        except Exception as error:
            if not self.number and "DataLoader worker" in str(error):
                time.sleep(0.5)  # a scheduler that signals process by process may have reached the worker first
            if self.number:
                raise Interrupted from error
            raise

    def shield_from_workers(self) -> None:
        """PyTorch raises from a SIGCHLD handler when a worker dies, at whatever line runs then.

        It sets that handler when it first starts workers. From here on it is heard only inside `load`.
        """
        if self._previous and hasattr(signal, "SIGCHLD"):
            handler = signal.getsignal(signal.SIGCHLD)
            if callable(handler) and signal.SIGCHLD not in self._previous:
                self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._on_child)

    def _on_child(self, number: int, frame: FrameType | None) -> None:
        if self._is_loading:
            self._previous[number](number, frame)

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked worker, which must outlive Ctrl-C and obey terminate()
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not self.number:
            self.request(number)
            if self._is_loading and hasattr(signal, "pthread_kill"):
                self._nudge = threading.Timer(_PATIENCE, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM))
                self._nudge.start()
        elif time.monotonic() - self._since > ECHO:
            if self._is_loading:
                raise Interrupted
            if number == signal.SIGINT:
                raise KeyboardInterrupt
