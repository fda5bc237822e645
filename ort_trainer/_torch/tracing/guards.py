"""Reads from a trace the input shapes for which it is right."""

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

from ort_trainer._graph.guards import ShapeGuards
from ort_trainer._graph.size_checks import is_computable
from ort_trainer._graph.sizes import FUNCTIONS, Formula, Term
from ort_trainer._torch.tracing.symbols import Symbols, example_of
from ort_trainer._torch.tracing.values import TensorType

# The classes of SymPy and PyTorch whose function is not their name in lower case.
_FUNCTION_NAMES = {
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "PythonMod": "mod",
    "CleanDiv": "floordiv",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "TruncToInt": "trunc",
    "TruncToFloat": "trunc",
    "RoundToInt": "round",
    "RoundDecimal": "round",
    "ToFloat": "float",
    "ITE": "where",
    "Identity": "add",
}


class _UnknownFunctionError(Exception):
    """A size is computed with a function that `_graph/sizes.py` lacks."""


def read_guards(symbols: Symbols, batch: Sequence[TensorType], types: Iterable[TensorType]) -> ShapeGuards:
    """Returns the guards of a trace that has taken this batch, and has tensors of these types."""
    shapes = [[_expression(dim) for dim in kind.shape] for kind in batch]
    example = tuple(tuple(map(example_of, kind.shape)) for kind in batch)
    example_sizes = {
        dim: size
        for dims, sizes in zip(shapes, example, strict=True)
        for dim, size in zip(dims, sizes, strict=True)
        if dim.is_Symbol
    }
    branches: list[Term] = []
    precautions: list[Term] = []
    asked = set(map(symbols.replace, symbols.asked_by_model))
    for condition in _conditions(symbols, list(example_sizes)):
        is_branch = condition in asked or (not _concerns_layout(condition) and _is_computable(condition))
        (branches if is_branch else precautions).append(_condition_term(condition, example_sizes))
    dims = dict.fromkeys(_expression(dim) for kind in types for dim in kind.shape)
    known = [dim for dim in dims if not dim.is_Integer and dim.free_symbols <= example_sizes.keys()]
    return ShapeGuards(
        shapes=tuple(tuple(map(_term, dims)) for dims in shapes),
        example=example,
        branches=tuple(branches),
        precautions=tuple(precautions),
        dims={str(dim): term for dim in known if (term := term_or_none(dim)) is not None},
    )


def function_name(expression: sympy.Basic) -> str:
    """Returns the name that the expression's outermost function has in `_graph/sizes.py`, if it is there."""
    kind = type(expression).__name__
    return _FUNCTION_NAMES.get(kind, kind.removeprefix("OpaqueUnaryFn_").removeprefix("BitwiseFn_").lower())


def _conditions(environment: Any, symbols: list[sympy.Symbol]) -> list[sympy.Basic]:
    checks = [check for group in environment.deferred_runtime_asserts.values() for check in group]
    conditions = [environment.replace(guard.expr) for guard in (*environment.guards, *checks)]
    conditions += map(environment.replace, environment.long_guards)
    for symbol in symbols:
        bounds = environment.var_to_range[symbol]
        if bounds.lower > 0:
            conditions.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if bounds.upper.is_Integer:
            conditions.append(sympy.Le(symbol, bounds.upper, evaluate=False))
    # Sizes that depend on data cannot be judged before the run.
    return [
        condition
        for condition in dict.fromkeys(conditions)
        if condition is not sympy.true and all(s in environment.backed_var_to_val for s in condition.free_symbols)
    ]


def _concerns_layout(condition: sympy.Basic) -> bool:
    """Tells whether it only asks if a size is 0 or 1, to choose strides. Other questions shape the graph."""
    if isinstance(condition, sympy.And):
        return all(map(_concerns_layout, condition.args))
    if isinstance(condition, sympy.Or):
        return any(map(_concerns_layout, condition.args))
    if isinstance(condition, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        least = condition.lts + 1 if isinstance(condition, sympy.Gt | sympy.Lt) else condition.lts
        return bool(least.is_Integer and least <= 2 and (condition.gts.is_Symbol or least <= 1))
    return isinstance(condition, sympy.Ne)


def _is_computable(condition: sympy.Basic) -> bool:
    term = term_or_none(condition)
    return term is not None and is_computable(term)


def _condition_term(condition: sympy.Basic, example_sizes: dict[sympy.Symbol, int]) -> Term:
    """Translates a condition. One with an unknown function is taken to hold for the example's sizes alone."""
    if (term := term_or_none(condition)) is not None:
        return term
    sizes = sorted((str(symbol), example_sizes.get(symbol, -1)) for symbol in condition.free_symbols)
    return Formula("and", tuple(Formula("eq", pair) for pair in sizes))


def _expression(dim: int | torch.SymInt) -> sympy.Expr:
    return dim.node.expr if isinstance(dim, torch.SymInt) else sympy.Integer(dim)


def term_or_none(expression: sympy.Basic) -> Term | None:
    try:
        return _term(expression)
    except _UnknownFunctionError:
        return None


def _term(expression: Any) -> Term:
    if expression in (sympy.true, sympy.false) and not expression.is_Number:
        return bool(expression)
    if expression.is_Symbol:
        return str(expression)
    if expression.is_Integer:
        return int(expression)
    if expression.is_Rational:
        return Formula("fraction", (int(expression.p), int(expression.q)))
    if expression.is_Float:
        return float(expression)
    if isinstance(expression, sympy.Piecewise):
        return _piecewise(expression.args)
    function = function_name(expression)
    if function not in FUNCTIONS:
        raise _UnknownFunctionError(f"a size is computed with {function}")
    return Formula(function, tuple(map(_term, expression.args)))


def _piecewise(pieces: Sequence[Any]) -> Term:
    (value, condition), *rest = pieces
    if not rest:
        return _term(value)
    return Formula("where", (_term(condition), _term(value), _piecewise(rest)))
