"""Compiles the trainer's updates, whose outputs are the same memory as their inputs.

A native kernel takes all tensors as they are. For standard operators, large tensors are cut into blocks that stay in
cache from one node to the next, and small ones are joined, so that they share their nodes.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_trainer._compile.gradients import SQUARED_NORM, output_squared_norm
from ort_trainer._compile.lowering import lower, native
from ort_trainer._compile.update.algorithms import Algorithm
from ort_trainer._compile.update.builder import Clipping, Row, UpdateBuilder, gradient_scale
from ort_trainer._compile.update.multi_tensor import MultiTensorOp, Scalars
from ort_trainer._compile.update.numbers import DOUBLE, Traced
from ort_trainer._graph import add_input, dataflow, new_model
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.half_ports import computed_in
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.target import Target
from ort_trainer._native.table import MULTI_TENSOR_KERNELS, MultiTensorKernel

# Elements per block and thread. Below this, the runtime keeps a cheap operator on one thread.
_BLOCK = 1 << 16
# Below this many elements, copying a tensor twice costs less than nodes of its own.
_SMALL = 1 << 13
# On a GPU each node costs a launch, so blocks serve only to bound the memory that intermediate values take.
_GPU_BLOCK = 1 << 24
_GPU_SMALL = 1 << 18
_FLOAT = ir.DataType.FLOAT


class UpdateGroup(NamedTuple):
    """Weights that share an algorithm and its scalars."""

    algorithm: Algorithm
    rows: tuple[tuple[int, ...], ...]  # a gradient, its weight and its slots
    # Whether the graph clips and averages. If so, the scalars leave that out, and add `limit`, `margin` and `divisor`.
    clips: bool = False


class UpdateSpec(NamedTuple):
    """The stages of one graph, in their order. Tensors are known by their positions in `shapes`.

    Only a spec that `can_fuse` admits may have several stages.
    """

    shapes: tuple[tuple[int, ...], ...]
    accumulated: tuple[tuple[int, ...], ...] = ()  # the second tensor of each pair is added to the first
    measured: tuple[int, ...] = ()  # the output SQUARED_NORM covers these
    groups: tuple[UpdateGroup, ...] = ()
    types: tuple[ir.DataType, ...] = ()  # of the tensors, which are float32 if this is empty


class Piece(NamedTuple):
    """A range of a tensor's elements."""

    tensor: int
    start: int
    stop: int


class Scalar(NamedTuple):
    group: int
    key: str


@dataclass
class UpdateGraph:
    model: ir.Model
    scalar_type: ir.DataType
    # What to bind to each name.
    inputs: dict[str, Piece] = field(default_factory=dict)
    outputs: dict[str, Piece] = field(default_factory=dict)
    scalars: dict[str, list[Scalar]] = field(default_factory=dict)


def can_fuse(algorithms: Sequence[Algorithm], target: Target) -> bool:
    """Tells whether one graph can hold all stages. Blocks are bound by address, so nothing would order them."""
    return target.native and all(algorithm.kernel for algorithm in algorithms)


def compile_update(spec: UpdateSpec, target: Target) -> UpdateGraph:
    needs_doubles = any(group.clips for group in spec.groups) or DOUBLE in spec.types
    graph = UpdateGraph(new_model(), scalar_type=DOUBLE if needs_doubles else _FLOAT)
    builder = _InPlaceBuilder(graph, spec, target)
    builder.accumulate(spec.accumulated)
    if spec.measured:
        builder.measure(spec.measured)
    for index, group in enumerate(spec.groups):
        builder.optimize(index, group, spec.measured)
    return graph


class _InPlaceBuilder(UpdateBuilder):
    """The host computes the scalars, which are inputs."""

    def __init__(self, graph: UpdateGraph, spec: UpdateSpec, target: Target) -> None:
        super().__init__(Builder(graph.model.graph), {})
        self._graph = graph
        self._sizes = list(map(math.prod, spec.shapes))
        self._types = spec.types or (_FLOAT,) * len(spec.shapes)
        self._target = target

    def read(self, key: Any) -> ir.Value:
        if key not in self._values:
            self._values[key] = self._input(self._whole(key))
        return super().read(key)

    def measure(self, tensors: Sequence[int]) -> None:
        """Adds the output SQUARED_NORM, in float32 as that of a step is."""
        values = list(map(self.read, tensors))
        if self._target.native:
            (total,) = native.add_multi_tensor_kernel(self.op, "SquaredNorm", [[value] for value in values])
            total.shape = ir.Shape([])
            self.op.output(SQUARED_NORM, total)
        else:
            output_squared_norm(self.op, SQUARED_NORM, values)
            lower(self._graph.model, Target(contrib=self._target.contrib))

    def squared_norm(self, keys: Sequence[Any]) -> ir.Value:
        (total,) = [value for value in self.op.graph.outputs if value.name == SQUARED_NORM]
        return self.op.cast(total, DOUBLE)

    def optimize(self, index: int, group: UpdateGroup, measured: Sequence[int]) -> None:
        """Applies the group's algorithm, with the scalars that the host gives for this index."""
        op = self.op
        kernel = self._kernel_for(group.algorithm, group.rows)
        if kernel is None:
            assert not measured, "blocks cannot follow another stage"
            self._apply_in_blocks(group.algorithm, functools.partial(self._scalar, index), group.rows)
            return
        vector = self._vector([Scalar(index, key) for key in kernel.scalars])
        if group.clips:
            limit, margin, divisor = (Traced(op, self._scalar(index, key)) for key in ("limit", "margin", "divisor"))
            scale = gradient_scale(self.norm(measured, divisor), divisor, Clipping(limit, margin))
            is_scaled = op.constant([key in group.algorithm.scaled for key in kernel.scalars], ir.DataType.BOOL)
            vector = op.Mul(vector, op.Where(is_scaled, scale.value, 1.0))
        self._apply_kernel(kernel, group.rows, op.cast(vector, _FLOAT))

    def apply(self, operation: MultiTensorOp, numbers: Mapping[str, Any], rows: Sequence[Row]) -> None:
        assert not numbers, "scalars come through `optimize`"
        rows = [row for row in rows if self._sizes[row[0]]]
        kernel = self._kernel_for(operation, rows)
        if kernel is None:
            self._apply_in_blocks(operation, numbers.__getitem__, rows)
        elif rows:
            self._apply_kernel(kernel, rows)

    def _kernel_for(self, operation: MultiTensorOp, rows: Sequence[Row]) -> MultiTensorKernel | None:
        if any(self._types[tensor] != _FLOAT for row in rows for tensor in row):
            return None
        return MULTI_TENSOR_KERNELS[operation.kernel] if self._target.native and operation.kernel else None

    def _apply_kernel(self, kernel: MultiTensorKernel, rows: Sequence[Row], scalars: ir.Value | None = None) -> None:
        operands = [list(map(self.read, row)) for row in rows]
        written = [row[kernel.operands.index(operand)] for row in rows for operand in kernel.written]
        results = native.add_multi_tensor_kernel(self.op, kernel.name, operands, scalars)
        for tensor, result in zip(written, results, strict=True):
            self._output(self._whole(tensor), result)
            self.written[tensor] = result

    def _apply_in_blocks(
        self, operation: MultiTensorOp, scalar: Callable[[str], ir.Value], rows: Sequence[Row]
    ) -> None:
        """Computes in the type of a row's first tensor, a gradient. That is float32 for a 16-bit weight."""
        for dtype in dict.fromkeys(self._types[row[0]] for row in rows):
            scalars = Scalars(functools.partial(self._cast_scalar, scalar, dtype))
            self._apply_to_one_type(operation, scalars, [row for row in rows if self._types[row[0]] == dtype])

    def _cast_scalar(self, scalar: Callable[[str], ir.Value], dtype: ir.DataType, key: str) -> ir.Value:
        return self.op.cast(scalar(key), dtype)

    def _apply_to_one_type(self, operation: MultiTensorOp, scalars: Scalars, rows: Sequence[Row]) -> None:
        row_of = {row[0]: row for row in rows}
        for block in self._blocks(list(row_of), operation.elementwise):
            pieces_by_row = [[piece._replace(tensor=tensor) for tensor in row_of[piece.tensor]] for piece in block]
            operands = list(zip(*pieces_by_row, strict=True))
            old_values = list(map(self._joined, operands))
            new_values = operation.emit(self.op, scalars, *old_values)
            for pieces, old, new in zip(operands, old_values, new_values, strict=True):
                if new is not None:
                    _assert_read_before_written(old, new)
                    self._split(pieces, new)

    def _blocks(self, tensors: list[int], elementwise: bool) -> Iterator[list[Piece]]:
        block_size = _GPU_BLOCK if self._target.cuda else _BLOCK * self._target.threads
        least_alone = _GPU_SMALL if self._target.cuda else _SMALL
        small: list[Piece] = []
        for tensor in tensors:
            size = self._sizes[tensor]
            if not elementwise:
                yield [self._whole(tensor)]
            elif size >= least_alone:
                length = math.ceil(size / max(1, round(size / block_size)))
                for start in range(0, size, length):
                    yield [Piece(tensor, start, min(start + length, size))]
            else:
                small.append(self._whole(tensor))
                if sum(piece.stop for piece in small) >= block_size:
                    yield small
                    small = []
        if small:
            yield small

    def _joined(self, pieces: Sequence[Piece]) -> ir.Value:
        parts = [self.op.cast(self._input(piece), computed_in(self._types[piece.tensor])) for piece in pieces]
        return parts[0] if len(parts) == 1 else self.op.Concat(*parts, axis=0)

    def _split(self, pieces: Sequence[Piece], value: ir.Value) -> None:
        lengths = [piece.stop - piece.start for piece in pieces]
        parts = [value] if len(pieces) == 1 else self.op.node("Split", [value, lengths], outputs=len(pieces))
        for piece, part in zip(pieces, parts, strict=True):
            self._output(piece, self.op.cast(part, self._types[piece.tensor]))

    def _whole(self, tensor: int) -> Piece:
        return Piece(tensor, 0, self._sizes[tensor])

    def _input(self, piece: Piece) -> ir.Value:
        name = Port(Role.STATE, len(self._graph.inputs)).name
        self._graph.inputs[name] = piece
        return add_input(self.op.graph, name, self._types[piece.tensor], [piece.stop - piece.start])

    def _output(self, piece: Piece, value: ir.Value) -> None:
        name = Port(Role.NEXT, len(self._graph.outputs)).name
        self._graph.outputs[name] = piece
        self.op.output(name, value)

    def _scalar(self, group: int, key: str) -> ir.Value:
        return self._vector([Scalar(group, key)])

    def _vector(self, scalars: list[Scalar]) -> ir.Value:
        name = Port(Role.SETTING, len(self._graph.scalars)).name
        self._graph.scalars[name] = scalars
        return add_input(self.op.graph, name, self._graph.scalar_type, [len(scalars)])


def _assert_read_before_written(old: ir.Value, new: ir.Value) -> None:
    """Asserts that every reader of the old value leads to the new one, since the two share memory."""
    leading = dataflow.producers(dataflow.upstream([new]))
    assert leading.issuperset(old.consumers()), "an in-place update could overwrite a value that is still needed"
