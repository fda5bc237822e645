"""The folder of the build cache: files with checksums, which processes share, within a bound on their size.

A failure to read or write is never an error here. The caller builds what it does not find.
"""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs

from ort_trainer._base.atomic import atomic_write, remove_leftovers

_logger = logging.getLogger("ort_trainer")

VARIABLE = "ORT_TRAINER_CACHE"
MAX_BYTES = 1 << 30
MAX_ENTRIES = 2000  # every write lists them all

# Only files with such a name are ever deleted, since the user may have named a folder that holds others.
_GROUP_DIGITS = 24
_VARIANT_DIGITS = 12
_SUFFIX = ".ortstep"
_ANY_GROUP = "[0-9a-f]" * _GROUP_DIGITS
_ANY_VARIANT = "[0-9a-f]" * _VARIANT_DIGITS
_ANY_ENTRY = f"{_ANY_GROUP}-{_ANY_VARIANT}{_SUFFIX}"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


class CacheFolder:
    """An entry is one variant in a group. Both are named by any text."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, group: str) -> bool:
        return bool(self._entries_of(group))

    def read(self, group: str, variant: str) -> bytes | None:
        """Returns None if the entry is absent or damaged."""
        path = self._path(group, variant)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(group, variant, content):
            _logger.info("The build cache's entry %s is damaged.", path)
            return None
        with suppress(OSError):
            os.utime(path)  # many file systems keep no time of access
        return content

    def write(self, group: str, variant: str, content: bytes) -> None:
        """Stores the entry, and makes room for it by removing those that were used least recently."""
        if len(content) > MAX_BYTES // 8:  # it would push out too many others
            return
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._path(group, variant), overwrite=True) as temporary:
                temporary.write_bytes(_checksum(group, variant, content) + content)
        except OSError as error:
            _logger.info("The build cache cannot be written: %s", error)
        else:
            self._shrink_to(MAX_ENTRIES)

    def remove(self, group: str) -> None:
        for entry in self._entries_of(group):
            with suppress(OSError):
                entry.path.unlink()

    def clear(self) -> None:
        self._shrink_to(0)

    def entries(self, pattern: str = _ANY_ENTRY) -> list[Entry]:
        found = []
        with suppress(OSError):
            for path in self.path.glob(pattern):
                with suppress(OSError):  # another process has just removed it
                    status = path.stat()
                    found.append(Entry(status.st_mtime, status.st_size, path))
        return found

    def _entries_of(self, group: str) -> list[Entry]:
        return self.entries(f"{_digits(group, _GROUP_DIGITS)}-{_ANY_VARIANT}{_SUFFIX}")

    def _path(self, group: str, variant: str) -> Path:
        return self.path / f"{_digits(group, _GROUP_DIGITS)}-{_digits(variant, _VARIANT_DIGITS)}{_SUFFIX}"

    def _shrink_to(self, count: int) -> None:
        """Keeps at most this many entries, and at most MAX_BYTES."""
        with suppress(OSError):
            remove_leftovers(self.path, _ANY_ENTRY)
        total = 0
        for index, entry in enumerate(sorted(self.entries(), reverse=True)):
            total += entry.size
            if index >= count or total > MAX_BYTES:
                with suppress(OSError):
                    entry.path.unlink()


def find_folder(option: str | os.PathLike[str] | Literal[False] | None = None) -> CacheFolder | None:
    """Returns the folder that the option names, or else the variable, or else the user's. None means no cache."""
    if option is False:
        return None
    if option is None and (option := os.environ.get(VARIABLE, "")) == "0":
        return None
    try:
        return CacheFolder(Path(option or platformdirs.user_cache_dir("ort_trainer", appauthor=False)).expanduser())
    except (RuntimeError, OSError):  # a user in a container may have no home
        return None


def _digits(text: str, count: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:count]


def _checksum(group: str, variant: str, content: bytes) -> bytes:
    """Covers the whole key too, so that no file passes for another entry."""
    checksum = hashlib.sha256(repr((group, variant)).encode())
    checksum.update(content)
    return checksum.digest()
