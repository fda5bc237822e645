"""Gives every tensor a shape in which equal names mean equal sizes, for any batch of the same ranks.

ONNX's own inference loses track where a graph computes shapes from shapes, as most exports do. This follows that
arithmetic, takes the ranks that are still open from a run, and gives each size that stays unknown a name of its own.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from ort_trainer._graph import Dim, UnsupportedNodeError, attribute, operands, traits
from ort_trainer._graph.dataflow import subgraphs_of
from ort_trainer._graph.guards import ShapesByName
from ort_trainer._graph.tensor_types import Inferred, evaluate, infer_outputs, schema_at, small_constant

# A size, or an element of a small integer tensor. None if unknown.
Term = Any
Terms = list[Term]

_MAX_ELEMENTS = 32
_WHOLE_AXIS = 2**31 - 1
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_BROADCASTING = traits.ARITHMETIC | {"Pow", "Where", "And", "Or", "Max", "Min", "Sum", "Equal"}
_KEEPING_CONTENT = traits.VIEWS - {"Flatten"}


def _divide(a: Term, b: Term) -> Term:
    quotient = a / b
    if quotient.is_integer:
        return quotient
    return sympy.floor(quotient) if quotient.is_nonnegative else None


_ARITHMETIC: dict[str, Callable[[Term, Term], Term]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Equal": lambda a, b: None if (a - b).is_zero is None else sympy.Integer(int((a - b).is_zero)),
}


class SizeInference:
    def __init__(self, measured: ShapesByName) -> None:
        self._measured = measured
        self._terms: dict[str, Term] = {}
        self._names: dict[Term, str] = {}
        self._contents: dict[ir.Value, Terms] = {}
        self._serial = itertools.count()

    def visit(self, node: ir.Node) -> None:
        """Sets the shapes of the node's outputs. Those of its inputs must have been set."""
        inferred = self._ask_onnx(node)
        own = None if node.domain else self._own_sizes(node)
        result = node.outputs[0]
        for value in node.outputs:
            kind, shape = inferred.get(value, (None, None))
            value.type = kind or value.type
            terms = None if shape is None else list(map(self.term, shape))
            if own is not None and value is result:
                terms = _filled_in(terms, own)
            if (actual := self._measured.get(str(value.name))) is not None:
                terms = _agreeing(terms, actual)
            value.shape = None if terms is None else ir.Shape(map(self._dim, terms))
        is_small = result.shape is not None and len(result.shape) <= 1 and result.shape.is_static()
        if is_small and not node.domain and (content := self._compute(node)) is not None:
            self._contents[result] = content

    def term(self, dim: Dim) -> Term:
        if isinstance(dim, int):
            return sympy.Integer(dim)
        name = dim.value
        return name and self._terms.get(name, sympy.Symbol(name, integer=True, nonnegative=True))

    def sizes(self, value: ir.Value | None) -> Terms | None:
        return None if value is None or value.shape is None else list(map(self.term, value.shape))

    def content(self, value: ir.Value | None) -> Terms | None:
        """Returns the elements of a short integer vector or scalar."""
        if value is None:
            return None
        if value in self._contents:
            return self._contents[value]
        array = _small_constant(value)
        if array is not None and array.ndim <= 1 and array.dtype.kind in "ib":
            return [sympy.Integer(int(number)) for number in array.reshape(-1)]
        shape = value.shape
        if shape is not None and len(shape) <= 1 and shape.is_static() and math.prod(shape.numpy()) <= _MAX_ELEMENTS:
            return [None] * math.prod(shape.numpy())
        return None

    def _numbers(self, value: ir.Value | None) -> list[int] | None:
        content = self.content(value)
        return list(map(int, content)) if content is not None and all(map(_is_number, content)) else None

    def _dim(self, term: Term) -> int | str:
        if term is None:
            return f"size{next(self._serial)}"
        if term.is_Integer or term.is_Symbol:
            return int(term) if term.is_Integer else str(term)
        if term not in self._names:
            self._names[term] = f"size{next(self._serial)}"
            self._terms[self._names[term]] = term
        return self._names[term]

    def _ask_onnx(self, node: ir.Node) -> dict[ir.Value, Inferred]:
        assert node.graph is not None
        schema = schema_at(node.op_type, node.graph.opset_imports.get(node.domain, 1), node.domain)
        if schema is None or subgraphs_of(node):
            return {}
        try:
            return infer_outputs(node, schema, self._known_array)
        except UnsupportedNodeError:
            return {}

    def _known_array(self, value: ir.Value) -> np.ndarray | None:
        array = _small_constant(value)
        if array is None and value.dtype in _INDEX_TYPES and (numbers := self._numbers(value)) is not None:
            assert value.dtype is not None and value.shape is not None
            return np.array(numbers, value.dtype.numpy()).reshape(value.shape.numpy())
        return array

    def _own_sizes(self, node: ir.Node) -> Terms | None:
        """Returns the first output's sizes, for operators whose sizes ONNX follows only while they are numbers."""
        inputs = operands(node, 5)
        kind = node.op_type
        if kind == "ConstantOfShape":
            return self.content(inputs[0])
        if kind == "Range":
            start, limit, step = ((self.content(value) or [None])[0] for value in inputs[:3])
            is_known = step == 1 and None not in (start, limit) and (limit - start).is_nonnegative
            return [limit - start if is_known else None]
        if (sizes := self.sizes(inputs[0])) is None:
            return None
        if kind in _BROADCASTING or kind == "Concat":
            shapes: list[Any] = [self.sizes(value) for value in node.inputs]
            if None in shapes:
                return None
            return _joined(shapes, attribute(node, "axis")) if kind == "Concat" else _broadcast(shapes)
        if kind in ("Reshape", "Expand") and (target := self.content(inputs[1])) is not None:
            return _broadcast([sizes, target]) if kind == "Expand" else _reshaped(sizes, target, node)
        if kind == "Flatten":
            axis = attribute(node, "axis", 1)
            return [sympy.Mul(*sizes[:axis]), sympy.Mul(*sizes[axis:])]
        if kind == "Slice":
            return self._sliced(sizes, node)
        if kind == "Resize" and not attribute(node, "axes"):
            return self._resized(sizes, node)
        if kind in ("Conv", "MaxPool", "AveragePool"):
            return self._windowed(sizes, node)
        return None

    def _sliced(self, sizes: Terms, node: ir.Node) -> Terms | None:
        _, starts, ends, given_axes, given_steps = operands(node, 5)
        if (starts := self.content(starts)) is None or (ends := self.content(ends)) is None:
            return None
        axes = list(range(len(starts))) if given_axes is None else self._numbers(given_axes)
        steps = [1] * len(starts) if given_steps is None else self.content(given_steps)
        if axes is None or steps is None:
            return None
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            reaches_end = end == sizes[axis] or (_is_number(end) and end >= _WHOLE_AXIS)
            sizes[axis] = sizes[axis] if start == 0 and step == 1 and reaches_end else None
        return sizes

    def _resized(self, sizes: Terms, node: ir.Node) -> Terms | None:
        _, _, scales, target = operands(node, 4)
        if target is not None:
            return self.content(target) if attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch" else None
        if (factors := _small_constant(scales)) is None:
            return None
        return [size * int(factor) if factor % 1 == 0 else None for size, factor in zip(sizes, factors, strict=True)]

    def _windowed(self, sizes: Terms, node: ir.Node) -> Terms | None:
        kernel = attribute(node, "kernel_shape") or (self.sizes(operands(node, 2)[1]) or [])[2:]
        rank = len(kernel)
        is_same = attribute(node, "auto_pad", "").startswith("SAME")
        if not rank or attribute(node, "ceil_mode"):
            return None
        strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
        pads = attribute(node, "pads", [0] * 2 * rank)
        spans = [1 if is_same else (kernel[i] - 1) * dilations[i] + 1 - pads[i] - pads[i + rank] for i in range(rank)]
        return [None, None, *(sympy.floor((sizes[2 + i] - spans[i]) / strides[i]) + 1 for i in range(rank))]

    def _compute(self, node: ir.Node) -> Terms | None:
        """Returns the elements of the node's short result, as far as they follow from sizes and constants."""
        kind = node.op_type
        result = node.outputs[0]
        if kind in traits.SIZE_READERS and (sizes := self.sizes(node.inputs[0])) is not None:
            return [sympy.Mul(*sizes)] if kind == "Size" else sizes[attribute(node, "start") : attribute(node, "end")]
        parts: list[Any] = [self.content(value) for value in node.inputs if value is not None]
        count = math.prod(result.shape.numpy()) if result.shape is not None else 0
        if not parts or None in parts or count > _MAX_ELEMENTS or result.dtype not in (*_INDEX_TYPES, ir.DataType.BOOL):
            return None
        if kind in _KEEPING_CONTENT or (kind == "Cast" and result.dtype in _INDEX_TYPES):
            return list(parts[0])
        if kind == "Concat":
            return list(itertools.chain(*parts))
        if kind == "ConstantOfShape":
            return [sympy.Integer(int(attribute(node, "value").numpy().item()))] * count
        if kind == "Gather" and (indices := self._numbers(node.inputs[1])) is not None:
            return [parts[0][index] for index in indices]
        if kind == "Slice" and all(map(_is_number, itertools.chain(*parts[1:]))):
            step = (self._numbers(operands(node, 5)[4]) or [1])[0]
            return list(parts[0][int(parts[1][0]) : int(parts[2][0]) : step])
        if kind == "ReduceProd" and len(parts[0]) > 1 == count and None not in parts[0]:
            return [sympy.Mul(*parts[0])]
        rows = list(zip(*(part * count if len(part) == 1 else part for part in parts), strict=False))
        if kind == "Where":
            return [_choose(*row) for row in rows]
        if kind in _ARITHMETIC:
            return [None if None in row else _ARITHMETIC[kind](*row) for row in rows]
        constant = evaluate(result) if all(map(_is_number, itertools.chain(*parts))) else None
        return None if constant is None else [sympy.Integer(int(number)) for number in constant.reshape(-1)]


def _small_constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.dtype == ir.DataType.STRING else small_constant(value, _MAX_ELEMENTS)


def _is_number(term: Term) -> bool:
    return term is not None and bool(term.is_Integer)


def _choose(condition: Term, then: Term, otherwise: Term) -> Term:
    if condition is None:
        return None
    return then if condition else otherwise


def _filled_in(terms: Terms | None, others: Terms) -> Terms:
    """Returns the terms, with the others in the place of those that are unknown."""
    if terms is None or len(terms) != len(others):
        return others
    return [other if term is None else term for term, other in zip(terms, others, strict=True)]


def _agreeing(terms: Terms | None, measured: Sequence[int]) -> Terms:
    """Returns the terms, with those unknown that a run has proved wrong."""
    if terms is None or len(terms) != len(measured):
        return [None] * len(measured)
    return [None if _is_number(term) and term != size else term for term, size in zip(terms, measured, strict=True)]


def _broadcast(shapes: Sequence[Terms]) -> Terms:
    def common(a: Term, b: Term) -> Term:
        if a == 1 or b == 1 or a == b:
            return b if a == 1 else a
        if _is_number(a) or _is_number(b):
            return a if _is_number(a) else b
        return None if a is None or b is None else _Broadcast.of(a, b)

    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=sympy.Integer(1))
    return [functools.reduce(common, column) for column in columns][::-1]


class _Broadcast(sympy.Function):
    """The size that several broadcast to. Each may be 1, so it need not equal any particular one of them."""

    is_integer = True
    is_nonnegative = True

    @classmethod
    def of(cls, *terms: Term) -> Term:
        parts = {part for term in terms for part in (term.args if isinstance(term, cls) else [term])}
        return cls(*sorted(parts, key=str))


def _joined(shapes: Sequence[Terms], axis: int) -> Terms | None:
    if len(set(map(len, shapes))) > 1:
        return None
    sizes = list(shapes[0])
    sizes[axis] = sympy.Add(*(shape[axis] for shape in shapes))
    return sizes


def _reshaped(sizes: Terms, target: Terms, node: ir.Node) -> Terms:
    copies = not attribute(node, "allowzero", 0)
    target = [sizes[axis] if term == 0 and copies else term for axis, term in enumerate(target)]
    # A term such as n - 1 stands for itself only while it is positive.
    open_axes = [axis for axis, term in enumerate(target) if term is None or not term.is_nonnegative]
    known = sympy.Mul(*(term for axis, term in enumerate(target) if axis not in open_axes))
    rest = sympy.Mul(*sizes) / known if len(open_axes) == 1 and known != 0 else None
    return [rest if axis in open_axes else term for axis, term in enumerate(target)]
