"""Has threads take turns with the trainers of a process.

One lock serves them all. An export swaps a module's tensors and patches PyTorch for the whole process, and two trainers
may share weights in ways that cannot be seen beforehand, as through the closure of a loss.
"""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_lock: Any = threading.RLock()
_queue: Any = threading.RLock()  # held by the thread that is next, or one that trains in a loop would never let go
_only_thread: int | None = threading.get_ident()  # until a second one comes, this one need not queue


def turn() -> AbstractContextManager[object]:
    """Waits for this thread's turn, and returns the lock for a `with`, which may be nested. Ctrl-C ends the wait."""
    global _only_thread
    if threading.get_ident() != _only_thread and not _lock._is_owned():
        _only_thread = None
        with _queue, _lock:
            pass
    return _lock


def in_turn(function: Callable[P, T]) -> Callable[P, T]:
    """Has the function wait for its thread's turn."""

    @functools.wraps(function)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        is_outermost = not (_lock._is_owned() or _queue._is_owned())
        try:
            with turn():
                return function(*args, **kwargs)
        except BaseException:
            # Under a debugger or another tracer, an exception can land as a `with` ends, and skip its release.
            for lock in _lock, _queue:
                while is_outermost and lock._is_owned():
                    lock.release()
            raise

    return waiting


def _forget_other_threads() -> None:
    global _lock, _queue
    _lock, _queue = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
