"""Tells from the source whether an expression that reads a module's mode comes to the same in both modes.

`self.p if self.training else 0.0` does while `p` is 0. Running the model in both modes would prove that for one batch
only. Whatever this does not understand counts as depending on the mode.
"""

import ast
import inspect
import itertools
import linecache
import operator
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn import functional as F

from ort_trainer._torch.compat import own_modules
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.values import is_number, is_plain, plain_summary

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass
class ModeRead:
    module: nn.Module
    code: types.CodeType
    instruction: int  # its offset in the bytecode
    namespace: dict[str, Any]  # the code's globals
    variables: dict[str, Any]  # the local numbers and flags that were the same at each read


class _UnknownError(Exception):
    """The value cannot be told without running the model."""


class Sources:
    """Parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def nodes_around(self, read: ModeRead) -> list[ast.AST]:
        """Returns the node of the read, and those around it from the inside out. It is empty without the source."""
        name = read.code.co_filename
        if name not in self._files:
            self._files[name] = _File(name)
        file = self._files[name]
        _, line, _, column = list(read.code.co_positions())[read.instruction // 2]
        node = file.flags.get((line, column)) if read.code in file.code else None  # it may have been edited since
        nodes = []
        while node is not None:
            nodes.append(node)
            node = file.parents.get(node)
        return nodes


class _File:
    def __init__(self, name: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("".join(linecache.getlines(name)))
                self.code = list(_code_in(compile(tree, name, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            tree = ast.parse("")
            self.code = []
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        flags = (node for node in self.parents if isinstance(node, ast.Attribute) and node.attr == "training")
        self.flags: dict[Any, ast.AST] = {(node.end_lineno, node.end_col_offset): node for node in flags}


def is_indifferent(read: ModeRead, reads: Reads, sources: Sources) -> bool:
    """Follows the flag outwards in both modes, until the two values are the same."""
    nodes = sources.nodes_around(read) if id(read.code) in reads.scanned else []
    if not nodes or not isinstance(nodes[0], ast.Attribute) or not isinstance(owner := nodes[0].value, ast.Name):
        return False
    modes = [_Evaluation(read, reads, owner.id, training) for training in (True, False)]
    values = [True, False]
    try:
        for inner, outer in itertools.pairwise(nodes):
            values = [mode.outwards(value, inner, outer) for mode, value in zip(modes, values, strict=True)]
            if plain_summary(values[0]) == plain_summary(values[1]):
                return True
    except (_UnknownError, TypeError):
        pass
    return False


class _Evaluation:
    """Computes with constants, local numbers and the attributes of the module, as they are in one mode."""

    def __init__(self, read: ModeRead, reads: Reads, owner: str, training: bool) -> None:
        self._read = read
        self._assigned = reads.assigned
        self._owner = owner  # the variable that holds the module
        self._training = training

    def outwards(self, value: Any, inner: ast.AST, outer: ast.AST) -> Any:
        """Returns what the outer node makes of the value of the inner one."""
        match outer:
            case ast.UnaryOp(op=ast.Not()):
                return not value
            case ast.BoolOp():
                for operand in outer.values[outer.values.index(inner) + 1 :]:  # type: ignore[arg-type]
                    if bool(value) is isinstance(outer.op, ast.And):
                        value = self._plain(operand)
                return value
            case ast.IfExp() if inner is outer.test:
                return self._plain(outer.body if value else outer.orelse)
            case ast.If() if inner is outer.test:
                return bool(value)
            case ast.keyword(arg="training"):
                return value
            case ast.Call() if self._drops_nothing(outer, inner):
                return None
        raise _UnknownError

    def _drops_nothing(self, call: ast.Call, flag: ast.AST) -> bool:
        """Tells whether it is a dropout with a ratio of 0, which takes this for its mode."""
        arguments: dict[Any, ast.AST] = dict(zip(("input", "p", "training"), call.args, strict=False))
        arguments |= {keyword.arg: keyword for keyword in call.keywords}
        if any(isinstance(argument, ast.Starred) for argument in call.args) or arguments.get("training") is not flag:
            return False
        ratio = self._plain(arguments.get("p"))
        function = self._value(call.func)
        return is_number(ratio) and ratio == 0 and any(function is dropout for dropout in _DROPOUTS)

    def _plain(self, node: ast.AST | None) -> Any:
        if not is_plain(value := self._value(node)):
            raise _UnknownError
        return value

    def _value(self, node: ast.AST | None) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.keyword():
                return self._value(node.value)
            case ast.Name():
                return self._variable(node.id)
            case ast.Attribute():
                return self._attribute(self._value(node.value), node.attr)
            case ast.Compare(ops=[kind], comparators=[right]) if type(kind) in _COMPARISONS:
                return _COMPARISONS[type(kind)](self._plain(node.left), self._plain(right))
            case ast.UnaryOp(operand=first) | ast.BoolOp(values=[first, *_]) | ast.IfExp(test=first):
                return self.outwards(self._plain(first), first, node)
        raise _UnknownError

    def _variable(self, name: str) -> Any:
        read = self._read
        if name == self._owner:
            return read.module
        is_local = name in (*read.code.co_varnames, *read.code.co_cellvars, *read.code.co_freevars)
        variables = read.variables if is_local else read.namespace
        if name not in variables or (not is_local and name in self._assigned):
            raise _UnknownError
        return variables[name]

    def _attribute(self, owner: Any, name: str) -> Any:
        """Returns a stored attribute. One that is computed may depend on something that is not watched."""
        if name == "training" and owner is self._read.module:
            return self._training
        if name == "training" or name in self._assigned:
            raise _UnknownError
        children = own_modules(owner) if isinstance(owner, nn.Module) else {}
        stored = inspect.getattr_static(owner, name, children.get(name, self))
        if stored is self or getattr(owner, name, self) is not stored:
            raise _UnknownError
        return stored


def _code_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_in(constant)
