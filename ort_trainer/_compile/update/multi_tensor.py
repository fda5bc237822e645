"""Operations that run over many float32 tensors, with one set of scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from ort_trainer._graph.builder import Builder


class Scalars(dict[str, ir.Value]):
    """Makes a float32 value for each scalar that an operation asks for."""

    def __init__(self, make: Callable[[str], ir.Value]) -> None:
        self._make = make

    def __missing__(self, key: str) -> ir.Value:
        return self.setdefault(key, self._make(key))


@dataclass(frozen=True)
class MultiTensorOp:
    """It is applied to rows of equally sized operands."""

    elementwise: ClassVar[bool] = True  # if not, it sees each tensor whole and alone

    @property
    def kernel(self) -> str | None:
        """The name of the native kernel that does the same as `emit` in one pass, if there is one."""
        return None

    def emit(self, op: Builder, k: Scalars, *operands: ir.Value) -> Sequence[ir.Value | None]:
        """Returns the new value of each operand in standard operators, or None for one that stays."""
        raise NotImplementedError


@dataclass(frozen=True)
class Accumulate(MultiTensorOp):
    """Adds the second operand to the first."""

    @property
    def kernel(self) -> str:
        return "Accumulate"

    def emit(self, op: Builder, k: Scalars, *operands: ir.Value) -> Sequence[ir.Value | None]:
        return [op.Add(*operands), None]
