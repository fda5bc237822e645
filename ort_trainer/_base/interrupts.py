"""Keeps Ctrl-C and other signal handlers from landing where they would tear the state.

Python runs a handler between any two instructions: between the update of the weights and that of the counters, or in
the `finally` that gives a module its parameters back. So signals are held during a call, and handled when it ends.
A build takes too long for that. It is broken off at the next point where an ordinary error could arise too.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at microseconds a call
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

import onnx_ir as ir

from ort_trainer._base.turns import in_turn

P = ParamSpec("P")
T = TypeVar("T")

# Launchers such as `timeout` deliver one signal twice. A second one counts only after this many seconds.
ECHO = 1.0

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_NUMBERS = tuple(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))

# Functions that a build calls all the time, and whose callers expect that they may raise.
BREAK_POINTS_IN_MODELS: list[CodeType] = []  # a frontend adds those of its framework
_BREAK_POINT_IN_ONNX = ir.Node.__init__.__code__  # by then, the module has its own tensors again


class _SignalHolder:
    """Takes the place of the script's signal handlers during a call, and calls them when that is safe."""

    def __init__(self) -> None:
        self.is_in_call = False
        self.may_break = False
        self._is_installed = False  # for a moment longer than the call, while the handlers are put back
        self._handlers: dict[int, Any] = {}  # the script's, for the signals that have one in Python
        self._last_found: tuple[Any, ...] = ()
        self._pending: dict[int, float] = {}  # when each came
        self._receiver = self._receive  # bound once, so that `is` can recognize it
        self._profiler = self._look_for_break

    def begin(self) -> None:
        if (found := tuple(map(_signal.getsignal, _NUMBERS))) != self._last_found:
            self._remember_handlers(found)
        self._is_installed = self.is_in_call = self.may_break = True
        try:
            for number in self._handlers:
                _signal.signal(number, self._receiver)
        except ValueError:  # not the main thread, which alone runs handlers
            self._is_installed = False

    def end(self) -> None:
        self.is_in_call = self.may_break = False
        if not self._is_installed:
            return
        try:
            for number in reversed(self._handlers):  # Ctrl-C last, as it may raise from then on
                if (found := _signal.signal(number, self._handlers[number])) is not self._receiver:
                    _signal.signal(number, found)  # the script has set it during the call
        finally:
            self._is_installed = False
            if self._pending:
                self._deliver(sys._getframe())

    def end_in_child(self) -> None:
        """Gives a forked process its handlers back, since it will not come to the end of the call."""
        self._pending.clear()
        self.end()

    def _remember_handlers(self, found: tuple[Any, ...]) -> None:
        handlers = {}
        for number, handler in zip(_NUMBERS, found, strict=True):
            if handler is self._receiver:  # another signal's handler cut `end` short
                handlers[number] = self._handlers[number]
            elif callable(handler):
                handlers[number] = handler
        self._handlers, self._last_found = handlers, found

    def _receive(self, number: int, frame: FrameType | None) -> None:
        first_arrival = self._pending.setdefault(number, time.monotonic())
        is_second_ctrl_c = number == signal.SIGINT and time.monotonic() - first_arrival > ECHO
        if not self._is_installed:
            self._deliver(frame)
        elif self.may_break:
            if is_second_ctrl_c or (self._handlers_only_stop() and _is_in_forward(frame)):
                self._deliver(frame)
            elif sys.getprofile() is None:
                sys.setprofile(self._profiler)

    def _look_for_break(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call" or not self.may_break:
            return
        may_break_model = frame.f_code in BREAK_POINTS_IN_MODELS and self._handlers_only_stop()
        if (may_break_model or frame.f_code is _BREAK_POINT_IN_ONNX) and not _is_importing(frame):
            self._deliver(frame)

    def _handlers_only_stop(self) -> bool:
        """Tells whether no pending handler might save a checkpoint, which cannot be done while PyTorch traces."""
        return all(
            self._handlers[number] is signal.default_int_handler
            or number == getattr(signal, "SIGALRM", None)
            or str(getattr(self._handlers[number], "__module__", "")).startswith("ort_trainer.")
            for number in list(self._pending)
        )

    def _deliver(self, frame: FrameType | None) -> None:
        if sys.getprofile() is self._profiler:
            sys.setprofile(None)
        numbers, self._pending = list(self._pending), {}
        self._call_handlers(numbers, frame)

    def _call_handlers(self, numbers: list[int], frame: FrameType | None) -> None:
        if numbers:
            try:
                self._handlers[numbers[0]](numbers[0], frame)
            finally:
                self._call_handlers(numbers[1:], frame)


_holder = _SignalHolder()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_holder.end_in_child)


def undisturbed(function: Callable[P, T]) -> Callable[P, T]:
    """Has the function wait for its thread's turn, and holds signals while it runs."""

    @in_turn
    @functools.wraps(function)
    def holding(*args: P.args, **kwargs: P.kwargs) -> T:
        if _holder.is_in_call:
            return function(*args, **kwargs)
        try:
            _holder.begin()
            return function(*args, **kwargs)
        finally:
            _holder.end()

    return holding


def point_of_no_return() -> None:
    """Lets the `undisturbed` function run to its end. Call it before the first change to the state."""
    _holder.may_break = False


def _callers(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """Yields the package and the function of each frame, from this one out to the `undisturbed` call."""
    while frame is not None and frame.f_globals is not globals():
        yield str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name
        frame = frame.f_back


def _is_importing(frame: FrameType | None) -> bool:
    """Tells whether an import is under way. A module that is left half imported may never import again."""
    return any(package == "importlib" for package, _ in _callers(frame))


def _is_in_forward(frame: FrameType | None) -> bool:
    """Tells whether the model's own code is running."""
    for package, function in _callers(frame):
        if package in ("torch", "importlib", "contextlib", "ort_trainer"):
            return False
        if function == "forward":
            return True
    return False
