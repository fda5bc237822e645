"""Records calls on values. It leaves out those that change nothing, and computes those of small constants."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators import markers
from ort_trainer._torch.tracing.halves import has_rounded
from ort_trainer._torch.tracing.inference import Inference
from ort_trainer._torch.tracing.symbols import Symbols
from ort_trainer._torch.tracing.values import (
    SYMBOLIC_NUMBERS,
    Call,
    Number,
    Origin,
    Size,
    TensorType,
    Value,
    leaves,
    mapped,
)

aten = torch.ops.aten

_MAX_FOLDED_ELEMENTS = 8192

# These return their operand's elements as they are, if they return its type.
_RESHAPING = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.expand.default,
    aten.slice.Tensor,
    aten._to_copy.default,
}
_COPYING = {aten.clone.default, aten.alias.default, aten.lift_fresh.default, aten.lift_fresh_copy.default}


class Recorder:
    def __init__(self) -> None:
        self.symbols = Symbols()
        self.inputs: list[Value] = []
        self.calls: list[Call] = []
        self.numbers: dict[Call, Any] = {}  # the symbolic number that each call of `item` has given
        self.origin = Origin("the model", False)  # of the calls that come next
        self.leaves: dict[Value, Value] = {}  # each that the forward has made require a gradient, with its original
        self._inference = Inference(self.symbols)
        self._stopped: dict[Value, Value] = {}
        self._items: dict[Value, Any] = {}
        self._parts: dict[Value, Sequence[Value]] = {}  # of the complex values that were joined from theirs

    def add_input(self, dtype: torch.dtype, shape: Sequence[Size], is_differentiable: bool) -> Value:
        self.inputs.append(Value(self._inference.type_of(dtype, shape), is_differentiable, is_input=True))
        self.inputs[-1].is_leaf = True
        return self.inputs[-1]

    def constant(self, tensor: Tensor) -> Value:
        return Value(self._inference.type_of(tensor.dtype, tensor.shape), constant=tensor.resolve_conj().resolve_neg())

    def folded(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the results of a call that only copies or is the same in every run, or else NotImplemented."""
        if operator in _COPYING:
            return args[0]
        if operator is markers.parts and args[0] in self._parts:
            return self._parts[args[0]]
        for operand in leaves((args, *kwargs.values())):
            if isinstance(operand, SYMBOLIC_NUMBERS) or (
                isinstance(operand, Value) and not _is_small(operand.constant)
            ):
                return NotImplemented
        if operator.namespace == markers.NAMESPACE or torch.Tag.nondeterministic_seeded in operator.tags:
            return NotImplemented
        args, kwargs = mapped(Value, lambda value: value.constant, (args, kwargs))
        if operator is aten.view.default:  # which always works on a traced tensor
            operator = aten.reshape.default
        results = operator(*args, **kwargs)
        if not all(_is_small(result) for result in leaves(results) if isinstance(result, Tensor)):
            return NotImplemented
        if "empty" in operator.name():  # or the trace would differ from run to run
            results = torch.zeros_like(results)
        elif has_rounded(operator, args, kwargs, results):  # which the graph will not
            return NotImplemented
        return mapped(Tensor, self.constant, results)

    def record(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], is_differentiable: bool) -> Any:
        """Returns a value, or a list of them."""
        types = self._inference.results(operator, args, kwargs)
        if operator in _RESHAPING and types is args[0].type:
            return args[0]
        if operator is aten.copy.default and isinstance(args[1], Value) and args[1].type is types:
            return args[1]
        if "device" in kwargs and isinstance(types, TensorType):  # a translation does not know the default dtype
            kwargs = kwargs | {"dtype": types.dtype}

        def new_value(kind: TensorType) -> Value:
            return Value(kind, is_differentiable and (kind.dtype.is_floating_point or kind.dtype.is_complex))

        results = mapped(TensorType, new_value, types)
        self.calls.append(Call(operator, args, kwargs, list(leaves(results)), self.origin))
        if operator is markers.join:
            self._parts[results] = args
        return results

    def without_gradient(self, value: Value) -> Value:
        if not value.is_differentiable:
            return value
        if value not in self._stopped:
            self._stopped[value] = self.record(markers.stop, [value], {}, False)
        return self._stopped[value]

    def new_leaf(self, value: Value) -> Value:
        site = sum(call.target is markers.leaf for call in self.calls)
        leaf: Value = self.record(markers.leaf, [value, site], {}, True)
        leaf.is_leaf = True
        self.leaves[leaf] = value
        return leaf

    def upstream(self, results: Iterable[Value], only: Callable[[Value], bool]) -> set[Value]:
        """Returns the results and all that they are computed from, by way of values that pass the test."""
        found = set(filter(only, results))
        for call in reversed(self.calls):
            if not found.isdisjoint(call.results):
                found.update(operand for operand in call.operands() if isinstance(operand, Value) and only(operand))
        return found

    def number_in(self, value: Value) -> Any:
        """Returns the only element as a symbolic number."""
        if value not in self._items:
            self._items[value] = self._new_number(value)
        return self._items[value]

    def _new_number(self, value: Value) -> Any:
        compat.assume(math.prod(value.type.shape) == 1, lambda: "only a tensor of one element has an item")
        dtype = value.type.dtype
        if dtype.is_complex:
            raise NotImplementedError("it reads a complex number into Python. Read its real and imaginary parts")
        if dtype == torch.bool:
            number: Any = self.symbols.create_unbacked_symbool()
        elif dtype.is_floating_point:
            number, dtype = self.symbols.create_unbacked_symfloat(), torch.float64
        else:
            number = self.symbols.create_unbacked_symint()
        operand = self.without_gradient(value)
        self.numbers[self.record_number("item", [operand], dtype if dtype.is_floating_point else torch.int64)] = number
        return number

    def record_number(self, function: str, args: Sequence[Any], dtype: torch.dtype) -> Call:
        """Records a function that gives a Python number."""
        self.calls.append(Call(function, args, {}, [Number(self._inference.type_of(dtype, ()))], self.origin))
        return self.calls[-1]

    def start_over(self) -> None:
        """Begins a new list of calls, on the same inputs and sizes."""
        self.calls = []
        self._stopped.clear()
        self._items.clear()


def _is_small(constant: Tensor | None) -> bool:
    return constant is not None and constant.numel() <= _MAX_FOLDED_ELEMENTS
