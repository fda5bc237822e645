"""Looks after the process's memory around a build."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_RARELY = 100_000  # new objects between two collections


def trim() -> None:
    """Returns freed memory to the system. glibc would keep what PyTorch's activations took during a build."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))


def collect_young() -> None:
    """Frees the graphs that compiling has left in cycles. A full collection would visit every library's objects too."""
    gc.collect(1)


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collects garbage less often. A build makes millions of objects, and the usual pace would slow it down."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _RARELY))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
