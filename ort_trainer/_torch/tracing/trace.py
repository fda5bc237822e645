"""Finishes a recording: the graph computes the sizes that it needs, and has only the calls that it needs."""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from ort_trainer._torch import compat
from ort_trainer._torch.tracing.guards import function_name
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.symbols import example_of, expression_of, is_same
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, Call, Number, Origin, TensorType, Value, as_key, mapped

_NUMBER_TYPES = {dtype: TensorType(dtype, (), ()) for dtype in (torch.bool, torch.int64, torch.float64)}


@dataclass
class Trace:
    """Its calls have values and plain data for arguments."""

    inputs: Sequence[Value]
    calls: Sequence[Call]
    outputs: Sequence[Value]

    @functools.cached_property
    def dims(self) -> dict[TensorType, tuple[int | str, ...]]:
        """Gives each type's shape, with names for its symbolic sizes."""
        name = functools.cache(lambda size: size if isinstance(size, int) else str(size))
        types = dict.fromkeys(value.type for value in self.values())
        return {kind: tuple(name(expression_of(size)) for size in kind.shape) for kind in types}

    def values(self) -> list[Value]:
        """Returns the inputs, the constants and the results, some of them more than once."""
        operands = [operand for call in self.calls for operand in call.operands() if isinstance(operand, Value)]
        return [*self.inputs, *operands, *(result for call in self.calls for result in call.results), *self.outputs]

    def digest(self) -> str:
        """Returns a hash that two traces share only if they translate to the same graph."""
        hashed = hashlib.sha256()
        numbers: dict[Value, int] = {}

        def number(value: Any) -> Hashable:
            if not isinstance(value, Value):
                return repr(value)
            if value not in numbers:
                numbers[value] = len(numbers)
                hashed.update(repr((value.type.dtype, self.dims[value.type])).encode())
                if value.constant is not None:
                    hashed.update(b"=" + contents_of(value.constant))
            return f"%{numbers[value]}"

        calls = [(str(call.target), call.args, call.kwargs, call.results, call.origin) for call in self.calls]
        hashed.update(repr(as_key((self.inputs, calls, self.outputs), number)).encode())
        return hashed.hexdigest()


def contents_of(constant: torch.Tensor) -> bytes:
    elements = constant.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return elements.view(-1).view(torch.uint8).numpy().tobytes()


def finish(recorder: Recorder, outputs: Sequence[Value]) -> Trace:
    numbers = _Numbers(recorder.inputs)
    for recorded in recorder.calls:
        for call in _checking_its_length(recorder, recorded):
            numbers.add(call, recorder.numbers.get(call))
    needed = set(outputs)
    calls = []
    for call in reversed(numbers.calls):
        if not needed.isdisjoint(call.results):
            needed.update(operand for operand in call.operands() if isinstance(operand, Value))
            calls.append(call)
    return Trace(recorder.inputs, calls[::-1], outputs)


def _checking_its_length(recorder: Recorder, call: Call) -> list[Call]:
    """Follows a slice such as `x[:n]` with a view that fails, if later calls have only assumed it to be all of `x`.

    With the same type as `x`, the slice would be removed as one that changes nothing.
    """
    if call.target is not torch.ops.aten.slice.Tensor:
        return [call]
    source, kind = call.args[0], call.results[0].type
    if all(example_of(bound) is not None for bound in call.args[2:4] if bound is not None):
        return [call]
    if not all(map(is_same, source.type.shape, kind.shape)):
        return [call]
    shape = list(kind.shape)
    shape[call.args[1]] = recorder.symbols.create_unbacked_symint()
    sliced = Value(replace(kind, shape=tuple(shape)), call.results[0].is_differentiable)
    view = Call(torch.ops.aten.view.default, [sliced, list(source.type.shape)], {}, call.results, call.origin)
    return [replace(call, results=[sliced]), view]


class _Numbers:
    """Copies calls, and puts calls that compute their symbolic arguments before them."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.calls: list[Call] = []
        self._origin = Origin("the model", False)
        self._computed: dict[sympy.Basic, Number] = {}
        self._sources: dict[sympy.Basic, tuple[Value, int]] = {}  # the first tensor and axis of each size
        self._seen_types: set[TensorType] = set()
        for value in inputs:
            self._note_sizes(value)

    def add(self, call: Call, item: Any) -> None:
        """`item` is the symbolic number that the call has given, if any."""
        self._origin = call.origin
        args, kwargs = mapped((*SYMBOLIC_NUMBERS, sympy.Basic), self._argument, (call.args, call.kwargs))
        self.calls.append(Call(call.target, args, kwargs, call.results, call.origin))
        for value in call.results:
            self._note_sizes(value)
        for symbol in () if item is None else item.node.expr.free_symbols | compat.first_expression(item).free_symbols:
            if symbol not in self._sources and isinstance(result := call.results[0], Number):
                self._computed.setdefault(symbol, result)

    def _note_sizes(self, value: Value) -> None:
        if value.type not in self._seen_types:
            self._seen_types.add(value.type)
            for axis, size in enumerate(value.type.shape):
                self._sources.setdefault(expression_of(size), (value, axis))
                if not isinstance(size, int):  # a question has the symbols of its own time
                    self._sources.setdefault(compat.first_expression(size), (value, axis))

    def _argument(self, number: Any) -> Any:
        computed = self._compute(number if isinstance(number, sympy.Basic) else number.node.expr)
        return float(computed) if isinstance(number, torch.SymFloat) and isinstance(computed, int) else computed

    def _compute(self, expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
            return bool(expression)
        if expression not in self._computed:
            is_condition = expression.is_Relational or expression.is_Boolean
            dtype = torch.bool if is_condition else torch.int64 if expression.is_integer else torch.float64
            result = Number(_NUMBER_TYPES[dtype])
            self.calls.append(Call(*self._call_for(expression), {}, [result], self._origin))
            self._computed[expression] = result
        return self._computed[expression]

    def _call_for(self, expression: Any) -> tuple[str, Sequence[Any]]:
        if expression.is_Symbol:
            return "size", self._sources[expression]
        if isinstance(expression, sympy.Piecewise):
            (value, condition), *rest = expression.args
            return "where", [self._compute(part) for part in (condition, value, sympy.Piecewise(*rest))]
        return function_name(expression), [self._compute(part) for part in expression.args]
