"""Turns a call's arguments into those of its translation, with the casts that PyTorch makes unasked."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from ort_trainer._torch import compat
from ort_trainer._torch.operators.emitting import NO_DTYPE, constant, op
from ort_trainer._torch.tracing.values import Call, Number, Value, leaves, mapped

aten = torch.ops.aten

# Their translations take fractions as float64.
_EXACT_READERS = (aten.scalar_tensor.default, aten.arange.default, aten.arange.start, aten.arange.start_step)
# Translations take a Python number for one of this type.
_ASSUMED_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}
_STAND_INS = {torch.bool: True, torch.int64: 1, torch.float64: 1.0}


def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    found: ir.DataType = compat.onnx_exporter().onnx_dtype(dtype)
    return found


def prepare(call: Call, given: Callable[[Value], ir.Value]) -> tuple[Any, list[Any], dict[str, Any]]:
    """Returns the overload to translate, and its arguments. `given` gives the ONNX value for each operand in turn."""
    if isinstance(call.target, str):
        return call.target, mapped(Value, given, call.args), {}
    target, dtypes = _promotion(call)

    def convert(key: int | str, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [convert(key, item) for item in argument]
        value = given(argument) if isinstance(argument, Value) else argument
        is_bound = target is aten.clamp.Tensor and isinstance(argument, int | float)
        if key in dtypes and (is_bound or _assumed_dtype(argument) != dtypes[key]):
            return _cast(value, argument, dtypes[key])
        if isinstance(argument, Number) and argument.type.dtype.is_floating_point and target not in _EXACT_READERS:
            return _cast(value, argument, dtypes.get(key) or _first_floating_dtype(call))
        return NO_DTYPE if key == "dtype" and argument is None else _plain(value)

    args = [convert(index, argument) for index, argument in enumerate(call.args)]
    return target, args, {name: convert(name, argument) for name, argument in call.kwargs.items()}


def _promotion(call: Call) -> tuple[Any, dict[int | str, torch.dtype]]:
    """Returns the overload that takes the operands once they have their common type, and that type for each."""
    exporter = compat.onnx_exporter()
    rule = exporter.promotion_rule(call.target.overloadpacket)
    if rule is None:
        return call.target, {}
    args, kwargs = mapped(Value, _stand_in, (call.args, call.kwargs))
    promoted = rule.preview_type_promotion(tuple(args), kwargs)
    dtypes = {**promoted.args_dtypes, **promoted.kwargs_dtypes}
    arguments: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
    numbers = [key for key, dtype in dtypes.items() if _is_other_number(arguments[key], dtype)]
    if numbers and call.target is aten.clamp.default:  # no overload takes one bound as a tensor and one as a number
        numbers = [key for key in dtypes if key != 0]
    for key in numbers:
        (kwargs if isinstance(key, str) else args)[key] = torch.empty((), dtype=dtypes[key], device="meta")
    return exporter.overload_for(call.target.overloadpacket, tuple(args), kwargs) if numbers else call.target, dtypes


def _is_other_number(argument: Any, dtype: torch.dtype) -> bool:
    return isinstance(argument, (Number, *_ASSUMED_DTYPES)) and _assumed_dtype(argument) != dtype


def _stand_in(value: Value) -> Any:
    if isinstance(value, Number):
        return _STAND_INS[value.type.dtype]
    return torch.empty([2] * len(value.type.shape), dtype=value.type.dtype, device="meta")


def _assumed_dtype(argument: Any) -> torch.dtype | None:
    if isinstance(argument, Number):
        return _ASSUMED_DTYPES[type(_stand_in(argument))]
    return argument.type.dtype if isinstance(argument, Value) else _ASSUMED_DTYPES.get(type(argument))


def _first_floating_dtype(call: Call) -> torch.dtype:
    tensors = [x for x in leaves((call.results, call.args)) if isinstance(x, Value) and not isinstance(x, Number)]
    return next((x.type.dtype for x in tensors if x.type.dtype.is_floating_point), torch.float64)


def _cast(value: Any, argument: Any, dtype: torch.dtype) -> Any:
    if not isinstance(argument, Value):
        exact = torch.tensor(argument, dtype=torch.float64 if isinstance(argument, float) else None, device="cpu")
        return constant(exact.to(dtype).item(), onnx_dtype(dtype))
    cast = op.Cast(value, to=onnx_dtype(dtype))
    cast.dtype = onnx_dtype(dtype)
    cast.shape = value.shape
    return cast


def _plain(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return onnx_dtype(argument)
    return str(argument) if isinstance(argument, torch.device | torch.memory_format | torch.layout) else argument
