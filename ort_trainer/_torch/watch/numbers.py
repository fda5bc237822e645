"""Numbers that change between steps, such as a temperature, as inputs of a graph.

The trace sees a `LiveNumber` in the number's place. Python's arithmetic on it goes onto a tape, which is replayed in
Python before each step. So the graph is fed the very values that PyTorch would be given.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.watch.stand_ins import COMPARISONS, StandIn, is_formatted_for_a_message
from ort_trainer._torch.watch.values import is_number

SIZES = (torch.SymInt, torch.SymFloat)
_LARGEST_EXACT = 2**53  # of the integers that float64 holds

Operation = Callable[[Callable[..., Any], tuple[Any, ...]], Any]


class Tape:
    def __init__(self, values: Sequence[Any], fed: Tensor) -> None:
        """`fed` is the graph's input, a vector of float64."""
        self.values = list(values)  # the varying numbers, then the result of each operation
        self.with_sizes: Operation | None = None  # computes in the graph what also depends on the batch's shape
        self._fed, self._count = fed.numpy(), len(values)
        self._operations: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._required: list[tuple[int, Any]] = []
        self._fed_indices: dict[int, int] = {}  # positions in `fed`
        self._outputs: list[tuple[int, Opaque]] = []
        self._followed: list[Any] | None = None

    def record(self, function: Callable[..., Any], *operands: Any) -> "LiveNumber":
        self.values.append(function(*self.resolve(operands, self.values)))
        self._operations.append((function, operands))
        return LiveNumber(self, len(self.values) - 1)

    def require(self, number: "LiveNumber") -> Any:
        """Its value, for which alone the graph is then right."""
        self._required.append((number.index, number.value))
        return number.value

    def feed(self, number: "LiveNumber") -> int:
        """Its position in the graph's input."""
        if not isinstance(number.value, float | np.floating):
            bool(abs(number) <= _LARGEST_EXACT)
        position = self._fed_indices.setdefault(number.index, len(self._fed_indices))
        if position >= len(self._fed):
            raise OverflowError("The forward computes too many numbers from those that vary")
        return position

    def report(self, number: "LiveNumber") -> Opaque:
        """Always holds its latest value."""
        self._outputs.append((number.index, Opaque(number.value)))
        return self._outputs[-1][1]

    def follow_own(self) -> bool:
        """Feeds the graph for the values that it was traced with."""
        return self.follow(self.values[: self._count])

    def follow(self, numbers: list[Any]) -> bool:
        """Feeds the graph for these values of the varying numbers. Returns False if it is not right for them."""
        if self._followed is not None and all(map(operator.is_, numbers, self._followed)):
            return True
        if not all(map(is_number, numbers)):
            return False
        values = list(numbers)
        try:
            for function, operands in self._operations:
                values.append(function(*self.resolve(operands, values)))
            if any(type(values[i]) is not type(value) or values[i] != value for i, value in self._required):
                return False
            self._fed[: len(self._fed_indices)] = [float(values[index]) for index in self._fed_indices]
        except (ArithmeticError, ValueError, TypeError):  # the forward goes another way, or raises the same
            return False
        for index, output in self._outputs:
            output.value = values[index]
        self._followed = numbers
        return True

    @staticmethod
    def resolve(operands: tuple[Any, ...], values: list[Any]) -> list[Any]:
        return [values[operand.index] if type(operand) is LiveNumber else operand for operand in operands]


class LiveNumber(StandIn):
    """It is no `float`, since C code would take the value of one without a word."""

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape, self.index = tape, index

    @property
    def value(self) -> Any:
        return self.tape.values[self.index]

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        tape = self.tape
        others = [operand for operand in operands if type(operand) is not LiveNumber]
        if function is isinstance:
            return tape.require(tape.record(function, *operands))
        if all(is_number(other) or isinstance(other, bool) or other is None for other in others):
            result = tape.record(function, *operands)
            if function in COMPARISONS:
                return bool(result)
            return result if is_number(result.value) else tape.require(result)
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented  # so that the tensor's own operator is asked
        if any(isinstance(other, (*SIZES, StandIn)) for other in others):
            assert tape.with_sizes is not None
            return tape.with_sizes(function, operands)
        if all(map(_is_table, others)) and is_number(function(*tape.resolve(operands, tape.values))):
            return tape.record(function, *(x if type(x) is LiveNumber else copy.copy(x) for x in operands))
        return function(*map(fixed, operands))

    def _as_output(self) -> Opaque:
        return self.tape.report(self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes PyTorch accept it as any argument. The trace's function mode takes it out before this is reached."""
        return function(*map(fixed, args), **{name: fixed(value) for name, value in (kwargs or {}).items()})

    def __bool__(self) -> bool:
        return bool(self.tape.require(self.tape.record(bool, self)))

    def __float__(self) -> float:
        return float(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self.tape.record(int, self)))

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __hash__(self) -> int:
        return hash(fixed(self))

    def __format__(self, specification: str) -> str:
        # An integer may become part of a name. A fraction is only ever printed.
        if isinstance(self.value, float):
            return format(self.value, specification)
        return "..." if is_formatted_for_a_message() else format(fixed(self), specification)

    def __repr__(self) -> str:
        return format(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(fixed(self), name)


def _is_table(value: Any) -> bool:
    """As `numpy.interp` takes them."""
    return isinstance(value, np.ndarray) or (isinstance(value, list | tuple) and all(map(is_number, value)))


def fixed(value: Any) -> Any:
    return value.tape.require(value) if type(value) is LiveNumber else value
