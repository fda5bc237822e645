"""Applies elementwise kernels to many float32 tensors in place, in one run.

A native kernel takes them all as they are. For standard operators, large tensors are cut into blocks that stay in
cache from one node to the next, and small ones are joined, so that they share their nodes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from ort_trainer._compile.lowering import native
from ort_trainer._graph import add_input, new_model, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device

# Elements per block and thread. Below this, the runtime keeps a cheap operator on one thread.
_BLOCK = 1 << 16
# Below this many elements, copying a tensor twice costs less than nodes of its own.
_SMALL = 1 << 13
# On a GPU each node costs a launch, so blocks serve only to bound the memory that intermediate values take.
_GPU_BLOCK, _GPU_SMALL = 1 << 24, 1 << 18
_FLOAT = ir.DataType.FLOAT


class Scalars(dict[str, ir.Value]):
    """Adds a graph input for each scalar that a kernel asks for."""

    def __init__(self, add: Callable[[str], ir.Value]) -> None:
        self._add = add

    def __missing__(self, key: str) -> ir.Value:
        return self.setdefault(key, self._add(key))


class NativeKernel(NamedTuple):
    name: str
    scalars: Mapping[str, float]  # in the kernel's order, each with its value where a job gives none
    written: tuple[int, ...]  # the operands that it changes


@dataclass(frozen=True)
class Kernel:
    elementwise: ClassVar[bool] = True  # if not, it sees each tensor whole and alone

    @property
    def native(self) -> NativeKernel | None:
        """Does the same as `emit` in one pass."""
        return None

    def emit(self, op: Builder, k: Scalars, *operands: ir.Value) -> Sequence[ir.Value | None]:
        """The new value of each operand, or None for one that stays."""
        raise NotImplementedError


class Job(NamedTuple):
    """One kernel with one set of scalars, over rows of equally sized operands."""

    kernel: Kernel
    operand_count: int
    sizes: tuple[int, ...]


class _Piece(NamedTuple):
    row: int
    start: int
    length: int


class Sweep:
    def __init__(self, jobs: Sequence[Job], device: Device) -> None:
        model = new_model()
        op = Builder(model.graph)
        self._scalars: list[tuple[int, str, float]] = []  # job, key, default
        self._scalar_inputs: list[tuple[str, int, int]] = []  # name, first position in `_scalars`, length
        self._ports: list[tuple[str, bool, int, int, _Piece]] = []  # name, is an output, job, operand, piece
        sizes = (_BLOCK * device.target.threads, _SMALL) if not device.target.cuda else (_GPU_BLOCK, _GPU_SMALL)
        for index, job in enumerate(jobs):
            if device.target.native and job.kernel.native:
                self._emit_native(op, index, job, job.kernel.native)
                continue
            scalars = Scalars(functools.partial(self._add_scalar, op, index))
            for block in _blocks(job, *sizes):
                self._emit_block(op, index, job, block, scalars)
        self._session = device.open(model)
        self._values = np.zeros(len(self._scalars), np.float32)
        for name, position, length in self._scalar_inputs:
            self._session.bind_input(name, TensorRef.of_array(self._values[position : position + length]))

    def bind(self, tensors: Sequence[Sequence[Sequence[TensorRef]]]) -> None:
        """Takes each operand of each row of each job."""
        for name, is_output, job, operand, piece in self._ports:
            bind = self._session.bind_output if is_output else self._session.bind_input
            bind(name, tensors[job][piece.row][operand].flat(piece.start, piece.start + piece.length))

    def run(self, scalars: Sequence[Mapping[str, float]]) -> None:
        self._values[:] = [scalars[job].get(key, default) for job, key, default in self._scalars]
        self._session.run()

    def _add_scalar(self, op: Builder, job: int, key: str) -> ir.Value:
        return self._add_scalars(op, job, {key: math.nan})

    def _add_scalars(self, op: Builder, job: int, defaults: Mapping[str, float]) -> ir.Value:
        name = f"scalars/{len(self._scalar_inputs)}"
        self._scalar_inputs.append((name, len(self._scalars), len(defaults)))
        self._scalars += [(job, key, default) for key, default in defaults.items()]
        return add_input(op.graph, name, _FLOAT, [len(defaults)])

    def _emit_native(self, op: Builder, index: int, job: Job, kernel: NativeKernel) -> None:
        pieces = [_Piece(row, 0, size) for row, size in enumerate(job.sizes)]
        inputs = [self._add_scalars(op, index, kernel.scalars)] if kernel.scalars else []
        for piece, operand in itertools.product(pieces, range(job.operand_count)):
            inputs.append(add_input(op.graph, self._port(False, index, operand, piece), _FLOAT, [piece.length]))
        places = list(itertools.product(pieces, kernel.written))
        for (piece, operand), result in zip(places, native.kernel(op, kernel.name, inputs, len(places)), strict=True):
            op.output(self._port(True, index, operand, piece), result)

    def _port(self, is_output: bool, job: int, operand: int, piece: _Piece) -> str:
        self._ports.append((f"port/{len(self._ports)}", is_output, job, operand, piece))
        return self._ports[-1][0]

    def _emit_block(self, op: Builder, index: int, job: Job, block: list[_Piece], scalars: Scalars) -> None:
        old = []
        for operand in range(job.operand_count):
            parts = [add_input(op.graph, self._port(False, index, operand, p), _FLOAT, [p.length]) for p in block]
            old.append(parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0))
        for operand, new in enumerate(job.kernel.emit(op, scalars, *old)):
            if new is None:
                continue
            _assert_read_before_written(old[operand], new)
            lengths = [piece.length for piece in block]
            results = [new] if len(block) == 1 else op.node("Split", [new, lengths], outputs=len(block))
            for piece, result in zip(block, results, strict=True):
                op.output(self._port(True, index, operand, piece), result)


def _blocks(job: Job, size: int, least_alone: int) -> Iterator[list[_Piece]]:
    small: list[_Piece] = []
    for row, count in enumerate(job.sizes):
        if not job.kernel.elementwise:
            yield [_Piece(row, 0, count)]
        elif count >= least_alone:
            length = -(-count // max(1, round(count / size)))
            yield from ([_Piece(row, start, min(length, count - start))] for start in range(0, count, length))
        else:
            small.append(_Piece(row, 0, count))
            if sum(piece.length for piece in small) >= size:
                yield small
                small = []
    if small:
        yield small


def _assert_read_before_written(old: ir.Value, new: ir.Value) -> None:
    """The two share memory, so every reader of the old value must be one of the nodes that lead to the new."""
    leading, pending = set(), [new]
    while pending:
        if (node := pending.pop().producer()) is not None and node not in leading:
            leading.add(node)
            pending += operands(node)
    assert leading.issuperset(old.consumers()), "an in-place update could overwrite a value that is still needed"
