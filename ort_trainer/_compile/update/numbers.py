"""Numbers that record their arithmetic as nodes, so that a graph computes an optimizer's scalars by its own code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ort_trainer._base.errors import ConfigError
from ort_trainer._graph.builder import Builder

DOUBLE = ir.DataType.DOUBLE


def _recorded(op_type: str, *, reflected: bool = False) -> Callable[["Traced", "Traced | float"], "Traced"]:
    def method(self: "Traced", other: "Traced | float") -> "Traced":
        operands = [self.value, as_value(self.op, other, DOUBLE)]
        if reflected:
            operands.reverse()
        (result,) = self.op.node(op_type, operands)
        return Traced(self.op, self.op.cast(result, DOUBLE))

    return method


@dataclass(frozen=True, eq=False)
class Traced:
    """A float64 scalar, as Python's floats are. A comparison gives 1 or 0."""

    op: Builder
    value: ir.Value

    __add__ = __radd__ = _recorded("Add")
    __mul__ = __rmul__ = _recorded("Mul")
    __sub__ = _recorded("Sub")
    __rsub__ = _recorded("Sub", reflected=True)
    __truediv__ = _recorded("Div")
    __rtruediv__ = _recorded("Div", reflected=True)
    __pow__ = _recorded("Pow")
    __rpow__ = _recorded("Pow", reflected=True)
    __gt__ = _recorded("Greater")

    def __eq__(self, other: object) -> bool:
        raise TypeError("A traced number has no value to compare.")  # and False would be silently wrong

    def __bool__(self) -> bool:
        raise TypeError("A traced number has no value to branch on.")

    def __float__(self) -> float:
        raise ConfigError("The scheduler changes a setting of the optimizer that has to stay fixed in a bundle.")


def maximum(first: Any, second: Any) -> Any:
    """Returns the larger of two floats, or records its choice if the first is Traced."""
    if isinstance(first, Traced):
        return Traced(first.op, first.op.Max(first.value, as_value(first.op, second, DOUBLE)))
    return max(first, second)


def as_value(op: Builder, number: Traced | float, dtype: ir.DataType) -> ir.Value:
    return op.cast(number.value, dtype) if isinstance(number, Traced) else op.constant(float(number), dtype)
