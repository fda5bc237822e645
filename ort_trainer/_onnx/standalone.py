"""From a file's graph, whose state is an input, back to a model that holds its weights."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ort_trainer._base.errors import ConfigError
from ort_trainer._convert import TRAINING_MODE, switches_of
from ort_trainer._deploy import portable
from ort_trainer._graph import is_floating, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.size_checks import enforce_sizes, fail_unless
from ort_trainer._onnx.dependence import upstream
from ort_trainer._onnx.file import batch_inputs, remove_outputs, state_inputs
from ort_trainer._torch.loss_graph import attach


def add_loss(
    model: ir.Model, head: ForwardGraph, scored: Sequence[str], loss_name: str, label_names: Sequence[str]
) -> None:
    graph = model.graph
    if head.written or any(node.op_type == "CustomGradient" for node in head.model.graph):
        reason = "changes a buffer" if head.written else "has a custom backward pass"
        model.metadata_props[portable.UNTRAINABLE] = f"Its loss_fn {reason}, which ONNX cannot hold."
    portable.keep_outputs(head.model, [head.model.graph.outputs[0]])
    is_switched = any(node.op_type == "Dropout" for node in head.model.graph)
    portable.make_portable(head.model, switched=is_switched)
    enforce_sizes(head.model, head.guards.branches)
    if is_switched and TRAINING_MODE not in [value.name for value in switches_of(model)]:
        graph.inputs.append(
            switch := ir.val(TRAINING_MODE, ir.DataType.BOOL, [], const_value=ir.tensor(np.array(False)))
        )
        graph.register_initializer(switch)
    values = ir.convenience.create_value_mapping(graph)
    loss, labels = attach(graph, head, [values[name] for name in scored])
    for label, name in zip(labels, label_names, strict=True):
        label.name = name
        label.shape = ir.Shape(dim if isinstance(dim, int) else None for dim in label.shape or ())
    loss.name = model.metadata_props[portable.LOSS] = f"{loss_name}_fn" if loss_name in values else loss_name
    graph.outputs.insert(0, loss)
    switches = [value for value in graph.inputs if value.is_initializer()]
    for switch in switches:  # inputs with a default come last
        graph.inputs.remove(switch)
    graph.inputs.extend(switches)


def remove_losses(model: ir.Model, named: Sequence[str]) -> None:
    """Scalars go too, since they are losses and metrics, and so does what else is computed from the label."""
    graph, names = model.graph, {*named, "loss", model.metadata_props.get(portable.LOSS)}
    names |= {
        value.name for value in graph.outputs if is_floating(value) and value.shape is not None and not len(value.shape)
    }
    if others := [value for value in graph.outputs if value.name not in names]:
        labels = upstream(value for value in graph.outputs if value not in others) - upstream(others[:1])
        labels &= set(batch_inputs(graph))
        names |= {value.name for value in others if labels & upstream([value])}
    if not remove_outputs(model, names):
        raise ConfigError(
            "The model gives only its loss, so there is nothing to export for inference. Add its predictions to its "
            "outputs, or use save_as_onnx."
        )


def fill_in(model: ir.Model, arrays: Mapping[str, np.ndarray], trainable: Collection[str] | None) -> ir.Model:
    """Makes the state initializers again. With `trainable`, notes which of them train."""
    graph = model.graph
    passes.prune(model)
    state = state_inputs(graph)
    for name, value in state.items():
        graph.inputs.remove(value)
        value.name, value.const_value = name, ir.tensor(arrays[name], name=name)
        graph.register_initializer(value)
    if trainable is not None:
        model.metadata_props[portable.TRAINABLE] = json.dumps(sorted(state.keys() & trainable))
    common.NameFixPass()(model)
    return model


def enforce_branches(graph: ir.Graph, conditions: Sequence[ir.Value], taken: Sequence[bool]) -> None:
    """Makes a graph that has one way through each If and Loop fail on a batch that takes another."""
    if conditions:
        op = Builder(graph)
        holds = [
            op.reshape(value if answer else op.Not(value), []) for value, answer in zip(conditions, taken, strict=True)
        ]
        fail_unless(op, functools.reduce(op.And, holds), "the_graph_was_built_for_another_branch_or_number_of_rounds")
