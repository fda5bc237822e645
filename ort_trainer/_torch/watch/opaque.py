"""Objects of the standard library that hold a value where no attribute shows it."""

import array
import ctypes
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from multiprocessing.sharedctypes import Synchronized
from typing import Any

from ort_trainer._torch.watch.libraries import is_installed
from ort_trainer._torch.watch.values import MAX_ARRAY_BYTES

_CACHED_FUNCTION = type(functools.cache(len))
_SHARED_NUMBERS = (Synchronized, ctypes.c_int.__base__)


def question_for(value: Any) -> Callable[[], Any] | None:
    """A function that returns what the object holds, if it is one of these."""
    kind = type(value)
    if kind is weakref.ref:
        return value
    if kind is ContextVar:
        return functools.partial(value.get, None)
    if kind is threading.Event:
        return value.is_set
    if issubclass(kind, _SHARED_NUMBERS):  # type: ignore[arg-type]
        return lambda: value.value
    if kind in (bytearray, array.array) and len(value) <= MAX_ARRAY_BYTES:
        return functools.partial(bytes, value)
    if kind is _CACHED_FUNCTION and _is_own_getter(value.__wrapped__):
        return lambda: value() if value.cache_info().currsize else None
    return None


def _is_own_getter(function: Any) -> bool:
    """As a cached `get_settings()` is. Packages use such functions for facts that never change."""
    code = getattr(function, "__code__", None)
    return code is not None and not inspect.signature(function).parameters and not is_installed(code.co_filename)
