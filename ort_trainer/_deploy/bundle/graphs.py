"""The two graphs that read a batch: gradients, and evaluation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ort_trainer._compile.fusions.gelu import fuse_gelu
from ort_trainer._compile.gradients import add_gradients
from ort_trainer._compile.lowering import lower
from ort_trainer._deploy import portable
from ort_trainer._deploy.bundle import layout, noise
from ort_trainer._deploy.bundle.state import State
from ort_trainer._deploy.interface import name_interface
from ort_trainer._graph import add_input, is_used, ports, size_checks
from ort_trainer._graph.builder import INT64
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.noise import feed_noise
from ort_trainer._graph.ports import Role
from ort_trainer._graph.target import Target
from ort_trainer._runtime.noise import site_keys
from ort_trainer._runtime.program import Conditions
from ort_trainer._torch.capture.functional_model import FunctionalModel


@dataclass
class BatchGraph:
    model: ir.Model
    inputs: list[ir.Value]  # the batch
    outputs: list[ir.Value]  # what a step returns
    trained: list[str]  # weights, each with an output `gradient/<name>`
    written: dict[str, str]  # from each output that is a buffer's new value, to that buffer in the state


def batch_graph(
    functional: FunctionalModel, captured: ForwardGraph, names: Sequence[str], conditions: Conditions, state: State
) -> BatchGraph:
    """Adds the tensors that it reads to `state`. `names` are for the outputs."""
    model, graph, guards = captured.model, captured.model.graph, captured.guards
    # Gradients are summed over broadcast axes as the traced sizes called for, so equal symbols must be equal sizes.
    is_file = not guards.shapes
    if is_file and functional.training:
        size_checks.enforce_named_sizes(model)
    size_checks.enforce_sizes(model, guards.branches, () if is_file else guards.shapes)
    assert conditions.stream is not None
    _add_noise(model, f"random/{'gradient' if functional.training else 'evaluation'}", conditions.stream, state)
    fuse_gelu(model)
    if functional.training and captured.loss_index is not None:
        add_gradients(graph, captured.loss_index, functional.trainable)
    trained = list(ports.by_name(graph, Role.GRADIENT))
    written = list(captured.written) if functional.training else []
    by_name = {value.name: value for value in graph.outputs}
    outputs, buffers = list(graph.outputs[: captured.output_count]), [by_name[f"next/{name}"] for name in written]
    for name, value in zip(written, buffers, strict=True):
        value.name = f"buffer/{name}"
    portable.keep_outputs(model, [*outputs, *(by_name[f"gradient/{name}"] for name in trained), *buffers])
    lower(model, Target(exact_masks=True))  # a bundle has no second try for a masked infinity

    changing, keys = {*trained, *written}, {}
    for name, value in portable.inputs_under(model, "state/").items():
        if is_used(value) or name in changing:
            value.name = keys[name] = state.add_model_tensor(name, functional.state[name], changes=name in changing)
    inputs = list(portable.inputs_under(model, "input/").values())
    for value in [value for value in graph.inputs if not is_used(value) and value not in inputs]:
        graph.inputs.remove(value)
    outputs = list(graph.outputs[: captured.output_count])
    name_interface(model, functional, dict(zip(outputs, names, strict=True)))
    common.NameFixPass()(model)
    portable.remove_traces(model)
    return BatchGraph(model, inputs, outputs, trained, {f"buffer/{name}": keys[name] for name in written})


def _add_noise(model: ir.Model, name: str, stream: tuple[int, ...], state: State) -> None:
    keys, step = add_input(model.graph, name, INT64, ["sites", 2]), state.add_input(model.graph, layout.STEP)
    if sites := feed_noise(model, functools.partial(noise.draws, keys, step)):
        at_start = site_keys((stream[0], 0, *stream[2:]), [0] * len(sites))
        state.tensors[name] = at_start.view("<u4").reshape(-1, 2).astype(np.int64)
        keys.shape = ir.Shape([len(sites), 2])
