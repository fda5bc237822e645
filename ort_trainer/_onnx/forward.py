"""Makes a forward graph of a specialized file and its loss."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._compile.fusions.layers import fuse_layers
from ort_trainer._graph import ORIGIN, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.guards import ProbeGuards, ShapeGuards
from ort_trainer._graph.marks import Mark, add_mark
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.size_checks import fail_unless
from ort_trainer._graph.sizes import symbols
from ort_trainer._onnx.file import batch_inputs
from ort_trainer._onnx.forms import to_usual_forms
from ort_trainer._onnx.loss import attach
from ort_trainer._onnx.modes import apply_mode
from ort_trainer._onnx.shape_probe import values_of
from ort_trainer._onnx.specialized_graph import SpecializedGraph, dims_of


def forward_model(
    specialized: SpecializedGraph, loss: ForwardGraph | None, scored: Sequence[str], returned: Sequence[str | None]
) -> ir.Model:
    """Returns a model with the ports of a forward graph. In `returned`, None stands for the result of the loss."""
    model = specialized.model.clone()
    graph = model.graph
    apply_mode(model, specialized.statistics)
    passes.simplify(model)
    to_usual_forms(model)
    fuse_layers(model)
    _mark_saved_loss(graph)
    count = len(specialized.wanted)
    values: dict[str | None, ir.Value] = dict(zip(specialized.wanted, graph.outputs, strict=False))
    conditions = graph.outputs[count : count + len(specialized.taken)]
    if loss is not None:
        input_count = len(batch_inputs(graph))
        values[None], labels = attach(graph, loss.model.clone().graph, [values[name] for name in scored])
        for index, label in enumerate(labels, input_count):
            label.name = Port(Role.BATCH, index).name
    written = graph.outputs[count + len(conditions) :]
    op = Builder(graph)
    graph.outputs.clear()
    for index, name in enumerate(returned):
        op.output(Port(Role.OUTPUT, index).name, values[name])
    _enforce_branches(graph, conditions, specialized.taken)
    graph.outputs.extend(written)
    passes.prune(model)
    return model


def shape_guards(graph: ir.Graph, probe: ProbeGuards) -> ShapeGuards:
    """Returns the sizes that a probe makes known, and those conditions of the loss that an export can enforce."""
    loss = probe.loss or ShapeGuards()
    present = {dim for value in values_of(graph) for dim in dims_of(value)}
    measured = {dim: dim for dims in probe.dims.values() for dim in dims if isinstance(dim, str)}
    branches = tuple(term for term in loss.branches if present.issuperset(symbols(term)))
    return ShapeGuards(branches=branches, dims={**loss.dims, **measured})


def _mark_saved_loss(graph: ir.Graph) -> None:
    """Marks the nodes that `save_as_onnx` wrote for a loss_fn. In the saved format, their origin tells them."""
    for node in graph:
        if node.metadata_props.get(ORIGIN, "").startswith(("loss_fn", "module 'loss_fn")):
            add_mark(node, Mark.IN_LOSS_FN)


def _enforce_branches(graph: ir.Graph, conditions: Sequence[ir.Value], taken: Sequence[bool]) -> None:
    """Makes a graph that has one way through each If and Loop fail on a batch that takes another."""
    if not conditions:
        return
    op = Builder(graph)
    pairs = zip(conditions, taken, strict=True)
    holds = [op.reshape(value if answer else op.Not(value), []) for value, answer in pairs]
    fail_unless(op, functools.reduce(op.And, holds), "the_graph_was_built_for_another_branch_or_number_of_rounds")
