"""Summarizes the values that a walk does not look into. Values with equal summaries act alike in a forward."""

import array
import ctypes
import enum
import functools
import inspect
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.compat import write_count
from ort_trainer._torch.watch.libraries import is_installed

CONTAINERS = (list, deque, dict, set)

# Beyond these, comparing everything in every step would cost more than a small model's step.
MAX_ITEMS = 10_000
MAX_ARRAY_BYTES = 1 << 20
_MAX_TENSOR_ELEMENTS = 256
_SAMPLES_OF_LARGE_ARRAY = 4096

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, range)
_NUMBERS = (int, float, np.integer, np.floating)
_CACHED_FUNCTION = type(functools.cache(len))
_SHARED_NUMBERS = (Synchronized, ctypes.c_int.__base__)


def is_plain(value: Any) -> bool:
    """Tells whether the value is immutable and has no parts, like a number or a string."""
    return issubclass(type(value), _PLAIN) and not isinstance(value, enum.Enum)


def is_number(value: Any) -> bool:
    return type(value) is float or is_number_type(type(value))


def is_number_type(kind: type | None) -> bool:
    return kind is not None and issubclass(kind, _NUMBERS) and not issubclass(kind, bool | enum.Enum)


def plain_summary(value: Any) -> Any:
    """Summarizes a plain value so that 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""
    return type(value), repr(value) if isinstance(value, float | complex | np.generic) else value


def key_summary(key: Any) -> Hashable:
    """Summarizes a key of a dict or a member of a set."""
    if type(key) is tuple:
        return tuple(map(key_summary, key))
    return plain_summary(key) if is_plain(key) else Opaque(key)


def tensor_summary(tensor: Tensor) -> Hashable:
    """Returns a small tensor's values, or else its count of writes, which misses those through `.data` or NumPy."""
    is_readable = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    if is_readable and not tensor.is_nested and not tensor.is_quantized and tensor.numel() <= _MAX_TENSOR_ELEMENTS:
        return repr(tensor.tolist())
    return None if tensor.is_inference() else write_count(tensor)


def array_summary(values: np.ndarray) -> Hashable:
    """Summarizes a small array by all of its elements, and a large one by a sample."""
    if values.nbytes <= MAX_ARRAY_BYTES:
        return values.dtype, values.shape, values.tobytes()
    odd_stride = math.ceil(values.size / _SAMPLES_OF_LARGE_ARRAY) | 1
    return values.dtype, values.shape, values.flat[::odd_stride].tobytes()


def hidden_value_getter(holder: Any) -> Callable[[], Any] | None:
    """Returns a getter for an object of the standard library that holds a value where no attribute shows it."""
    kind = type(holder)
    if kind is weakref.ref:
        return holder
    if kind is ContextVar:
        return functools.partial(holder.get, None)
    if kind is threading.Event:
        return holder.is_set
    if issubclass(kind, _SHARED_NUMBERS):  # type: ignore[arg-type]
        return lambda: holder.value
    if kind in (bytearray, array.array) and len(holder) <= MAX_ARRAY_BYTES:
        return functools.partial(bytes, holder)
    if kind is _CACHED_FUNCTION and _is_users_getter(holder.__wrapped__):
        return lambda: holder() if holder.cache_info().currsize else None
    return None


def _is_users_getter(function: Any) -> bool:
    """Tells whether it is like a user's `get_settings()`. Installed packages cache only what never changes."""
    code = getattr(function, "__code__", None)
    return code is not None and not inspect.signature(function).parameters and not is_installed(code.co_filename)
