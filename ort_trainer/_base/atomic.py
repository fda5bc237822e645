"""Writes that leave a file whole or absent: fill a temporary beside the target, then rename it."""

import errno
import glob
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SUFFIX = ".partial"
_TOKEN_DIGITS = 12


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Yields an empty temporary file that durably becomes `path` if the block succeeds, and is removed if not.

    Temporaries that a killed process left for the same `path` are removed first.
    """
    target = Path(path)
    _check_target(target, overwrite)
    name = target.name[:48]  # cut, so that the longest legal name still has a legal temporary
    remove_leftovers(target.parent, glob.escape(name))
    temporary = target.with_name(f".{name}.{secrets.token_hex(_TOKEN_DIGITS // 2)}{_SUFFIX}")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None  # name the path that the user knows
    try:
        with ExitStack() as claim:
            claim.enter_context(_claim(temporary))
            yield temporary
            _sync(temporary, os.O_RDWR)
            if sys.platform == "win32":  # which renames no open file
                claim.close()
            _publish(temporary, target, overwrite)
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        _sync(target.parent, os.O_RDONLY)


def _check_target(target: Path, overwrite: bool) -> None:
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(target))  # a rename would replace the device or pipe
    if not overwrite and os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))


def _publish(temporary: Path, target: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(temporary, target)  # unlike a rename, it fails if another writer got there first
            return
        except OSError:  # the target has appeared, or the file system has no hard links
            _check_target(target, overwrite)
    os.replace(temporary, target)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
            import fcntl

            with suppress(OSError):  # network file systems lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Removes the temporaries that killed processes left for the targets whose names match this glob pattern."""
    for leftover in folder.glob(f".{pattern}.{'[0-9a-f]' * _TOKEN_DIGITS}{_SUFFIX}"):
        with suppress(OSError):
            if sys.platform == "win32":
                leftover.unlink()  # fails while its writer has it open
                continue
            with _claim(leftover) as abandoned:
                if abandoned:
                    leftover.unlink()


@contextmanager
def _claim(path: Path) -> Iterator[bool]:
    """Tries to lock `path`. The lock dies with its process, which tells a leftover from a write in progress."""
    if sys.platform == "win32":
        with path.open("rb"):  # an open file cannot be deleted there
            yield True
        return
    import fcntl

    with path.open("rb+") as file:
        locked = False
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        yield locked
