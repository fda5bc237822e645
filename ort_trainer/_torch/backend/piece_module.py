"""A stretch of a graph as a module, which is what gets captured and checked. It always runs on the CPU."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx, nn

from ort_trainer._torch import compat
from ort_trainer._torch.backend.graph import Method, Operation, tensors_among
from ort_trainer._torch.backend.roles import CONVERSIONS
from ort_trainer._torch.backend.stretches import Stretch
from ort_trainer._torch.backend.values import HALVES, TensorValue, Value, inverse

_CPU = torch.device("cpu")


def kind_of(operation: Operation) -> Hashable:
    """Returns a key for the operations that are likely to fail if this one does, such as its twins in other layers."""

    def describe(value: Value) -> Hashable:
        if not isinstance(value, TensorValue):
            return None
        return value.dtype, len(value.sizes or ()), value.requires_grad

    return operation.signature(describe)


class Operator(nn.Module):
    """Runs the operations of one kind. A build's errors name the running module, and so tell which kind is at fault."""

    def forward(self, operation: Operation, values: dict[Value, Any]) -> None:
        operation.run(values)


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

    def kinds_named_in(self, message: str) -> dict[Hashable, str]:
        """Returns the kinds that the error of a build names, each with what it says of that one."""
        names = {module: name for name, module in self.named_children()}
        found = {}
        for kind, module in self._kinds.items():
            _, label, rest = message.partition(f"module {names[module]!r} ({Operator.__name__})")
            if label:
                found[kind] = rest.partition("\n")[0].partition(": ")[2]
        return found

    def forward(self, *given: Any) -> tuple[Any, ...]:
        stretch = self._stretch
        values = {value: _received(value, one) for value, one in zip(stretch.inputs, given, strict=True)}
        values |= {size: values[tensor].shape[axis] for size, (tensor, axis) in stretch.sizes.items()}
        with torch.set_grad_enabled(self._is_grad_enabled):
            for operator, operation in self._calls:
                operator(operation, values)
        return tuple(in_memory_order(value, values[value]) for value in stretch.outputs)

    def _operator_for(self, operation: Operation) -> Operator:
        kind = kind_of(operation)
        if kind not in self._kinds:
            self._kinds[kind] = Operator()
            self.add_module(f"{operation.name.replace('.', '_')}#{len(self._kinds)}", self._kinds[kind])
        return self._kinds[kind]


def in_memory_order(value: Value, actual: Any) -> Any:
    return actual.permute(value.order) if isinstance(value, TensorValue) and value.order else actual


def in_own_order(value: Value, actual: Any) -> Any:
    return actual.permute(inverse(value.order)) if isinstance(value, TensorValue) and value.order else actual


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
