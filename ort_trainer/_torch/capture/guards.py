"""Reads from an exported program the input shapes for which it is right."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from ort_trainer._graph.guards import ShapeGuards
from ort_trainer._graph.size_checks import is_computable
from ort_trainer._graph.sizes import FUNCTIONS, Formula, Term
from ort_trainer._torch.compat import tree_leaves

LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))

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


def read_guards(program: ExportedProgram, example: Sequence[Sequence[int]]) -> ShapeGuards:
    """Returns the guards of a program whose last inputs are a batch of the `example` shapes."""
    placeholders = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
    batch = placeholders[len(placeholders) - len(example) :]
    shapes = [[_expression(dim) for dim in tensor.shape] for tensor in batch]
    example_sizes = {
        dim: size
        for dims, sizes in zip(shapes, example, strict=True)
        for dim, size in zip(dims, sizes, strict=True)
        if dim.is_Symbol
    }
    symbolic = _symbolic_dims(program)
    branches: list[Term] = []
    precautions: list[Term] = []
    if symbolic:
        environment = symbolic[0].node.shape_env
        asked = {environment.replace(guard.expr) for guard in environment.guards if _is_from_model(guard)}
        for condition in _conditions(environment, list(example_sizes)):
            is_branch = condition in asked or (not _concerns_layout(condition) and _is_computable(condition))
            (branches if is_branch else precautions).append(_condition_term(condition, example_sizes))
    known = [dim.node for dim in symbolic if dim.node.expr.free_symbols <= example_sizes.keys()]
    return ShapeGuards(
        shapes=tuple(tuple(map(_term, dims)) for dims in shapes),
        example=tuple(map(tuple, example)),
        branches=tuple(branches),
        precautions=tuple(precautions),
        dims={str(dim): term for dim in known if (term := _term_or_none(dim.expr)) is not None},
    )


def _symbolic_dims(program: ExportedProgram) -> list[Any]:
    """Returns each symbolic size of the program's tensors once."""
    values = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    dims: list[Any] = [dim for value in values if isinstance(value, torch.Tensor) for dim in value.shape]
    return list({dim.node.expr: dim for dim in dims if isinstance(dim, torch.SymInt)}.values())


def _conditions(environment: Any, symbols: list[sympy.Symbol]) -> list[sympy.Basic]:
    checks = [check for group in environment.deferred_runtime_asserts.values() for check in group]
    conditions = [environment.replace(guard.expr) for guard in (*environment.guards, *checks)]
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


def _is_from_model(guard: Any) -> bool:
    """Tells whether the model's code made the guard. PyTorch's mostly concern strides, which ONNX does not have."""
    place = guard.sloc.framework_loc
    file = getattr(place, "filename", str(place))
    return getattr(place, "name", "") == "_squeeze" or not file.startswith(LIBRARY_FOLDERS)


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
    term = _term_or_none(condition)
    return term is not None and is_computable(term)


def _condition_term(condition: sympy.Basic, example_sizes: dict[sympy.Symbol, int]) -> Term:
    """Translates a condition. One with an unknown function is taken to hold for the example's sizes alone."""
    if (term := _term_or_none(condition)) is not None:
        return term
    sizes = sorted((str(symbol), example_sizes.get(symbol, -1)) for symbol in condition.free_symbols)
    return Formula("and", tuple(Formula("eq", pair) for pair in sizes))


def _expression(dim: int | torch.SymInt) -> sympy.Expr:
    return dim.node.expr if isinstance(dim, torch.SymInt) else sympy.Integer(dim)


def _term_or_none(expression: sympy.Basic) -> Term | None:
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
    kind = type(expression).__name__
    function = _FUNCTION_NAMES.get(kind, kind.removeprefix("OpaqueUnaryFn_").removeprefix("BitwiseFn_").lower())
    if function not in FUNCTIONS:
        raise _UnknownFunctionError(f"a size is computed with {kind}")
    return Formula(function, tuple(map(_term, expression.args)))


def _piecewise(pieces: Sequence[Any]) -> Term:
    (value, condition), *rest = pieces
    if not rest:
        return _term(value)
    return Formula("where", (_term(condition), _term(value), _piecewise(rest)))
