"""Describes a tensor's memory without the framework that owns it."""

import math
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

HOST = "cpu"

_DTYPES = {dtype.numpy(): dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}

# A graph has a complex tensor as a real one, with a last axis for the real and imaginary parts.
PART_TYPES = {ir.DataType.COMPLEX64: ir.DataType.FLOAT, ir.DataType.COMPLEX128: ir.DataType.DOUBLE}


@dataclass(slots=True, eq=False)
class TensorRef:
    """A contiguous tensor at a fixed address. Whoever moves a tensor hands out a new reference to it."""

    address: int
    shape: tuple[int, ...]
    dtype: ir.DataType
    device: str  # HOST, or "cuda:N"
    owner: Any  # keeps the memory alive

    @classmethod
    def of_array(cls, array: np.ndarray) -> "TensorRef":
        """Refers to a contiguous array's memory."""
        assert array.flags.c_contiguous
        return cls(array.ctypes.data, array.shape, _DTYPES[array.dtype], HOST, array)

    def __str__(self) -> str:
        return f"{self.dtype.numpy().name} {list(self.shape)}"

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.bitwidth // 8

    @property
    def graph_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.dtype in PART_TYPES else self.shape

    def in_parts(self) -> "TensorRef":
        """Returns the tensor as a graph has it, over the same memory."""
        dtype = PART_TYPES.get(self.dtype, self.dtype)
        return TensorRef(self.address, self.graph_shape, dtype, self.device, self.owner)

    def flat(self, start: int, stop: int) -> "TensorRef":
        """Returns a vector over these elements of the same memory."""
        address = self.address + start * self.dtype.bitwidth // 8
        return TensorRef(address, (stop - start,), self.dtype, self.device, self.owner)

    def copied(self) -> "TensorRef":
        """Returns a copy of a tensor that is on the host."""
        return TensorRef.of_array(self.numpy().copy())

    def numpy(self) -> np.ndarray:
        """Returns an array over the same memory, which must be the host's."""
        assert self.device == HOST, "NumPy cannot read a GPU's memory"
        if not self.size:
            return np.empty(self.shape, self.dtype.numpy())
        interface = {"version": 3, "data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1"}
        memory = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self.owner))
        return memory.view(self.dtype.numpy()).reshape(self.shape)
