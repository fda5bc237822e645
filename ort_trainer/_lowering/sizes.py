"""A graph holds one side of each branch on a shape. Outside the trainer, it has to check its inputs' sizes itself."""

import functools
from collections.abc import Sequence

import onnx_ir as ir
import sympy
from sympy import preorder_traversal

from ort_trainer._graph import is_used, passes
from ort_trainer._graph.builder import INT64, Builder

_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Pow", "Min", "Max", "And", "Or")},
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}
_REMAINDERS, _QUOTIENTS = ("Mod", "PythonMod"), ("FloorDiv", "CleanDiv")
_NEGATIONS = ("Not", "Unequality")
_OTHER_SIZES = "the_model_depends_on_shapes_and_was_exported_for_other_sizes"
_ADDABLE = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, INT64)


def deciding(conditions: Sequence[sympy.Basic], branches: Sequence[sympy.Basic]) -> list[sympy.Basic]:
    """The model's own branches, and those inside PyTorch's operators that shape the graph, as in `chunk`."""
    return [term for term in conditions if term in branches or (not _concerns_layout(term) and _is_computable(term))]


def _concerns_layout(term: sympy.Basic) -> bool:
    """PyTorch asks whether a size is 0 or 1 to choose strides, which ONNX does not have."""
    if isinstance(term, sympy.And | sympy.Or):
        return (all if isinstance(term, sympy.And) else any)(map(_concerns_layout, term.args))
    if isinstance(term, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        least = term.lts + 1 if isinstance(term, sympy.Gt | sympy.Lt) else term.lts
        return bool(least.is_Integer and least <= 2 and (term.gts.is_Symbol or least <= 1))
    return isinstance(term, sympy.Ne)


def _is_computable(term: sympy.Basic) -> bool:
    known = (*_OPERATORS, *_REMAINDERS, *_QUOTIENTS, *_NEGATIONS)
    return all(part.is_Symbol or part.is_Integer or type(part).__name__ in known for part in preorder_traversal(term))


def enforce_sizes(
    model: ir.Model, conditions: Sequence[sympy.Basic], shapes: Sequence[Sequence[sympy.Basic]] = ()
) -> None:
    """Makes the graph fail on sizes for which a condition does not hold, or where `input/<i>` lacks `shapes[i]`."""
    op = Builder(model.graph)
    tests = [compute_size(op, condition) for condition in conditions]
    batch, seen = {value.name: value for value in model.graph.inputs}, set()
    for index, shape in enumerate(shapes):
        for axis, dim in enumerate(shape):
            if not dim.is_Integer and (dim in seen or not dim.is_Symbol) and _is_computable(dim):
                size = op.Gather(op.Shape(batch[f"input/{index}"]), op.constant(axis))
                tests.append(op.Equal(size, compute_size(op, dim)))
            seen.add(dim)
    if tests:
        fail_unless(op, functools.reduce(op.And, tests), _OTHER_SIZES)


def enforce_named_sizes(model: ir.Model) -> None:
    """Makes the graph fail wherever two axes with one name differ. For names that only an example run vouches for."""
    graph, op = model.graph, Builder(model.graph)
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    if sized := [v for v in values if is_used(v) and v.shape is not None and not v.shape.is_static()]:
        actual = op.Concat(*map(op.Shape, sized), axis=0)
        expected = op.Concat(*(op.shape(op.dims(value)) for value in sized), axis=0)
        distance = op.ReduceSum(op.Abs(op.Sub(actual, expected)), keepdims=0)
        fail_unless(op, op.Equal(distance, 0), _OTHER_SIZES)


def compute_size(op: Builder, term: sympy.Basic) -> ir.Value:
    """An expression in the names of dimensions, as a scalar."""
    if term.is_Symbol or term.is_Integer:
        return op.size(ir.SymbolicDim(str(term)) if term.is_Symbol else int(term))
    kind = type(term).__name__
    if kind in _NEGATIONS:
        return op.Not(compute_size(op, ~term))
    if kind in _REMAINDERS + _QUOTIENTS:
        dividend, divisor = (compute_size(op, part) for part in term.args)
        divisor = op.Where(op.Equal(divisor, 0), 1, divisor)  # dividing integers by zero can kill the process
        remainder = op.Mod(dividend, divisor)
        return remainder if kind in _REMAINDERS else op.Div(op.Sub(dividend, remainder), divisor)
    if kind not in _OPERATORS:
        passes.refuse([f"it branches on {term}, which a file cannot check. Compare whole sizes instead."])
    return functools.reduce(getattr(op, _OPERATORS[kind]), [compute_size(op, part) for part in term.args])


def fail_unless(op: Builder, holds: ir.Value, message: str) -> None:
    """Puts the check before every output of the graph."""
    zero = named(op.Gather([0], op.cast(op.Not(holds), INT64)), message)  # fails on index 1
    for index, output in enumerate(op.graph.outputs):
        if output.dtype in _ADDABLE:
            checked = op.Add(output, op.cast(zero, output.dtype))
        else:  # the second choice, since lowering removes a Reshape that keeps the shape
            checked = op.Reshape(output, op.Add(op.Shape(output), zero))
        op.typed_as(checked, output)
        name, output.name = output.name, f"unchecked/{checked.name}"
        checked.name = name
        op.graph.outputs[index] = checked


def named(value: ir.Value, message: str) -> ir.Value:
    """The runtime's error gives the name of the node that failed, which is the one way to tell the user why."""
    node = value.producer()
    assert node is not None
    node.name = message
    return value
