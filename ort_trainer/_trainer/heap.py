"""Gives freed memory back to the system."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps what PyTorch's activations took during a build, although no step will use it again."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))
