"""Makes a graph check its inputs' sizes itself, as it must wherever no trainer tests its guards."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._graph import is_used, passes, ports
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._graph.ports import Role
from ort_trainer._graph.sizes import Formula, Term, parts

_OPERATORS = {
    **{name.lower(): name for name in ("Add", "Mul", "Pow", "Min", "Max", "And", "Or")},
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_COMPUTABLE = {*_OPERATORS, "mod", "floordiv", "not", "ne"}
_OTHER_SIZES = "the_model_depends_on_shapes_and_was_exported_for_other_sizes"
_ADDABLE = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, INT64)


def is_computable(term: Term) -> bool:
    """Tells whether a graph can compute the term in integers."""
    return all(
        part.function in _COMPUTABLE if isinstance(part, Formula) else type(part) in (int, str) for part in parts(term)
    )


def enforce_sizes(model: ir.Model, conditions: Sequence[Term], shapes: Sequence[Sequence[Term]] = ()) -> None:
    """Makes the graph fail unless the conditions hold and the batch's tensors have these shapes."""
    passes.refuse(
        f"it branches on {condition}, which a file cannot check. Compare whole sizes instead."
        for condition in conditions
        if not is_computable(condition)
    )
    op = Builder(model.graph)
    tests = [_compute(op, condition) for condition in conditions]
    batch = ports.by_position(model.graph, Role.BATCH)
    seen: set[Term] = set()
    for index, shape in enumerate(shapes):
        for axis, dim in enumerate(shape):
            is_implied = isinstance(dim, Formula) or (isinstance(dim, str) and dim in seen)
            if is_implied and is_computable(dim):
                size = op.Gather(op.Shape(batch[index]), op.constant(axis))
                tests.append(op.Equal(size, _compute(op, dim)))
            seen.add(dim)
    if tests:
        fail_unless(op, functools.reduce(op.And, tests), _OTHER_SIZES)


def enforce_named_sizes(model: ir.Model) -> None:
    """Makes the graph fail wherever two axes with one name differ. For names that only an example run vouches for."""
    graph = model.graph
    op = Builder(graph)
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    if sized := [v for v in values if is_used(v) and v.shape is not None and not v.shape.is_static()]:
        actual = op.Concat(*map(op.Shape, sized), axis=0)
        expected = op.Concat(*(op.shape(op.dims(value)) for value in sized), axis=0)
        distance = op.ReduceSum(op.Abs(op.Sub(actual, expected)), keepdims=0)
        fail_unless(op, op.Equal(distance, 0), _OTHER_SIZES)


def _compute(op: Builder, term: Term) -> ir.Value:
    """Adds the nodes for a computable term, and returns their scalar."""
    if not isinstance(term, Formula):
        return op.size(ir.SymbolicDim(term) if isinstance(term, str) else int(term))
    arguments = [_compute(op, argument) for argument in term.arguments]
    if term.function == "not":
        return op.Not(*arguments)
    if term.function == "ne":
        return op.Not(op.Equal(*arguments))
    if term.function in ("mod", "floordiv"):
        dividend, divisor = arguments
        divisor = op.Where(op.Equal(divisor, 0), 1, divisor)  # dividing integers by zero can kill the process
        remainder = op.Mod(dividend, divisor)
        return remainder if term.function == "mod" else op.Div(op.Sub(dividend, remainder), divisor)
    return functools.reduce(getattr(op, _OPERATORS[term.function]), arguments)


def fail_unless(op: Builder, holds: ir.Value, message: str) -> None:
    """Puts the check before every output of the graph."""
    zero = named(op.Gather([0], op.cast(op.Not(holds), INT64)), message)  # fails on index 1
    for index, output in enumerate(op.graph.outputs):
        if output.dtype in _ADDABLE:
            checked = op.Add(output, op.cast(zero, output.dtype))
        else:  # the second choice, since lowering removes a Reshape that keeps the shape
            checked = op.Reshape(output, op.Add(op.Shape(output), zero))
        op.typed_as(checked, output)
        name = output.name
        output.name = f"unchecked/{checked.name}"
        checked.name = name
        op.graph.outputs[index] = checked


def named(value: ir.Value, message: str) -> ir.Value:
    """Names the value's node with a message. The runtime's error gives that name, and has no other way to say why."""
    node = value.producer()
    assert node is not None
    node.name = message
    return value
