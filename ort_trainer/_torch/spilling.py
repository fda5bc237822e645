"""Keeps PyTorch's activations in a temporary file.

A build runs the batch in PyTorch too. With recompute, that would take the very RAM which the user does not have.
"""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ort_trainer._torch.compat import dispatch_modes_off, function_modes_off, write_count

_SMALL = 1 << 16  # bytes


@contextlib.contextmanager
def spilled_activations(state: Iterable[Tensor]) -> Iterator[None]:
    with tempfile.TemporaryFile(buffering=0) as file:
        spill = _Spill(file, state)
        with torch.autograd.graph.saved_tensors_hooks(spill.pack, spill.unpack):
            yield


class _Spill:
    def __init__(self, file: IO[bytes], state: Iterable[Tensor]) -> None:
        self._file: Any = file
        self._resident = {tensor.untyped_storage().data_ptr() for tensor in state if tensor.layout is torch.strided}
        self._offsets: dict[tuple[StorageWeakRef, int], int | None] = {}  # by storage and version

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        with _unobserved():
            if (offset := self._offset_of(tensor)) is None:
                return tensor.detach().detach
            size = tensor.untyped_storage().nbytes()
            dtype = tensor.dtype
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return lambda: torch.empty(0, dtype=dtype).set_(self._read(offset, size), *view)

    def unpack(self, packed: Callable[[], Tensor]) -> Tensor:
        with _unobserved():
            return packed()

    def _offset_of(self, tensor: Tensor) -> int | None:
        """Writes the tensor's storage once, and returns its offset in the file. Returns None if it stays in RAM."""
        if tensor.layout is not torch.strided or tensor.is_complex():
            return None
        storage = tensor.untyped_storage()
        if storage.nbytes() < _SMALL or storage.data_ptr() in self._resident:
            return None
        if (key := (StorageWeakRef(storage), write_count(tensor))) not in self._offsets:
            self._offsets[key] = self._write(storage)
        return self._offsets[key]

    def _write(self, storage: UntypedStorage) -> int | None:
        offset = self._file.seek(0, os.SEEK_END)
        rest = _bytes_of(storage)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:  # on a full disk, it stays in RAM
            self._file.truncate(offset)
            return None
        return int(offset)

    def _read(self, offset: int, size: int) -> UntypedStorage:
        storage = UntypedStorage(size)
        self._file.seek(offset)
        rest = _bytes_of(storage)
        while rest:
            rest = rest[self._file.readinto(rest) :]
        return storage


def _bytes_of(storage: UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Hides operators from the eager run's observer, which would take them for the model's."""
    with function_modes_off(), dispatch_modes_off():
        yield
