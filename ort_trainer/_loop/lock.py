"""Keeps a second run out of a folder. The lock dies with its process, so a killed run blocks nothing."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ort_trainer._errors import CheckpointError
from ort_trainer._validation import warn

LOCK_NAME = ".lock"

# The system's lock does not tell the threads of one process apart, and closing any handle of the file releases it.
_held: dict[tuple[int, Path], object] = {}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    path, claim = folder.resolve() / LOCK_NAME, object()
    key = os.getpid(), path
    if _held.setdefault(key, claim) is not claim:
        raise _busy(folder)
    try:
        descriptor = _acquire(path, folder)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
            os.close(descriptor)
    finally:
        del _held[key]


def _acquire(path: Path, folder: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(descriptor)
                raise _busy(folder) from None
            warn(f"The file system of {folder} cannot lock ({error.strerror}). Start no second run in that folder.")
            return descriptor
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)  # its last holder has removed this file since we opened it


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not flock: a loader's forked workers would inherit that, and hold it after their parent was killed.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _busy(folder: Path) -> CheckpointError:
    return CheckpointError(f"{folder} is in use by another run. Wait for that to end, or choose another folder.")
