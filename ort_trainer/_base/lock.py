"""Keeps other processes away from a folder or a file. The lock dies with its process, so a kill blocks nothing."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ort_trainer._base.errors import CheckpointError
from ort_trainer._base.validation import warn

LOCK_NAME = ".lock"

_MARK = b"ort_trainer"  # a lock file without it is someone else's, and stays
_PAUSE = 0.02  # seconds between tries

# The system's lock does not tell the threads of one process apart, and closing any handle of the file releases it.
_held: dict[tuple[int, Path], object] = {}


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Holds the lock file. Without `wait`, raises if another process does."""
    resolved = path.parent.resolve() / path.name
    key = os.getpid(), resolved
    claim = object()
    if _held.setdefault(key, claim) is not claim:
        raise _busy(path.parent)
    try:
        while (descriptor := _acquire(resolved)) is None:
            if not wait:
                raise _busy(path.parent)
            time.sleep(_PAUSE)
        try:
            yield
        finally:
            _release(resolved, descriptor)
    finally:
        del _held[key]


def _acquire(path: Path) -> int | None:
    while True:
        descriptor = _open(path)
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(descriptor)
                return None
            warn(f"The file system of {path.parent} cannot lock ({error.strerror}). Let no other run write there.")
            return descriptor
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)  # its last holder has removed this file since we opened it


def _open(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        try:
            return os.open(path, os.O_RDWR)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            return _open(path)
    with contextlib.suppress(OSError):
        os.write(descriptor, _MARK)
        os.lseek(descriptor, 0, os.SEEK_SET)  # Windows locks from the position
    return descriptor


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not flock: a loader's forked workers would inherit that, and hold it after their parent was killed.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release(path: Path, descriptor: int) -> None:
    with contextlib.ExitStack() as handle, contextlib.suppress(OSError):
        handle.callback(os.close, descriptor)
        if os.read(descriptor, len(_MARK) + 1) == _MARK:
            if sys.platform == "win32":  # which deletes no open file, and so not one that the next holder has
                handle.close()
            path.unlink()


def _busy(folder: Path) -> CheckpointError:
    return CheckpointError(f"{folder} is in use by another run. Wait for that to end, or choose another folder.")
