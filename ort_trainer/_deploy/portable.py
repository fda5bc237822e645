"""Turns a forward graph into standard operators, for a file that any runtime loads."""

import onnx_ir as ir

from ort_trainer._compile import grid_samples, inner_gradients
from ort_trainer._compile.lowering import ctc, elementwise, grouped, matrices, normalization
from ort_trainer._graph import DOMAIN, add_input, attribute, half_ports, operands, passes, ports, scalar_of, traits
from ort_trainer._graph.branches import FLAT_FORMS
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.notes import GRADIENT, TRAINING_MODE
from ort_trainer._graph.ports import Role


def make_portable(model: ir.Model, *, switched: bool) -> None:
    """Rewrites the model in place, and leaves it the outputs that a step returns.

    With `switched`, a new last input turns dropout on. Without, a dropout in the graph always drops.
    """
    passes.keep_outputs(model, list(ports.by_position(model.graph, Role.OUTPUT).values()))
    grid_samples.replace_grid_samples(model, native=False)
    inner_gradients.add_inner_gradients(model)
    switch = add_input(model.graph, TRAINING_MODE, ir.DataType.BOOL, []) if switched else None

    def dropout(op: Builder, node: ir.Node) -> ir.Value:
        flag = op.constant(True, ir.DataType.BOOL) if switch is None else switch
        dropped, mask = op.node("Dropout", [*operands(node, 2), flag], outputs=2)
        # This changes nothing, but ONNX Runtime removes a Dropout whose mask is unused, even in training mode.
        return op.Where(mask, dropped, 0.0)

    rules: dict[str, passes.Rewrite] = {
        **FLAT_FORMS,
        **grouped.RULES,
        **ctc.RULES,
        **inner_gradients.STANDARD_FORMS,
        **matrices.RULES,
        "Dropout": dropout,
        "CheckRange": lambda op, node: _noted(op.Identity(node.inputs[0]), "nonnegative"),
        "BatchNormTraining": normalization.RULES["BatchNormTraining"],
        "StopGradient": lambda op, node: _noted(op.Identity(node.inputs[0]), "none"),
        "CustomGradient": lambda op, node: [_noted(op.Identity(x), "custom") for x in node.inputs[: len(node.outputs)]],
        "Hardtanh": lambda op, node: _noted(elementwise.hardtanh(op, node), "none_at_bounds"),
        "Huber": elementwise.huber,
        "PaddedEmbedding": lambda op, node: _noted(
            op.Gather(*node.inputs), f"padding_idx={attribute(node, 'padding_idx')}"
        ),
    }
    passes.rewrite(model, rules)
    model.opset_imports.pop(DOMAIN, None)
    half_ports.forget(model)
    passes.remove_unused_inputs(model, Role.STATE)


def _noted(value: ir.Value, gradient: str) -> ir.Value:
    node = value.producer()
    assert node is not None
    node.metadata_props[GRADIENT] = gradient
    return value


def is_random(model: ir.Model) -> bool:
    """Tells whether the model samples even when `training_mode` is false."""
    return any(node.op_type in traits.NOISE_SOURCES or _always_drops(node) for node in model.graph)


def _always_drops(node: ir.Node) -> bool:
    return node.op_type == "Dropout" and bool(scalar_of(operands(node, 3)[2]))
