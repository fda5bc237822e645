"""A graph holds one side of each branch on a shape. Outside the trainer, it has to check its inputs' sizes itself."""

import functools
from collections.abc import Sequence

import onnx_ir as ir
import sympy

from ort_trainer._graph import passes
from ort_trainer._graph.builder import INT64, Builder

_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Pow", "Mod", "Min", "Max", "And", "Or")},
    "PythonMod": "Mod",
    "FloorDiv": "Div",
    "CleanDiv": "Div",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}


def enforce_sizes(model: ir.Model, conditions: Sequence[sympy.Basic]) -> None:
    """Makes the graph fail on sizes for which a condition does not hold."""
    if conditions:
        op = Builder(model.graph)
        holds = functools.reduce(op.And, [compute_size(op, condition) for condition in conditions])
        fail_unless(op, holds, "the_model_branches_on_shapes_and_was_exported_for_other_sizes")


def compute_size(op: Builder, term: sympy.Basic) -> ir.Value:
    """An expression in the names of dimensions, as a scalar."""
    if term.is_Symbol or term.is_Integer:
        return op.size(ir.SymbolicDim(str(term)) if term.is_Symbol else int(term))
    kind = type(term).__name__
    if kind in ("Not", "Unequality"):
        return op.Not(compute_size(op, ~term))
    if kind not in _OPERATORS:
        passes.refuse([f"it branches on {term}, which a file cannot check. Compare whole sizes instead."])
    return functools.reduce(getattr(op, _OPERATORS[kind]), [compute_size(op, part) for part in term.args])


def fail_unless(op: Builder, holds: ir.Value, message: str) -> None:
    """Puts the check before every output of the graph."""
    zero = named(op.Gather([0], op.cast(op.Not(holds), INT64)), message)  # fails on index 1
    for index, output in enumerate(op.graph.outputs):
        checked = op.typed_as(op.Reshape(output, op.Add(op.Shape(output), zero)), output)
        name, output.name = output.name, f"unchecked/{checked.name}"
        checked.name = name
        op.graph.outputs[index] = checked


def named(value: ir.Value, message: str) -> ir.Value:
    """The runtime's error gives the name of the node that failed, which is the one way to tell the user why."""
    node = value.producer()
    assert node is not None
    node.name = message
    return value
