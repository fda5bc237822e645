"""The tests' side of the mock, which must have been loaded with the process."""

import contextlib
import ctypes
import tempfile
from pathlib import Path

_process = ctypes.CDLL(None)


def is_loaded():
    return hasattr(_process, "mock_trace")


@contextlib.contextmanager
def recorded_calls():
    """Gives a list, which afterwards holds each call as (kind, name)."""
    calls = []
    with tempfile.NamedTemporaryFile() as file:
        _process.mock_trace(file.name.encode())
        try:
            yield calls
        finally:
            _process.mock_trace(None)
        calls += [tuple(line.split("\t")) for line in Path(file.name).read_text().splitlines()]


@contextlib.contextmanager
def reading_zeros():
    """Inside, the host reads zeros from the GPU: no index is bad, all gradients are finite and no mask selects."""
    _process.mock_read_zeros(True)
    try:
        yield
    finally:
        _process.mock_read_zeros(False)


def take_fault():
    """The latest wrong copy or invalid launch since the last call, or an empty string."""
    _process.mock_take_fault.restype = ctypes.c_char_p
    return _process.mock_take_fault().decode()


def allocated_bytes():
    _process.mock_allocated.restype = ctypes.c_size_t
    return _process.mock_allocated()
