"""Takes apart the calls that a dispatch mode sees. A forward makes thousands, so this does without pytrees."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.compat import HigherOrderOperator, schema_of
from ort_trainer._torch.operators.randomness import IN_PLACE_SAMPLERS, SAMPLERS, is_random

_BATCH_NORM = torch.ops.aten.native_batch_norm.default


class Operator:
    """What all calls of an operator have in common."""

    def __init__(self, func: Any) -> None:
        self.func = func
        self.name: str = func.name()
        self.is_higher_order = isinstance(func, HigherOrderOperator)
        self.reads_values = not self.name.startswith("aten::new_") and not self.name.endswith("_like")
        is_pinned = func in SAMPLERS or func in IN_PLACE_SAMPLERS
        self.is_unknown_sampler = not self.is_higher_order and is_random(func) and not is_pinned
        writes_nothing = self.is_higher_order or func is torch.ops.aten.detach_.default
        arguments = [] if writes_nothing else schema_of(func).arguments
        # The position and the name of each argument that it writes to.
        self.writes = [(index, a.name) for index, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]


_operators: dict[int, Operator] = {}  # by id, since an operator's own hash runs in Python


class OperatorCall:
    __slots__ = ("args", "kwargs", "leaves", "operands", "operator", "results", "written")

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator = _operators.get(id(func)) or _operators.setdefault(id(func), Operator(func))
        self.args = args
        self.kwargs = kwargs
        self.leaves = _leaves((*args, *kwargs.values()))
        self.operands = _strided(self.leaves)
        self.results: list[Tensor] = []  # once it has run
        self.written: list[Tensor] = []
        if operator.writes:
            given = (args[index] if index < len(args) else kwargs.get(name) for index, name in operator.writes)
            self.written = _strided(_leaves(given))
        elif func is _BATCH_NORM and args[5]:  # its schema hides the writes to the running statistics
            self.written = _strided(args[3:5])


def tensors_among(result: Any) -> list[Tensor]:
    """Returns the strided tensors that an operator has returned."""
    return _strided(_leaves(result) if isinstance(result, list | tuple) else (result,))


def _leaves(values: Iterable[Any]) -> list[Any]:
    """Flattens one level, which is all that a schema allows."""
    leaves: list[Any] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            leaves += value
        else:
            leaves.append(value)
    return leaves


def _strided(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.layout is torch.strided]
