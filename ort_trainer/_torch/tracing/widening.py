"""Rewrites a trace to compute in float32 what the model computes in 16 bits, for which the CPU has few kernels.

The model has been traced with its own types, so it has taken its own branches, and each result's type is known.
`capture/wide_run.py` has PyTorch compute by the same rules, for the check.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from ort_trainer._torch.tracing.trace import Trace
from ort_trainer._torch.tracing.values import HALVES, Call, TensorType, Value, mapped

aten = torch.ops.aten

CONVERT = aten._to_copy.default
_EQUALITIES = (aten.eq.Scalar, aten.ne.Scalar)


def computing_halves(trace: Trace) -> frozenset[torch.dtype]:
    """Returns the 16-bit types to widen. One that is only converted to and back is there to round, and stays."""
    values = [*trace.inputs, *trace.outputs]
    for call in trace.calls:
        if call.target is not CONVERT:
            values += [operand for operand in (*call.operands(), *call.results) if isinstance(operand, Value)]
    return frozenset(value.type.dtype for value in values).intersection(HALVES)


def seeks_rounded_number(operator: Any, args: Any, dtype: torch.dtype) -> bool:
    """Tells whether it looks for a number such as -9999, which a tensor of this type can only hold rounded."""
    is_search = operator in _EQUALITIES and isinstance(args[1], int | float)
    return is_search and _rounded(args[1], dtype) != args[1]


def widened(trace: Trace, halves: Collection[torch.dtype]) -> Trace:
    if not halves:
        return trace
    widening = _Widening(halves)
    inputs = list(map(widening.value, trace.inputs))
    for call in trace.calls:
        widening.add(call)
    return Trace(inputs, widening.calls, list(map(widening.value, trace.outputs)))


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


class _Widening:
    def __init__(self, halves: Collection[torch.dtype]) -> None:
        self.calls: list[Call] = []
        self._halves = halves
        self._values: dict[Value, Value] = {}
        self._types: dict[TensorType, TensorType] = {}

    def value(self, value: Value) -> Value:
        kind = value.type
        if value not in self._values and kind.dtype in self._halves:
            wide = self._types.setdefault(kind, dataclasses.replace(kind, dtype=torch.float32))
            constant = None if value.constant is None else value.constant.float()
            self._values[value] = dataclasses.replace(value, type=wide, constant=constant)
        return self._values.get(value, value)

    def add(self, call: Call) -> None:
        args, kwargs = mapped((Value, torch.dtype), self._argument, (call.args, call.kwargs))
        first = next(iter(call.args), None)
        if isinstance(first, Value) and (half := first.type.dtype) in self._halves:
            if call.target is aten.view.dtype:
                raise NotImplementedError(f"it reads the bits of a {half} tensor, which is float32 in the graph")
            if seeks_rounded_number(call.target, args, half):
                args = [self._round(args[0], first.type, call), _rounded(args[1], half)]
        results = list(map(self.value, call.results))
        if call.target is CONVERT and args[0].type.dtype == results[0].type.dtype:
            self._values[call.results[0]] = args[0]
        else:
            was_bfloat16 = any(result.type.dtype is torch.bfloat16 for result in call.results)
            origin = call.origin._replace(was_bfloat16=was_bfloat16)
            self.calls.append(Call(call.target, args, kwargs, results, origin))

    def _argument(self, argument: Value | torch.dtype) -> Value | torch.dtype:
        if isinstance(argument, Value):
            return self.value(argument)
        return torch.float32 if argument in self._halves else argument

    def _round(self, value: Value, narrow: TensorType, reader: Call) -> Value:
        for kind in (narrow, value.type):
            result = Value(kind)
            self.calls.append(Call(CONVERT, [value], {"dtype": kind.dtype}, [result], reader.origin))
            value = result
        return value
