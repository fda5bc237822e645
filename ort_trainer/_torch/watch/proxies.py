"""Proxies: objects that take a value's place for one run of the forward, and see all that is done with it."""

import builtins
import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from ort_trainer._torch.watch.libraries import is_library, is_pytorch
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.walk import Walk

COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_UNARY = (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc)
_LOGGING_CALLS = frozenset({"print", "debug", "info", "warning", "warn"})
_FORGIVING_LOOKUPS = frozenset({"getattr", "hasattr", "get"})


class Proxy:
    """Sends every operator to `_apply`. The underscores keep its own names apart from those of the value."""

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Returns the result of `function(*operands)`. This proxy is one of the operands."""
        raise NotImplementedError

    def _as_output(self) -> Any:
        """Returns what a step should return for it, if the model returns it."""
        raise NotImplementedError

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self._apply(function, operands) if method == "__call__" and not options else NotImplemented

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return NotImplemented if options else self._apply(function, operands)


def _define_operator(name: str, function: Any, *, reflected: bool = False) -> None:
    def method(self: Proxy, *others: Any) -> Any:
        return self._apply(function, (*others, self) if reflected else (self, *others))

    setattr(Proxy, f"__{name}__", method)


for _name in _ARITHMETIC:
    _define_operator(_name, getattr(operator, f"__{_name}__"))
    _define_operator(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
for _function in (*_UNARY, *COMPARISONS):
    _define_operator(_function.__name__, _function)


def is_formatted_for_a_message() -> bool:
    """Tells whether the function that formats a proxy prints or logs, and would not overlook a wrong name."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library(frame.f_globals):
        frame = frame.f_back
    names = frame.f_code.co_names
    return not _LOGGING_CALLS.isdisjoint(names) and _FORGIVING_LOOKUPS.isdisjoint(names)


def _accepting_proxies(function: Callable[..., Any], *, is_builtin: bool = False) -> Callable[..., Any]:
    """Wraps a function so that a proxy among its arguments handles the call."""

    def call(*operands: Any, **options: Any) -> Any:
        proxy = next((operand for operand in operands if isinstance(operand, Proxy)), None)
        if proxy is not None and not options:
            return proxy._apply(function, operands)
        # A builtin is looked up late, since the trace puts in its own `min` and `max` for sizes.
        current = getattr(builtins, function.__name__) if is_builtin else function
        return current(*operands, **options)

    return call


def _is_data(value: Any) -> bool:
    """Tells whether it is a tensor, or a number that a trace has taken out of one."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.hint is None if is_symbolic else isinstance(value, torch.Tensor)


class _NumberType(type):
    """Wraps `float` or `int`, which are called, but also appear in `isinstance` and in comparisons of types."""

    def __call__(cls, *operands: Any, **options: Any) -> Any:
        if len(operands) == 1 and not options and _is_data(number := operands[0]):  # which a trace can follow
            number = number.item() if isinstance(number, torch.Tensor) else number
            number = torch.sym_ite(number, 1, 0) if isinstance(number, torch.SymBool) else number
            return torch.sym_float(number) if cls.__base__ is float else torch.sym_int(number)
        return _accepting_proxies(cls.__base__)(*operands, **options)  # type: ignore[arg-type]

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__base__)  # type: ignore[arg-type]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _length(sized: Any) -> Any:
    """Leaves the number of rows of a selection such as `x[mask]` a symbol."""
    is_selection = isinstance(sized, torch.Tensor) and sized.dim() and _is_data(sized.shape[0])
    return sized.shape[0] if is_selection else _accepting_proxies(len, is_builtin=True)(sized)


_BUILTINS: dict[str, Any] = {
    "min": _accepting_proxies(min, is_builtin=True),
    "max": _accepting_proxies(max, is_builtin=True),
    "len": _length,
    "isinstance": _accepting_proxies(isinstance, is_builtin=True),
    "float": _NumberType("float", (float,), {}),
    "int": _NumberType("int", (int,), {}),
}


def _is_of_math(value: Any) -> bool:
    """Tells whether it is a function of `math`, or what the trace has put in the place of one."""
    return isinstance(value, BuiltinFunctionType | FunctionType) and value.__module__ == "math"


@contextlib.contextmanager
def functions_accepting_proxies(walk: Walk, reads: Reads) -> Iterator[None]:
    """Lets proxies pass through `float`, `min`, `math.exp` and their like, which would insist on a real value."""
    with contextlib.ExitStack() as stack:
        for used in reads.globals.values():
            if not is_pytorch(used.namespace):
                for name in (used.called & _BUILTINS.keys()) - used.namespace.keys():
                    used.namespace[name] = _BUILTINS[name]
                    stack.callback(used.namespace.pop, name, None)
        for place in list(walk.places.values()):
            if _is_of_math(place.value) and isinstance(place.holder, dict):
                place.write(_accepting_proxies(place.value))
                stack.callback(place.write, place.value)
        yield
