"""Turns a forward graph into standard operators, for a file that any runtime loads."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._compile.lowering import elementwise, normalization
from ort_trainer._graph import DOMAIN, add_input, attribute, is_used, operands, passes, ports, scalar_of
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Role

TRAINING_MODE = "training_mode"

# What a saved file says of its training. In the model's metadata: the initializers that train, as a JSON list; the
# output that is the loss; and why the file cannot train as the model did, if so.
TRAINABLE, LOSS, UNTRAINABLE = "ort_trainer.trainable", "ort_trainer.loss", "ort_trainer.untrainable"
# In a node's: how its gradient differs from the operator's; and "frozen" on a BatchNorm that never sees batches.
GRADIENT, STATISTICS = "ort_trainer.gradient", "ort_trainer.statistics"


def make_portable(model: ir.Model, *, switched: bool) -> None:
    """Rewrites the model in place, and leaves it the outputs that a step returns.

    With `switched`, a new last input turns dropout on. Without, a dropout in the graph always drops.
    """
    keep_outputs(model, list(ports.by_position(model.graph, Role.OUTPUT).values()))
    switch = add_input(model.graph, TRAINING_MODE, ir.DataType.BOOL, []) if switched else None

    def dropout(op: Builder, node: ir.Node) -> ir.Value:
        flag = op.constant(True, ir.DataType.BOOL) if switch is None else switch
        dropped, mask = op.node("Dropout", [*operands(node, 2), flag], outputs=2)
        # This changes nothing, but ONNX Runtime removes a Dropout whose mask is unused, even in training mode.
        return op.Where(mask, dropped, 0.0)

    rules: dict[str, passes.Rewrite] = {
        "Dropout": dropout,
        "CheckRange": lambda op, node: _noted(op.Identity(node.inputs[0]), "nonnegative"),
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
    for value in ports.by_name(model.graph, Role.STATE).values():
        if not is_used(value):
            model.graph.inputs.remove(value)


def _noted(value: ir.Value, gradient: str) -> ir.Value:
    node = value.producer()
    assert node is not None
    node.metadata_props[GRADIENT] = gradient
    return value


def keep_outputs(model: ir.Model, outputs: Sequence[ir.Value]) -> None:
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    passes.prune(model)


def is_random(model: ir.Model) -> bool:
    """Whether it samples even when `training_mode` is false."""
    return any(
        node.op_type.startswith("Random") or (node.op_type == "Dropout" and _always_drops(node)) for node in model.graph
    )


def _always_drops(dropout: ir.Node) -> bool:
    return bool(scalar_of(operands(dropout, 3)[2]))


def remove_traces(model: ir.Model) -> None:
    """PyTorch's exporter notes source lines and file paths, which a published model should not carry."""
    nodes = list(model.graph.all_nodes())
    values = [*model.graph.inputs, *(value for node in nodes for value in node.outputs)]
    tables = [node.metadata_props for node in nodes] + [value.metadata_props for value in values]
    for notes in (model.metadata_props, model.graph.metadata_props, *tables):
        for key in [key for key in notes if key.startswith("pkg.") or key == "namespace"]:
            del notes[key]
