"""Finds the questions that only spare a slice, as in `rows[:capacity] if len(rows) > capacity else rows`.

The slice is right for both answers, so a trace says yes and assumes nothing. Each expert of a mixture may ask one.
"""

import ast
import functools
import inspect
import linecache
import sys

from ort_trainer._torch.tracing.askers import nearest_user

_LENGTHS = ("len({})", "{}.numel()", "{}.shape[0]", "{}.size(0)")

_Span = tuple[int | None, ...]


def only_spares_a_slice() -> bool:
    """Tells whether the user's code is asking such a question."""
    frame = nearest_user(sys._getframe())
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return inspect.getframeinfo(frame, 0).positions in _spans_of_such_questions(source)


@functools.lru_cache(maxsize=8)
def _spans_of_such_questions(source: str) -> set[_Span]:
    """Python places the jump at the whole conditional or at its test, depending on its version."""
    try:
        conditionals = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If | ast.IfExp)]
    except SyntaxError:
        return set()
    found = [part for node in conditionals if _spares_a_slice(node) for part in (node, node.test)]
    return {(node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) for node in found}


def _spares_a_slice(node: ast.If | ast.IfExp) -> bool:
    match node:
        case ast.IfExp(orelse=ast.Name(id=rows)):
            sliced = node.body
        case ast.If(body=[ast.Assign(targets=[ast.Name(id=rows)], value=sliced)], orelse=[]):
            pass
        case _:
            return False
    match node.test:
        case ast.Compare(length, [ast.Gt() | ast.GtE()], [ast.Name() | ast.Attribute() | ast.Constant() as limit]):
            is_length = ast.unparse(length) in [form.format(rows) for form in _LENGTHS]
            return is_length and ast.unparse(sliced) == f"{rows}[:{ast.unparse(limit)}]"
    return False
