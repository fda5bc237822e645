"""Has threads take turns with the trainers of a process.

One lock serves them all. An export swaps a module's tensors and patches PyTorch for the whole process, and two trainers
may share weights in ways that cannot be seen beforehand, as through the closure of a loss.
"""

import os
import threading
from contextlib import AbstractContextManager

_lock = threading.RLock()
_queue = threading.RLock()  # held by the thread that is next, or one that trains in a loop would never let go
_only_thread: int | None = threading.get_ident()  # until a second one comes, this one need not queue


def turn() -> AbstractContextManager[object]:
    """Use as `with turn():`, which may be nested. The wait can be interrupted."""
    global _only_thread
    if threading.get_ident() != _only_thread and not _lock._is_owned():  # type: ignore[attr-defined]
        _only_thread = None
        with _queue, _lock:
            pass
    return _lock


def _forget_other_threads() -> None:
    global _lock, _queue
    _lock, _queue = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
