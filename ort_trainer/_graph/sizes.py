"""Expressions in the sizes of a batch, as plain data."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple


class Formula(NamedTuple):
    function: str  # a key of FUNCTIONS
    arguments: tuple["Term", ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


# A string is a symbol: the name of one axis of the batch.
Term = bool | int | float | str | Formula
Sizes = Mapping[str, int]

_MATH = ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh")

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "pow": lambda base, exponent: (Fraction(base) if isinstance(base, int) else base) ** exponent,
    "fraction": Fraction,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": lambda *conditions: all(conditions),
    "or": lambda *conditions: any(conditions),
    "not": operator.not_,
    "where": lambda condition, then, otherwise: then if condition else otherwise,
    "bitwise_and": lambda a, b: int(a) & int(b),
    "bitwise_or": lambda a, b: int(a) | int(b),
    "bitwise_xor": lambda a, b: int(a) ^ int(b),
    **{name: getattr(math, name) for name in _MATH},
}


def evaluate(term: Term, sizes: Sizes) -> Any:
    """Computes a term. Raises ArithmeticError or ValueError where it is not defined for these sizes."""
    if isinstance(term, Formula):
        return FUNCTIONS[term.function](*(evaluate(argument, sizes) for argument in term.arguments))
    return sizes[term] if isinstance(term, str) else term


def parts(term: Term) -> Iterator[Term]:
    """Yields the term and all the terms inside it."""
    yield term
    if isinstance(term, Formula):
        for argument in term.arguments:
            yield from parts(argument)


def symbols(term: Term) -> set[str]:
    return {part for part in parts(term) if isinstance(part, str)}


def from_json(data: Any) -> Term:
    """Restores a term that `json` has written, which turns tuples into lists."""
    if not isinstance(data, list):
        term: Term = data
        return term
    function, arguments = data
    return Formula(function, tuple(map(from_json, arguments)))
