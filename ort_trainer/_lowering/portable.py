"""Turns a forward graph into standard operators, for a file that any runtime loads."""

import onnx_ir as ir

from ort_trainer._graph import DOMAIN, add_input, attribute, is_used, operands, passes
from ort_trainer._graph.builder import Builder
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
