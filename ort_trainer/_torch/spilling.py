"""Keeps PyTorch's activations in a temporary file.

A build runs the batch in PyTorch too. With recompute, that would take the very memory which the user does not have.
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
        self._places: dict[tuple[StorageWeakRef, int], int | None] = {}  # by memory and version

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        with _unobserved():
            if (place := self._place_of(tensor)) is None:
                return tensor.detach().detach
            size, dtype = tensor.untyped_storage().nbytes(), tensor.dtype
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return lambda: torch.empty(0, dtype=dtype).set_(self._read(place, size), *view)

    def unpack(self, packed: Callable[[], Tensor]) -> Tensor:
        with _unobserved():
            return packed()

    def _place_of(self, tensor: Tensor) -> int | None:
        if tensor.layout is not torch.strided or tensor.is_complex():
            return None
        memory = tensor.untyped_storage()
        if memory.nbytes() < _SMALL or memory.data_ptr() in self._resident:
            return None
        if (key := (StorageWeakRef(memory), write_count(tensor))) not in self._places:
            self._places[key] = self._write(memory)
        return self._places[key]

    def _write(self, memory: UntypedStorage) -> int | None:
        place, rest = self._file.seek(0, os.SEEK_END), _bytes_of(memory)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:  # on a full disk, it stays in memory
            self._file.truncate(place)
            return None
        return int(place)

    def _read(self, place: int, size: int) -> UntypedStorage:
        memory = UntypedStorage(size)
        self._file.seek(place)
        rest = _bytes_of(memory)
        while rest:
            rest = rest[self._file.readinto(rest) :]
        return memory


def _bytes_of(memory: UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * memory.nbytes()).from_address(memory.data_ptr())).cast("B")


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """The rehearsal watches every operator, and would take these for the model's."""
    with function_modes_off(), dispatch_modes_off():
        yield
