"""Arrays that stay in their file until they are asked for.

They are read with plain reads. Mapping the file would count all of it towards the process's memory,
and turn a file that shrinks into a crash.
"""

import math
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeGuard

import numpy as np

from ort_trainer._base.errors import CheckpointError
from ort_trainer.checkpoint._dtypes import as_bytes, from_name, itemsize

CHUNK_BYTES = 2**20  # small enough to still be in the processor's cache when its checksum is taken


class Source:
    """An open file that several threads may read."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.file = file
        self.name = name
        self.size = file.seek(0, os.SEEK_END)
        self._lock = threading.Lock()

    def read(self, offset: int, count: int) -> bytes:
        """Returns `count` bytes, or fewer at the end of the file."""
        buffer = np.empty(max(0, min(count, self.size - offset)), np.uint8)
        self.fill(buffer, offset)
        return buffer.tobytes()

    def fill(self, buffer: np.ndarray, offset: int) -> None:
        file: Any = self.file  # typing.BinaryIO omits readinto
        remaining = buffer.data
        try:
            with self._lock:
                file.seek(offset)
                while remaining and (count := file.readinto(remaining)):
                    remaining = remaining[count:]
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.name}: {error.strerror or error}.") from error
        if remaining:
            raise CheckpointError(f"{self.name} was truncated while it was being read. Load it again once it is whole.")


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array inside a checkpoint, readable for as long as that is open."""

    source: Source
    offset: int
    shape: tuple[int, ...]
    dtype_name: str

    @property
    def dtype(self) -> np.dtype:
        return from_name(self.dtype_name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * itemsize(self.dtype_name)

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self.read_into(array)
        return array

    def read_into(self, out: np.ndarray) -> None:
        """Fills `out` straight from the file."""
        if (out.shape, out.dtype) != (self.shape, self.dtype) or not (out.flags.c_contiguous and out.flags.writeable):
            raise ValueError(f"read_into needs a writable C-contiguous {self.dtype} array of shape {self.shape}.")
        self.source.fill(as_bytes(out), self.offset)


AnyArray = np.ndarray | StoredArray


def is_array(value: object) -> TypeGuard[AnyArray]:
    return isinstance(value, np.ndarray | StoredArray)


def in_memory(array: AnyArray) -> np.ndarray:
    return array.read() if isinstance(array, StoredArray) else array


def chunks(array: AnyArray) -> Iterator[np.ndarray]:
    """Yields the elements in C order, as flat contiguous pieces. Each is valid until the next is asked for.

    Arrays of one shape and type are cut at the same places, unless one of them is a strided view.
    """
    width = array.dtype.itemsize
    step = max(1, CHUNK_BYTES // width)
    if isinstance(array, StoredArray):
        buffer = np.empty(min(step, array.size), array.dtype)
        for start in range(0, array.size, step):
            piece = buffer[: array.size - start]
            array.source.fill(as_bytes(piece), array.offset + start * width)
            yield piece
    elif array.flags.c_contiguous or array.size <= step:
        flat = np.ascontiguousarray(array).reshape(-1)
        yield from (flat[start : start + step] for start in range(0, array.size, step))
    elif rows := step // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield from chunks(array[start : start + rows])
    else:
        for row in array:
            yield from chunks(row)


def same_bits(first: AnyArray, second: AnyArray) -> bool:
    """Tells whether two contiguous arrays are identical. Unlike under ==, a NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return all(np.array_equal(as_bytes(a), as_bytes(b)) for a, b in zip(chunks(first), chunks(second), strict=True))
