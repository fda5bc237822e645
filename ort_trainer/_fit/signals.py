"""Turns SIGTERM and Ctrl-C into a request to stop, so that neither lands in the middle of a step."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self, TypeVar

from ort_trainer._base.interrupts import ECHO

T = TypeVar("T")

# Windows sends no SIGTERM. There, Ctrl-Break and launchers send SIGBREAK.
_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK")
_PATIENCE = 2.0  # seconds, with a loader that is being asked for a batch when the signal comes


class Interrupted(BaseException):
    """The loader was given up, because the run is to stop."""


class StopSignals:
    def __init__(self, is_worker_failure: Callable[[Exception], bool]) -> None:
        self.number = 0  # of the signal that asked for the stop
        self._requested_at = 0.0
        self._is_worker_failure = is_worker_failure
        self._is_loading = False
        self._previous: dict[int, Any] = {}  # the handlers that ours replace
        self._process = os.getpid()
        self._nudge: threading.Timer | None = None  # sends a second signal once our patience ends

    def __enter__(self) -> Self:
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
            self.number = number
            self._requested_at = time.monotonic()

    def end_as_asked(self) -> None:
        """Raises what the signal would have, if one has come. Call it once the work is saved."""
        if not self.number:
            return
        handler = self._previous.get(self.number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.number, None)
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self.number)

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
            if not self.number and self._is_worker_failure(error):
                time.sleep(0.5)  # a scheduler that signals process by process may have reached the worker first
            if self.number:
                raise Interrupted from error
            raise

    def shield_from_workers(self) -> None:
        """Has the handler of SIGCHLD run only inside `load`.

        A loader sets one when it first starts workers. It raises when a worker dies, at whatever line runs then.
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
        elif time.monotonic() - self._requested_at > ECHO:
            if self._is_loading:
                raise Interrupted
            if number == signal.SIGINT:
                raise KeyboardInterrupt
