"""Numbers that record their arithmetic as nodes, so that a graph computes an optimizer's scalars by its own code."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ort_trainer._base.errors import ConfigError
from ort_trainer._graph.builder import Builder

DOUBLE = ir.DataType.DOUBLE


def _recorded(op_type: str, *, reflected: bool = False) -> Callable[["Traced", "Traced | float"], "Traced"]:
    def method(self: "Traced", other: "Traced | float") -> "Traced":
        operands = [self.value, as_value(self.op, other, DOUBLE)]
        return Traced(self.op, self.op.cast(self.op.node(op_type, operands[:: -1 if reflected else 1])[0], DOUBLE))

    return method


@dataclass(frozen=True, eq=False)
class Traced:
    """A float64 scalar, as Python's floats are. A comparison gives 1 or 0."""

    op: Builder
    value: ir.Value

    __add__ = __radd__ = _recorded("Add")
    __mul__ = __rmul__ = _recorded("Mul")
    __sub__, __rsub__ = _recorded("Sub"), _recorded("Sub", reflected=True)
    __truediv__, __rtruediv__ = _recorded("Div"), _recorded("Div", reflected=True)
    __pow__, __rpow__ = _recorded("Pow"), _recorded("Pow", reflected=True)
    __gt__ = _recorded("Greater")

    def __eq__(self, other: object) -> bool:
        raise TypeError("A traced number has no value to compare.")  # and False would be silently wrong

    def __bool__(self) -> bool:
        raise TypeError("A traced number has no value to branch on.")

    def __float__(self) -> float:
        raise ConfigError("The scheduler changes a setting of the optimizer that has to stay fixed in a bundle.")


def as_value(op: Builder, number: Traced | float, dtype: ir.DataType) -> ir.Value:
    return op.cast(number.value, dtype) if isinstance(number, Traced) else op.constant(float(number), dtype)
