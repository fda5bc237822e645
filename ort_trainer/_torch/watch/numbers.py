"""Numbers that vary between steps, such as a temperature, as inputs of a graph.

The trace sees a `NumberProxy` in the number's place. Python's arithmetic on it goes onto a tape, which is replayed in
Python before each step. So the graph is fed the very values that PyTorch would be given.
"""

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.compat import tree_map_only
from ort_trainer._torch.watch.proxies import COMPARISONS, Proxy, is_formatted_for_a_message
from ort_trainer._torch.watch.values import is_number

SYMBOLIC_SIZES = (torch.SymInt, torch.SymFloat)
_LARGEST_EXACT = 2**53  # of the integers that float64 holds
_WITH_SIZES_IN_GRAPH = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_SYMBOLIC_CASTS: dict[Any, Callable[..., Any]] = {int: torch.sym_int, float: torch.sym_float}


class Tape:
    """The Python arithmetic that leads from the varying numbers to the values that a graph takes."""

    def __init__(self, numbers: Sequence[Any], graph_input: Tensor) -> None:
        self.traced_numbers = list(numbers)
        self.values = list(numbers)  # followed by the result of each operation
        self._graph_input = graph_input.numpy()  # a vector of float64
        self._operations: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._recorded: dict[Hashable, int] = {}  # the index in `values` of each operation's result
        self._fixed: list[tuple[int, Any]] = []
        self._input_positions: dict[int, int] = {}  # by index in `values`
        self._outputs: list[tuple[int, Opaque]] = []
        self._last_replayed: list[Any] | None = None

    def record(self, function: Callable[..., Any], *operands: Any) -> "NumberProxy":
        """An operation on numbers is recorded once, so that several traces of one forward share their inputs."""
        key = (
            function,
            *map(_identity, operands),
        )
        if key not in self._recorded:
            self.values.append(function(*_resolve(operands, self.values)))
            self._operations.append((function, operands))
            self._recorded[key] = len(self.values) - 1
        return NumberProxy(self, self._recorded[key])

    def fix(self, number: "NumberProxy") -> Any:
        """Returns the number's value, for which alone the graph is then right."""
        self._fixed.append((number.index, number.value))
        return number.value

    def as_input(self, number: "NumberProxy") -> int:
        """Returns the number's position in the graph's input."""
        if not isinstance(number.value, float | np.floating):
            bool(abs(number) <= _LARGEST_EXACT)  # ties the graph to the answer
        position = self._input_positions.setdefault(number.index, len(self._input_positions))
        if position >= len(self._graph_input):
            raise OverflowError("The forward computes too many numbers from those that vary")
        return position

    def as_output(self, number: "NumberProxy") -> Opaque:
        """Returns a box that each replay fills with the number's value."""
        box = Opaque(number.value)
        self._outputs.append((number.index, box))
        return box

    def replay(self, numbers: list[Any]) -> bool:
        """Fills the graph's input for these values of the varying numbers. Returns False if it is wrong for them."""
        if self._last_replayed is not None and all(map(operator.is_, numbers, self._last_replayed)):
            return True
        if not all(map(is_number, numbers)):
            return False
        values = list(numbers)
        try:
            for function, operands in self._operations:
                values.append(function(*_resolve(operands, values)))
            if any(type(values[i]) is not type(value) or values[i] != value for i, value in self._fixed):
                return False
            self._graph_input[: len(self._input_positions)] = [float(values[i]) for i in self._input_positions]
        except (ArithmeticError, ValueError, TypeError):  # the forward goes another way, or raises the same
            return False
        for index, box in self._outputs:
            box.value = values[index]
        self._last_replayed = numbers
        return True


class NumberProxy(Proxy):
    """A value on a tape. It is no subclass of `float`, since C code would take the value of one unnoticed."""

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape = tape
        self.index = index

    @property
    def value(self) -> Any:
        return self.tape.values[self.index]

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        tape = self.tape
        others = [operand for operand in operands if type(operand) is not NumberProxy]
        if function is isinstance:
            return tape.fix(tape.record(function, *operands))
        if all(is_number(other) or isinstance(other, bool) or other is None for other in others):
            result = tape.record(function, *operands)
            if function in COMPARISONS:
                return bool(result)
            return result if is_number(result.value) else tape.fix(result)
        if any(isinstance(other, (Tensor, *SYMBOLIC_SIZES, Proxy)) for other in others):
            return _with_tensors_or_sizes(function, operands)
        if all(map(_is_table, others)) and is_number(function(*_resolve(operands, tape.values))):
            return tape.record(function, *(x if type(x) is NumberProxy else copy.copy(x) for x in operands))
        return function(*map(fixed, operands))

    def _as_output(self) -> Opaque:
        return self.tape.as_output(self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes PyTorch accept it as any argument. The trace's function mode takes it out before this is reached."""
        return function(*map(fixed, args), **{name: fixed(value) for name, value in (kwargs or {}).items()})

    def __bool__(self) -> bool:
        return bool(fixed(self.tape.record(bool, self)))

    def __float__(self) -> float:
        return float(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self.tape.record(int, self)))

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __hash__(self) -> int:
        return hash(fixed(self))

    def __format__(self, specification: str) -> str:
        # An integer may become part of a name. A float is only ever printed.
        if isinstance(self.value, float):
            return format(self.value, specification)
        return "..." if is_formatted_for_a_message() else format(fixed(self), specification)

    def __repr__(self) -> str:
        return format(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(fixed(self), name)


class SizeArithmetic(Proxy):
    """An operation on a varying number and a size of the batch. The graph computes it, if a tensor meets it."""

    def __init__(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        self.function = function
        self.operands = operands

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        return _with_tensors_or_sizes(function, operands)

    def _as_output(self) -> Any:
        raise NotImplementedError("the model returns arithmetic on a size and a number that varies")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_fixed(function, args, kwargs or {})

    def __bool__(self) -> bool:
        return bool(fixed(self))

    def __index__(self) -> int:
        return operator.index(fixed(self))


def fixed(value: Any) -> Any:
    """Returns what a proxy of a number stands for, to which the graph is then tied. Returns anything else as it is."""
    if type(value) is SizeArithmetic:
        return value.function(*map(fixed, value.operands))
    return value.tape.fix(value) if type(value) is NumberProxy else value


def call_with_fixed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Proxy, fixed, (args, kwargs))
    return function(*args, **kwargs)


def _with_tensors_or_sizes(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    if any(isinstance(operand, Tensor) for operand in operands):
        return NotImplemented  # so that the tensor's own operator is asked
    if function in _WITH_SIZES_IN_GRAPH:
        return SizeArithmetic(function, operands)
    return _SYMBOLIC_CASTS.get(function, function)(*map(fixed, operands))


def _identity(operand: Any) -> Hashable:
    if type(operand) is NumberProxy:
        return operand.index
    return repr(operand) if is_number(operand) else object()


def _resolve(operands: tuple[Any, ...], values: list[Any]) -> list[Any]:
    return [values[operand.index] if type(operand) is NumberProxy else operand for operand in operands]


def _is_table(value: Any) -> bool:
    """Tells whether it is a sequence of numbers, such as `numpy.interp` takes."""
    return isinstance(value, np.ndarray) or (isinstance(value, list | tuple) and all(map(is_number, value)))
