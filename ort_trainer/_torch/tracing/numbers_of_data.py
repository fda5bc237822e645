"""Lets a number that a trace has taken out of a tensor do in Python what the real number does."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ort_trainer._torch.tracing.askers import LIBRARY_FOLDERS
from ort_trainer._torch.tracing.symbols import example_of
from ort_trainer._torch.tracing.tensor import TracedTensor
from ort_trainer._torch.watch.proxies import is_formatted_for_a_message

# SymPy takes every number for a finite one, and so would answer the plain questions itself.
_LARGEST = sys.float_info.max
_MATH: dict[str, Callable[[Any], Any]] = {
    "isfinite": lambda x: bool(x <= _LARGEST and x >= -_LARGEST),
    "isinf": lambda x: bool(x > _LARGEST or x < -_LARGEST),
    "isnan": lambda x: not (x <= _LARGEST or x > 0),
    "sqrt": lambda x: x.__sym_sqrt__(),
    "sin": lambda x: x.__sym_sin__(),
    "cos": lambda x: x.__sym_cos__(),
    "tanh": lambda x: x.__sym_tanh__(),
    "exp": lambda x: math.e**x,
    "log": lambda x: x.__sym_log2__() * math.log(2),
}


@contextlib.contextmanager
def numbers_of_data() -> Iterator[None]:
    """A whole number that becomes a key or a name is asked for its value. In a message, it stays unknown."""
    of_math: dict[str, Any] = {name: _of_number(getattr(math, name), symbolic) for name, symbolic in _MATH.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(math, **of_math))
        stack.enter_context(_for_the_model(torch.SymFloat, "__format__", lambda *_: "..."))
        stack.enter_context(_for_the_model(torch.SymFloat, "__pow__", _power))
        for kind, value_of in ((torch.SymInt, int), (torch.SymBool, bool)):
            stack.enter_context(_for_the_model(kind, "__hash__", functools.partial(_hash, value_of)))
            for method in ("__format__", "__str__"):
                stack.enter_context(_for_the_model(kind, method, functools.partial(_text, value_of)))
        yield


def _of_number(original: Callable[..., Any], symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(x: Any, *rest: Any) -> Any:
        x = x.item() if isinstance(x, TracedTensor) else x
        is_data = isinstance(x, torch.SymInt | torch.SymFloat) and example_of(x) is None
        return symbolic(torch.sym_float(x)) if is_data and not rest else original(x, *rest)

    return function


def _for_the_model(kind: type, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Replaces a method for numbers of data, where the user's own code calls it."""
    original = getattr(kind, name)

    def method(number: Any, *args: Any) -> Any:
        is_users = not sys._getframe(1).f_code.co_filename.startswith(LIBRARY_FOLDERS)
        return (replacement if is_users and example_of(number) is None else original)(number, *args)

    return mock.patch.object(kind, name, method)


def _power(base: Any, exponent: Any) -> Any:
    """PyTorch would take the base for positive from here on, and answer later questions so."""
    is_number = isinstance(exponent, int | float | torch.SymInt | torch.SymFloat)
    return base.__float_pow__(torch.sym_float(exponent)) if is_number else NotImplemented


def _hash(value_of: Callable[[Any], int], number: Any) -> int:
    return hash(value_of(number))


def _text(value_of: Callable[[Any], int], number: Any, specification: str = "") -> str:
    return "..." if is_formatted_for_a_message() else format(value_of(number), specification)
