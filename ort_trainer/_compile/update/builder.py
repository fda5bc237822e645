"""Builds the stages of an update: accumulate, measure the norm, clip, and apply the optimizer.

A bundle's graph has all stages, and returns new tensors. `in_place` builds the trainer's from the same stages.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_trainer._compile.update.multi_tensor import Accumulate, MultiTensorOp, Scalars
from ort_trainer._compile.update.numbers import DOUBLE, Traced, as_value, maximum
from ort_trainer._graph.builder import Builder

Row = Sequence[Any]  # the keys of an operation's operands


class Clipping(NamedTuple):
    """Cuts the gradients' norm to a finite limit. Both numbers are floats, or Traced."""

    limit: Any
    margin: Any  # is added to the norm first, as in `clip_grad_norm_`


def gradient_scale(norm: Any, divisor: Any, clipping: Clipping | None) -> Any:
    """Returns the factor that averages and clips summed gradients, given the norm of their average.

    With floats it computes, and with Traced numbers it adds the nodes that compute the same bits.
    """
    if clipping is None:
        return 1.0 / divisor
    return clipping.limit / maximum(norm + clipping.margin, clipping.limit) / divisor


class UpdateBuilder:
    """Adds stages in standard operators. Each reads what the earlier ones have written."""

    def __init__(self, op: Builder, values: Mapping[Any, ir.Value]) -> None:
        """`values` has the tensors, under any keys."""
        self.op = op
        self.written: dict[Any, ir.Value] = {}  # the new values
        self._values = dict(values)

    def accumulate(self, rows: Sequence[Row]) -> None:
        """Adds the second tensor of each row to the first."""
        self.apply(Accumulate(), {}, rows)

    def norm(self, keys: Sequence[Hashable], divisor: Traced) -> Traced:
        """Returns the joint norm of the tensors, over the divisor."""
        return Traced(self.op, self.op.Sqrt(self.squared_norm(keys))) / divisor

    def squared_norm(self, keys: Sequence[Hashable]) -> ir.Value:
        """Returns the sum of all squares in float64, where those of finite gradients cannot overflow."""
        op = self.op
        squares = [op.ReduceSumSquare(op.cast(self.read(key), DOUBLE), keepdims=0) for key in keys]
        return functools.reduce(op.Add, squares)

    def apply(self, operation: MultiTensorOp, numbers: Mapping[str, Traced | float], rows: Sequence[Row]) -> None:
        """Runs the operation on each row."""
        scalars = Scalars(lambda key: as_value(self.op, numbers[key], ir.DataType.FLOAT))
        for row in rows:
            results = operation.emit(self.op, scalars, *map(self.read, row))
            self.written |= {key: result for key, result in zip(row, results, strict=True) if result is not None}

    def read(self, key: Hashable) -> ir.Value:
        """Returns the tensor's latest value."""
        return self.written[key] if key in self.written else self._values[key]
