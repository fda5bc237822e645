"""Calls an update's kernel without a session. On a few small tensors, a run would cost many times the work itself."""

import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ort_trainer import _native
from ort_trainer._compile.update.in_place import UpdateSpec
from ort_trainer._compile.update.multi_tensor import Accumulate, MultiTensorOp
from ort_trainer._graph.target import Target
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._native.table import MULTI_TENSOR_KERNELS

# Up to this many elements, further threads would gain less than a run costs.
_MAX_ELEMENTS = 1 << 16


def is_small(spec: UpdateSpec, target: Target) -> bool:
    """Tells whether a `DirectUpdate` can and should run the spec."""
    if not target.native or spec.measured or any(dtype != ir.DataType.FLOAT for dtype in spec.types):
        return False
    if not all(group.algorithm.kernel and not group.clips for group in spec.groups):
        return False
    rows = [*spec.accumulated, *(row for group in spec.groups for row in group.rows)]
    return sum(math.prod(spec.shapes[row[0]]) for row in rows) <= _MAX_ELEMENTS


class DirectUpdate:
    """Does what an `UpdateProgram` does, with the same kernels and to the same bits."""

    def __init__(self, spec: UpdateSpec) -> None:
        self._groups = [_KernelCall(group.algorithm, group.rows) for group in spec.groups]
        self._calls = [_KernelCall(Accumulate(), spec.accumulated)] if spec.accumulated else []
        self._calls += self._groups
        self._tensors: tuple[TensorRef, ...] = ()

    def run(self, tensors: tuple[TensorRef, ...], scalars: Sequence[Mapping[str, float]] = ()) -> float:
        if tensors != self._tensors:
            self._tensors = ()
            for kernel in self._calls:
                kernel.bind(tensors)
            self._tensors = tensors
        for index, kernel in enumerate(self._groups):
            kernel.set_scalars(*kernel.pick_scalars(scalars[index]))
        for kernel in self._calls:
            if problem := kernel.run():
                raise RuntimeError(f"The update has failed: {problem.decode()}.")
        return 0.0

    def release(self) -> None:
        """Stops keeping the tensors of the last run alive."""
        self._tensors = ()


class _KernelCall:
    """The arguments of `RunInPlace` in library.c."""

    def __init__(self, operation: MultiTensorOp, rows: Sequence[Sequence[int]]) -> None:
        assert operation.kernel is not None
        names = MULTI_TENSOR_KERNELS[operation.kernel].scalars
        self._positions = [position for row in rows for position in row]
        self._scalars = np.zeros(len(names), np.float64)
        self._operands = np.zeros((len(self._positions), 2), np.int64)  # an address and a size each
        if names:
            self.pick_scalars = operator.itemgetter(*names)
            self.set_scalars = functools.partial(struct.Struct(f"{len(names)}d").pack_into, self._scalars.data, 0)
        self.run = functools.partial(
            _entry_point(str(_native.library_path())),
            operation.kernel.encode(),
            ctypes.c_void_p(self._scalars.ctypes.data),
            len(names),
            ctypes.c_void_p(self._operands.ctypes.data),
            len(self._positions),
        )

    def bind(self, tensors: Sequence[TensorRef]) -> None:
        self._operands[:] = [(tensors[position].address, tensors[position].size) for position in self._positions]


@functools.cache
def _entry_point(library: str) -> Callable[..., bytes | None]:
    function = ctypes.CDLL(library).RunInPlace
    function.restype = ctypes.c_char_p
    return function
