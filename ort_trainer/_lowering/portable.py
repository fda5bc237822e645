"""Turns a forward graph into standard operators, for a file that any runtime loads."""

import functools
from collections.abc import Sequence

import onnx_ir as ir
import sympy

from ort_trainer._graph import DOMAIN, add_input, attribute, is_used, operands, passes
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._lowering import elementwise, normalization

TRAINING_MODE = "training_mode"


def make_portable(model: ir.Model) -> None:
    """Where the standard node has another gradient than ours had, its metadata says so under `ort_trainer.gradient`."""
    training_mode = add_input(model.graph, TRAINING_MODE, ir.DataType.BOOL, [])

    def dropout(op: Builder, node: ir.Node) -> ir.Value:
        dropped, mask = op.node("Dropout", [*operands(node, 2), training_mode], outputs=2)
        # This changes nothing, but ONNX Runtime removes a Dropout whose mask is unused, even in training mode.
        return op.Where(mask, dropped, 0.0)

    rules: dict[str, passes.Rewrite] = {
        "Dropout": dropout,
        "CheckRange": passes.first_input,
        "BatchNormTraining": normalization.RULES["BatchNormTraining"],
        "StopGradient": lambda op, node: _noted(op.Identity(node.inputs[0]), "none"),
        "CustomGradient": lambda op, node: [_noted(op.Identity(x), "custom") for x in node.inputs[: len(node.outputs)]],
        "Hardtanh": lambda op, node: _noted(elementwise.hardtanh(op, node), "none_at_bounds"),
        "PaddedEmbedding": lambda op, node: _noted(
            op.Gather(*node.inputs), f"padding_idx={attribute(node, 'padding_idx')}"
        ),
    }
    passes.rewrite(model, rules)
    model.opset_imports.pop(DOMAIN, None)
    for unused in [
        value for value in model.graph.inputs if str(value.name).startswith("state/") and not is_used(value)
    ]:
        model.graph.inputs.remove(unused)


def _noted(value: ir.Value, gradient: str) -> ir.Value:
    node = value.producer()
    assert node is not None
    node.metadata_props["ort_trainer.gradient"] = gradient
    return value


_SIZE_OPERATORS = {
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
    """A file holds one side of each branch on a shape. This makes it fail on sizes that would take the other."""
    if not conditions:
        return
    op = Builder(model.graph)

    def compute(term: sympy.Basic) -> ir.Value:
        if term.is_Symbol or term.is_Integer:
            return op.size(ir.SymbolicDim(str(term)) if term.is_Symbol else int(term))
        kind = type(term).__name__
        if kind in ("Not", "Unequality"):
            return op.Not(compute(~term))
        if kind not in _SIZE_OPERATORS:
            passes.refuse([f"it branches on {term}, which a file cannot check. Compare whole sizes instead."])
        return functools.reduce(getattr(op, _SIZE_OPERATORS[kind]), map(compute, term.args))

    violated = op.cast(op.Not(functools.reduce(op.And, map(compute, conditions))), INT64)
    zero = op.Gather([0], violated)  # fails on index 1, and the runtime's message has the node's name
    failing = zero.producer()
    assert failing is not None
    failing.name = "the_model_branches_on_shapes_and_was_exported_for_other_sizes"
    for index, output in enumerate(model.graph.outputs):
        model.graph.outputs[index] = op.typed_as(
            op.Reshape(output, op.Add(op.Shape(output), zero), allowzero=1), output
        )
