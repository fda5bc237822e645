"""Writes elementwise nodes as instructions of the kernel `Formula`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import FLOAT, is_kernel
from ort_trainer._graph import attribute, constant_of, operands, scalar_of
from ort_trainer._native.table import FORMULA_LENGTH, FORMULA_MASKS, FORMULA_TENSORS, Operation

BOOL = ir.DataType.BOOL


class Instructions:
    """A program under construction. An int is the result of that instruction, and a float is a constant."""

    def __init__(self) -> None:
        self.rows: dict[tuple[int, int, int, int], int] = {}  # each with its position, so that equal ones are shared
        self.tensors: list[ir.Value] = []
        self.masks: list[ir.Value] = []

    def __call__(self, operation: Operation, *given: int | float) -> int:
        results = [self._constant(item) if isinstance(item, float) else item for item in given]
        return self._add(operation, *results)

    def read(self, value: ir.Value) -> int:
        """Returns the instruction that gives a value from outside."""
        if value.shape == [] and (known := constant_of(value)) is not None:
            return self._constant(float(known))
        inputs = self.masks if value.dtype == BOOL else self.tensors
        if value not in inputs:
            inputs.append(value)
        return self._add(Operation.INPUT, inputs.index(value) + FORMULA_TENSORS * (inputs is self.masks))

    def fit(self) -> bool:
        """Tells whether the kernel can take them."""
        has_room = len(self.tensors) <= FORMULA_TENSORS and len(self.masks) <= FORMULA_MASKS
        return has_room and len(self.rows) < FORMULA_LENGTH

    def ending_with(self, result: int) -> list[tuple[int, int, int, int]]:
        """Returns the program. Its last instruction computes, and gives this result."""
        rows = list(self.rows)
        if result != len(rows) - 1 or rows[-1][0] in (Operation.INPUT, Operation.CONSTANT):
            rows.append((Operation.SELECT, result, result, result))
        return rows

    def _constant(self, number: float) -> int:
        return self._add(Operation.CONSTANT, int(np.float32(number).view(np.uint32)))

    def _add(self, operation: Operation, first: int, second: int = 0, third: int = 0) -> int:
        return self.rows.setdefault((operation, first, second, third), len(self.rows))


# Takes the program, the node and the instruction of each input, and returns that of its result.
Form = Callable[..., int]


def form_of(node: ir.Node) -> Form | None:
    """Returns how to write the node, if the kernel can compute it."""
    if node.op_type not in _FORMS or (node.domain and not is_kernel(node, "MaskedFill", "ReluGrad")):
        return None
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if node.op_type == "Pow":
        exponent = values.pop(1)  # of any type
        if exponent.shape != [] or scalar_of(exponent) not in _POWERS:
            return None
    if not all(value.dtype in (FLOAT, BOOL) for value in values):
        return None
    if node.op_type == "ReluGrad" and not (values[0].shape is not None and values[0].shape == values[1].shape):
        return None  # that kernel takes any two shapes of one size
    return _FORMS[node.op_type]


def _direct(operation: Operation) -> Form:
    return lambda do, node, *inputs: do(operation, *inputs)


def _swapped(operation: Operation) -> Form:
    return lambda do, node, a, b: do(operation, b, a)


def _folded(operation: Operation) -> Form:
    return lambda do, node, *inputs: functools.reduce(functools.partial(do, operation), inputs)


def _not(do: Instructions, x: int) -> int:
    return do(Operation.EQUAL, x, 0.0)


def _cast(do: Instructions, node: ir.Node, x: int) -> int:
    return _not(do, _not(do, x)) if node.outputs[0].dtype == BOOL and operands(node)[0].dtype == FLOAT else x


def _clip(do: Instructions, node: ir.Node, x: int, low: Any = None, high: Any = None) -> int:
    x = x if low is None else do(Operation.MAXIMUM, x, low)
    return x if high is None else do(Operation.MINIMUM, x, high)


def _ramp(do: Instructions, node: ir.Node, x: int, slope: float, offset: float) -> int:
    return _clip(do, node, do(Operation.ADD, do(Operation.MULTIPLY, x, slope), offset), 0.0, 1.0)


def _leaky(do: Instructions, x: int, slope: int | float) -> int:
    return do(Operation.SELECT, do(Operation.LESS, x, 0.0), do(Operation.MULTIPLY, x, slope), x)


def _exponential_unit(do: Instructions, x: int, exponent: int, alpha: float) -> int:
    decayed = do(Operation.MULTIPLY, do(Operation.EXP_MINUS_ONE, exponent), alpha)
    return do(Operation.SELECT, do(Operation.LESS, x, 0.0), decayed, x)


def _celu(do: Instructions, node: ir.Node, x: int) -> int:
    alpha = attribute(node, "alpha", 1.0)
    return _exponential_unit(do, x, do(Operation.DIVIDE, x, alpha), alpha)


def _selu(do: Instructions, node: ir.Node, x: int) -> int:
    unit = _exponential_unit(do, x, x, attribute(node, "alpha", 1.6732631921768188))
    return do(Operation.MULTIPLY, unit, attribute(node, "gamma", 1.0507010221481323))


def _mish(do: Instructions, node: ir.Node, x: int) -> int:
    # With n = exp(x) * (exp(x) + 2), tanh(softplus(x)) is n / (n + 2). From 20 on, that is 1.
    grown = do(Operation.EXP, do(Operation.MINIMUM, x, 20.0))
    n = do(Operation.MULTIPLY, grown, do(Operation.ADD, grown, 2.0))
    return do(Operation.MULTIPLY, x, do(Operation.DIVIDE, n, do(Operation.ADD, n, 2.0)))


def _sign(do: Instructions, node: ir.Node, x: int) -> int:
    return do(Operation.SUBTRACT, do(Operation.LESS, 0.0, x), do(Operation.LESS, x, 0.0))


def _masked_fill(do: Instructions, node: ir.Node, x: int, mask: int, fill: int) -> int:
    return do(Operation.SELECT, mask, *((x, fill) if attribute(node, "keep_where") else (fill, x)))


_POWERS: dict[float | None, Callable[[Instructions, int], int]] = {
    1: lambda do, x: x,
    2: lambda do, x: do(Operation.MULTIPLY, x, x),
    3: lambda do, x: do(Operation.MULTIPLY, _POWERS[2](do, x), x),
    0.5: lambda do, x: do(Operation.ROOT, x),
    -0.5: lambda do, x: do(Operation.DIVIDE, 1.0, do(Operation.ROOT, x)),
    -1: lambda do, x: do(Operation.DIVIDE, 1.0, x),
    -2: lambda do, x: do(Operation.DIVIDE, 1.0, _POWERS[2](do, x)),
}

_FORMS: dict[str, Form] = {
    **dict.fromkeys(("Add", "Sum"), _folded(Operation.ADD)),
    **dict.fromkeys(("Mul", "And"), _direct(Operation.MULTIPLY)),
    **dict.fromkeys(("Max", "Or"), _folded(Operation.MAXIMUM)),
    "Min": _folded(Operation.MINIMUM),
    "Sub": _direct(Operation.SUBTRACT),
    "Div": _direct(Operation.DIVIDE),
    "Less": _direct(Operation.LESS),
    "Greater": _swapped(Operation.LESS),
    "LessOrEqual": _direct(Operation.AT_MOST),
    "GreaterOrEqual": _swapped(Operation.AT_MOST),
    "Equal": _direct(Operation.EQUAL),
    "Where": _direct(Operation.SELECT),
    "Neg": _direct(Operation.NEGATE),
    "Abs": _direct(Operation.ABSOLUTE),
    "Sqrt": _direct(Operation.ROOT),
    "Exp": _direct(Operation.EXP),
    "Softplus": _direct(Operation.SOFTPLUS),
    "Not": lambda do, node, x: _not(do, x),
    "IsNaN": lambda do, node, x: _not(do, do(Operation.EQUAL, x, x)),
    "Reciprocal": lambda do, node, x: do(Operation.DIVIDE, 1.0, x),
    "Pow": lambda do, node, x, _: _POWERS[scalar_of(node.inputs[1])](do, x),
    "Cast": _cast,
    "Sign": _sign,
    "Clip": _clip,
    "Relu": lambda do, node, x: do(Operation.MAXIMUM, x, 0.0),
    "LeakyRelu": lambda do, node, x: _leaky(do, x, attribute(node, "alpha", 0.01)),
    "PRelu": lambda do, node, x, slope: _leaky(do, x, slope),
    "Elu": lambda do, node, x: _exponential_unit(do, x, x, attribute(node, "alpha", 1.0)),
    "Celu": _celu,
    "Selu": _selu,
    "Mish": _mish,
    "HardSigmoid": lambda do, node, x: _ramp(do, node, x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)),
    "HardSwish": lambda do, node, x: do(Operation.MULTIPLY, x, _ramp(do, node, x, 1 / 6, 0.5)),
    "MaskedFill": _masked_fill,
    "ReluGrad": lambda do, node, grad, y: do(Operation.SELECT, do(Operation.AT_MOST, y, 0.0), 0.0, grad),
}
