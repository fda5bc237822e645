"""Works out the types of a call's results, once for all the calls that are alike."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators import markers
from ort_trainer._torch.tracing import shapes
from ort_trainer._torch.tracing.symbols import Symbols, example_of, expression_of
from ort_trainer._torch.tracing.values import SYMBOLIC_NUMBERS, Size, TensorType, Value, as_key, leaves, mapped

aten = torch.ops.aten

_STAND_INS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


class Inference:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._types: dict[Hashable, TensorType] = {}
        self._results: dict[Hashable, Any] = {}
        self._masks: dict[Value, Tensor] = {}

    def type_of(self, dtype: torch.dtype, shape: Sequence[Size]) -> TensorType:
        expressions = tuple(map(expression_of, shape))
        if (dtype, expressions) not in self._types:
            sizes = tuple(known if isinstance(known, int) else size for size, known in zip(shape, expressions))  # noqa: B905
            strides = tuple(shapes.product(sizes[axis + 1 :]) for axis in range(len(sizes)))
            self._types[dtype, expressions] = TensorType(dtype, sizes, strides)
        return self._types[dtype, expressions]

    def results(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the type of a call's result, or a list of them. The arguments hold values in the place of tensors."""
        key = operator, as_key((args, kwargs), _key_of)
        if key in self._results:
            return self._results[key]
        types = self._by_rule(operator, *mapped(Value, lambda value: value.type, (args, kwargs)))
        if types is None:
            types = self._by_pytorch(operator, args, kwargs)
            if any(example_of(size) is None for found in leaves(types) for size in found.shape):
                return types  # another call selects another number of elements
        self._results[key] = types
        return types

    def _by_rule(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator in shapes.RULES:
            if (shape := shapes.RULES[operator](*args, **kwargs)) is None:
                return None
            result = self.type_of(shapes.dtype_of(operator, args, kwargs), shape)
            return [result, args[1], args[1]] if operator is markers.batch_norm else result
        if _is_elementwise(operator):
            return self.type_of(_elementwise_dtype(operator, args, kwargs), shapes.elementwise(*args, **kwargs))
        return None

    def _by_pytorch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._symbols.inferring(), self._fake_mode, compat.enable_python_dispatcher():
            fake_args, fake_kwargs = mapped(Value, self._fake, (args, kwargs))
            results = operator(*fake_args, **fake_kwargs)
        return mapped(Tensor, lambda fake: self.type_of(fake.dtype, fake.shape), results)

    @functools.cached_property
    def _fake_mode(self) -> Any:
        return compat.fake_mode(self._symbols)

    def _fake(self, value: Value) -> Tensor:
        if value in self._masks:
            return self._masks[value]
        fake = torch.empty_strided(value.type.shape, value.type.strides, dtype=value.type.dtype)
        if fake.dtype == torch.bool:  # a fake mask remembers the symbol for its number of true elements
            self._masks[value] = fake
        return fake


def _key_of(operand: Any) -> Any:
    return operand.type if isinstance(operand, Value) else (type(operand), expression_of(operand))


@functools.cache
def _is_elementwise(operator: Any) -> bool:
    schema = compat.schema_of(operator)
    has_one_result = [str(result.type) for result in schema.returns] == ["Tensor"]
    is_pointwise = torch.Tag.pointwise in operator.tags or operator.overloadpacket is aten.where
    return operator.namespace == "aten" and is_pointwise and has_one_result


def _elementwise_dtype(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    """Has PyTorch compute one element."""

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, TensorType):
            return torch.ones([1] * len(operand.shape), dtype=operand.dtype)
        return _STAND_INS[type(operand)]

    args, kwargs = mapped((TensorType, *SYMBOLIC_NUMBERS), stand_in, (args, kwargs))
    dtype: torch.dtype = operator(*args, **kwargs).dtype
    return dtype
