"""Objects that take a value's place for one run of the forward, and hear of all that is done with it."""

import builtins
import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

import torch

from ort_trainer._torch.watch.libraries import is_library, is_pytorch
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.walk import Walk

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_UNARY = {"neg": operator.neg, "pos": operator.pos, "abs": abs, "round": round}
_ROUNDINGS = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
_MESSAGES = frozenset({"print", "debug", "info", "warning", "warn"})
_FORGIVING_LOOKUPS = frozenset({"getattr", "hasattr", "get"})


class StandIn:
    """Sends every operator to `_apply`."""

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """The result of `function(*operands)`, among which this is."""
        raise NotImplementedError

    def _as_output(self) -> Any:
        """What a step should return for it, if the model returns it."""
        raise NotImplementedError

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self._apply(function, operands) if method == "__call__" and not options else NotImplemented

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return NotImplemented if options else self._apply(function, operands)


def is_formatted_for_a_message() -> bool:
    """Whether the function that is formatting a stand-in prints or logs, and could not miss a wrong name either."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library(frame.f_globals):
        frame = frame.f_back
    names = frame.f_code.co_names
    return not _MESSAGES.isdisjoint(names) and _FORGIVING_LOOKUPS.isdisjoint(names)


def _define(name: str, function: Callable[..., Any], *, reflected: bool = False) -> None:
    def method(self: StandIn, *others: Any) -> Any:
        return self._apply(function, (*others, self) if reflected else (self, *others))

    setattr(StandIn, f"__{name}__", method)


for _name in ARITHMETIC:
    _define(_name, getattr(operator, f"__{_name}__"))
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
for _name, _function in {**_UNARY, **_ROUNDINGS, **{function.__name__: function for function in COMPARISONS}}.items():
    _define(_name, _function)  # type: ignore[arg-type]


def _shadow(function: Callable[..., Any], look_up: Callable[[], Any] | None = None) -> Callable[..., Any]:
    def call(*operands: Any, **options: Any) -> Any:
        stand_in = next((operand for operand in operands if isinstance(operand, StandIn)), None)
        if stand_in is None or options:
            return (look_up() if look_up else function)(*operands, **options)
        return stand_in._apply(function, operands)

    return call


class _ShadowType(type):
    """`float` and `int` are called, but also stand in `isinstance` and in comparisons of types."""

    def __call__(cls, *operands: Any, **options: Any) -> Any:
        if cls.__base__ is float and len(operands) == 1 and isinstance(operands[0], torch.Tensor):
            return torch.sym_float(operands[0].item())  # which a trace can follow
        return _shadow(cls.__base__)(*operands, **options)  # type: ignore[arg-type]

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__base__)  # type: ignore[arg-type]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


_SHADOWS: dict[str, Any] = {
    # The export has its own `min` and `max` for sizes, so these are looked up late.
    **{
        name: _shadow(getattr(builtins, name), lambda name=name: getattr(builtins, name))  # type: ignore[misc]
        for name in ("min", "max", "len", "isinstance")
    },
    "float": _ShadowType("float", (float,), {}),
    "int": _ShadowType("int", (int,), {}),
}


@contextlib.contextmanager
def shadowed_functions(walk: Walk, reads: Reads) -> Iterator[None]:
    """Lets stand-ins pass through `float`, `min`, `math.exp` and their like, which would insist on a real value."""
    with contextlib.ExitStack() as stack:
        for used in reads.globals.values():
            if not is_pytorch(used.namespace):
                for name in (used.called & _SHADOWS.keys()) - used.namespace.keys():
                    used.namespace[name] = _SHADOWS[name]
                    stack.callback(used.namespace.pop, name, None)
        for place in list(walk.places.values()):
            if (
                isinstance(place.value, BuiltinFunctionType)
                and place.value.__self__ is math
                and isinstance(place.holder, dict)
            ):
                place.write(_shadow(place.value))
                stack.callback(place.write, place.value)
        yield
