"""Finds the lengths that leave their tensor only to be packed with, as in `pack_padded_sequence(x, n.tolist())`.

A trace keeps those in the tensor. A list would tie the graph to one number of sequences.
"""

import ast
import functools
import inspect
import linecache
import sys

from ort_trainer._torch.tracing.askers import nearest_user

_TAKING_LENGTHS = frozenset({"pack_padded_sequence", "ctc_loss"})


def is_only_for_lengths() -> bool:
    """Tells whether the result of the user's running call goes to a function that takes lengths, and nowhere else."""
    frame = nearest_user(sys._getframe())
    if _TAKING_LENGTHS.isdisjoint(frame.f_code.co_names):
        return False
    place = inspect.getframeinfo(frame, 0).positions
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return place is not None and (place.end_lineno, place.end_col_offset) in _ends_of_such_calls(source)


@functools.lru_cache(maxsize=8)
def _ends_of_such_calls(source: str) -> set[tuple[int | None, int | None]]:
    try:
        functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    except SyntaxError:
        return set()
    found = (value for function in functions for value in _passed_as_lengths(list(ast.walk(function))))
    return {(value.end_lineno, value.end_col_offset) for value in found if isinstance(value, ast.Call)}


def _passed_as_lengths(nodes: list[ast.AST]) -> list[ast.expr]:
    """Returns the arguments of such functions, and the values of the variables that are nothing but that."""
    calls = [node for node in nodes if isinstance(node, ast.Call) and _name_of(node.func) in _TAKING_LENGTHS]
    passed = [value for call in calls for value in (*call.args[1:], *(keyword.value for keyword in call.keywords))]
    reads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    for node in nodes:
        if isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(name := node.targets[0], ast.Name):
            own = set(ast.walk(node.value))  # as in `lengths = lengths.tolist()`
            uses = [read for read in reads if read.id == name.id and read not in own]
            if uses and all(use in passed for use in uses):
                passed.append(node.value)
    return passed


def _name_of(function: ast.expr) -> str | None:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)
