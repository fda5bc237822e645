"""A stretch of a graph as a module, which is what gets captured and checked. It always runs on the CPU."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._torch import compat
from ort_trainer._torch.backend.graph import Method, Operation, tensors_among
from ort_trainer._torch.backend.roles import CONVERSIONS
from ort_trainer._torch.backend.stretches import Stretch
from ort_trainer._torch.backend.values import TensorValue, Value, inverse
from ort_trainer._torch.tracing.symbols import example_of, expression_of
from ort_trainer._torch.tracing.values import HALVES

_CPU = torch.device("cpu")
_MAX_FIXED_SIZES = 4


def kind_of(operation: Operation) -> Hashable:
    """Returns a key for the operations that are likely to fail if this one does, such as its twins in other layers."""

    def describe(value: Value) -> Hashable:
        if not isinstance(value, TensorValue):
            return None
        return value.dtype, len(value.sizes or ()), value.requires_grad

    return operation.signature(describe)


@dataclasses.dataclass
class _Fixings:
    """The sizes for which an operator has kept a graph from being general. A build would undo a module's own set."""

    sizes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)


class Operator(nn.Module):
    """Runs the operations of one kind. A build's errors name the running module, and so tell which kind is at fault."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.label = f"module {name!r} ({type(self).__name__})"
        self._fixings = _Fixings()

    def forward(self, operation: Operation, values: dict[Value, Any], free_sizes: Sequence[torch.SymInt]) -> None:
        """`free_sizes` are those of the piece's inputs that are symbols, which they are only in a trace."""
        before = _count_symbols(free_sizes)
        try:
            operation.run(values)
        except Exception:  # the next attempt has fewer free sizes
            self._note_fixing(free_sizes)
            raise
        if _count_symbols(free_sizes) < before:
            self._note_fixing(free_sizes)

    def _note_fixing(self, free_sizes: Sequence[torch.SymInt]) -> None:
        if free_sizes:
            self._fixings.sizes.add(tuple(map(example_of, free_sizes)))
        if len(self._fixings.sizes) > _MAX_FIXED_SIZES:
            raise UnsupportedModelError(f"{self.label}: it needs another build for each new size")


class Piece(nn.Module):
    """Its tensors come and go with their axes in the order of their memory, which makes them contiguous.

    It takes an integer as a vector of that length, so that it is a size like any other, or else as it is.
    """

    def __init__(self, stretch: Stretch, is_grad_enabled: bool, widens: bool) -> None:
        """If it `widens`, it computes in float32 what the graph has in 16 bits under autocast."""
        super().__init__()
        self._stretch = stretch
        self._is_grad_enabled = is_grad_enabled
        self._kinds: dict[Hashable, Operator] = {}
        self._calls = [(self._operator_for(one), _adapted(one, widens)) for one in stretch.inside]

    def bfloat16_weight_size(self) -> int:
        """Returns the most elements that a bfloat16 parameter among its inputs has."""
        weights = [x for x in tensors_among(self._stretch.inputs) if x.is_parameter and x.dtype is torch.bfloat16]
        return max((math.prod(size for size in x.sizes or () if isinstance(size, int)) for x in weights), default=0)

    def kinds_named_in(self, message: str) -> dict[Hashable, str]:
        """Returns the kinds that the error of a build names, each with what it says of that one."""
        found = {}
        for kind, module in self._kinds.items():
            _, label, rest = message.partition(module.label)
            if label:
                found[kind] = rest.partition("\n")[0].partition(": ")[2]
        return found

    def forward(self, *given: Any) -> tuple[Any, ...]:
        stretch = self._stretch
        values = {value: _received(value, one) for value, one in zip(stretch.inputs, given, strict=True)}
        values |= {size: values[tensor].shape[axis] for size, (tensor, axis) in stretch.sizes.items()}
        free_sizes = [
            size for x in given if isinstance(x, Tensor) for size in x.shape if isinstance(size, torch.SymInt)
        ]
        with torch.set_grad_enabled(self._is_grad_enabled):
            for operator, operation in self._calls:
                operator(operation, values, free_sizes)
        return tuple(in_memory_order(value, values[value]) for value in stretch.outputs)

    def _operator_for(self, operation: Operation) -> Operator:
        kind = kind_of(operation)
        if kind not in self._kinds:
            name = f"{operation.name.replace('.', '_')}#{len(self._kinds)}"
            self._kinds[kind] = Operator(name)
            self.add_module(name, self._kinds[kind])
        return self._kinds[kind]


def in_memory_order(value: Value, actual: Any) -> Any:
    return actual.permute(value.order) if isinstance(value, TensorValue) and value.order else actual


def in_own_order(value: Value, actual: Any) -> Any:
    return actual.permute(inverse(value.order)) if isinstance(value, TensorValue) and value.order else actual


def _count_symbols(sizes: Sequence[torch.SymInt]) -> int:
    return sum(not isinstance(expression_of(size), int) for size in sizes)


def _received(value: Value, given: Any) -> Any:
    is_length = isinstance(given, Tensor) and not isinstance(value, TensorValue)
    return given.shape[0] if is_length else in_own_order(value, given)


def _adapted(operation: Operation, widens: bool) -> Operation:
    """Returns the operation as a build runs it: on the CPU, and if it `widens`, without 16-bit types."""
    moves = operation.name in CONVERSIONS

    def adapt(argument: Any) -> Any:
        if isinstance(argument, torch.device) or (moves and isinstance(argument, str) and argument.startswith("cuda")):
            return _CPU
        return torch.float32 if widens and isinstance(argument, torch.dtype) and argument in HALVES else argument

    args, kwargs = fx.node.map_aggregate((operation.args, operation.kwargs), adapt)
    kwargs = dict(kwargs) | ({"device": _CPU} if "device" in kwargs else {})
    function: Any = Tensor.detach if operation.function is compat.data_of else operation.function
    if function == Method("cuda"):
        function, args, kwargs = Method("cpu"), args[:1], {}
    types = [value.dtype for value in tensors_among(operation.operands[:1] + operation.results)]
    if widens and moves and len(set(types)) == 2 and not set(types).isdisjoint(HALVES):
        function, args, kwargs = _converted, (args[0], types[1]), {}
    elif widens and operation.name in ("half", "bfloat16"):
        function = Method("float")
    return dataclasses.replace(operation, function=function, args=args, kwargs=kwargs)


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds as the conversion does, and like it returns a copy."""
    return x.to(dtype).float() if dtype in HALVES else x.to(dtype, copy=True)
