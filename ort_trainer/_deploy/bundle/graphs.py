"""The two graphs of a bundle that read a batch: gradients, and evaluation."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ort_trainer._compile.fusions.gelu import fuse_gelu
from ort_trainer._compile.gradients import add_gradients
from ort_trainer._compile.lowering import lower
from ort_trainer._deploy.bundle import layout, noise
from ort_trainer._deploy.bundle.state import State
from ort_trainer._deploy.source import NamedGraph
from ort_trainer._graph import add_input, is_used, passes, ports, size_checks
from ort_trainer._graph.builder import INT64
from ort_trainer._graph.noise import feed_noise
from ort_trainer._graph.ports import Role
from ort_trainer._graph.target import Target
from ort_trainer._runtime.noise import site_keys

# Standard operators. A bundle has no second try for a masked infinity.
_TARGET = Target(exact_masks=True)


@dataclass
class BatchGraph:
    model: ir.Model
    inputs: list[ir.Value]  # the batch
    outputs: list[ir.Value]  # what a step returns
    trained: list[str]  # the weights that have a GRADIENT output
    written: dict[str, str]  # from each output that is a buffer's new value, to that buffer in the state


def batch_graph(named: NamedGraph, stream: tuple[int, ...], state: State, *, training: bool) -> BatchGraph:
    """Compiles the graph and gives its ports the bundle's names. Adds the tensors that it reads to `state`."""
    model = _compile(named, stream, state, training)
    graph = model.graph
    outputs = list(ports.by_position(graph, Role.OUTPUT).values())
    gradients = ports.by_name(graph, Role.GRADIENT)
    buffers = ports.by_name(graph, Role.NEXT)
    batch = list(ports.by_position(graph, Role.BATCH).values())
    changing = {*gradients, *buffers}
    read = {
        name: value for name, value in ports.by_name(graph, Role.STATE).items() if is_used(value) or name in changing
    }
    for value in [value for value in graph.inputs if not is_used(value) and value not in batch]:
        graph.inputs.remove(value)
    keys = {name: state.add_model_tensor(name, named.state[name], changes=name in changing) for name in read}
    for name, value in read.items():
        value.name = keys[name]
    for name, value in buffers.items():
        value.name = f"buffer/{name}"
    named.interface.apply(model)
    common.NameFixPass()(model)
    passes.remove_traces(model)
    written = {str(value.name): keys[name] for name, value in buffers.items()}
    return BatchGraph(model, batch, outputs, list(gradients), written)


def _compile(named: NamedGraph, stream: tuple[int, ...], state: State, training: bool) -> ir.Model:
    """Returns a step graph that checks its sizes and draws its noise itself, and has no statuses."""
    forward = named.graph
    model = forward.model
    # Gradients are summed over broadcast axes as the traced sizes called for, so equal symbols must be equal sizes.
    if named.has_measured_sizes and training:
        size_checks.enforce_named_sizes(model)
    size_checks.enforce_sizes(model, forward.guards.branches, () if named.has_measured_sizes else forward.guards.shapes)
    _add_noise(model, "random/gradient" if training else "random/evaluation", stream, state)
    fuse_gelu(model)
    if training and forward.loss_index is not None:
        add_gradients(model.graph, forward.loss_index, forward.trainable)
    roles = (Role.OUTPUT, Role.GRADIENT, Role.NEXT) if training else (Role.OUTPUT,)
    passes.keep_outputs(model, [value for role in roles for value in ports.by_name(model.graph, role).values()])
    lower(model, _TARGET)
    return model


def _add_noise(model: ir.Model, name: str, stream: tuple[int, ...], state: State) -> None:
    keys = add_input(model.graph, name, INT64, ["sites", 2])
    step = state.add_input(model.graph, layout.STEP)
    if sites := feed_noise(model, functools.partial(noise.draws, keys, step)):
        seed, _, *rest = stream
        at_start = site_keys((seed, 0, *rest), [0] * len(sites))
        state.tensors[name] = at_start.view("<u4").reshape(-1, 2).astype(np.int64)
        keys.shape = ir.Shape([len(sites), 2])
