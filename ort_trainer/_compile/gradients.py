"""Extends a forward graph by its backward pass, and by the statuses that tell whether a step may be applied."""

import functools
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ort_trainer._compile.autodiff import differentiate, pull_back
from ort_trainer._graph import add_input, is_floating, ports
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.ports import Port, Role

SQUARED_NORM = Port(Role.STATUS, "squared_norm").name  # of all gradients together
BUFFER_FAULTS = Port(Role.STATUS, "buffer_faults").name  # zero unless a buffer's new value is not finite
LOSS_SCALE = Port(Role.SETTING, "loss_scale").name

_SCALAR = ir.val("", ir.DataType.FLOAT, [])


def trainable_inputs(graph: ir.Graph, trainable: Collection[str]) -> dict[ir.Value, str]:
    """Returns the inputs of these weights, each with its name."""
    return {value: name for name, value in ports.by_name(graph, Role.STATE).items() if name in trainable}


def gradient_ports(graph: ir.Graph, forward: ForwardGraph) -> dict[ir.Value, Port]:
    """Returns the inputs that should get gradients, each with the port for its gradient."""
    found = {value: Port(Role.GRADIENT, name) for value, name in trainable_inputs(graph, forward.trainable).items()}
    if forward.split is not None:
        batch = ports.by_position(graph, Role.BATCH)
        found |= {batch[index]: Port(Role.INPUT_GRADIENT, index) for index in forward.split.inputs}
    return found


def seeded_outputs(graph: ir.Graph, forward: ForwardGraph) -> dict[int, ir.Value]:
    """Returns the outputs from which the backward pass starts, by their positions."""
    if forward.split is not None:
        outputs = ports.by_position(graph, Role.OUTPUT)
        return {index: outputs[index] for index in forward.split.seeded}
    return {} if forward.loss_index is None else {forward.loss_index: graph.outputs[forward.loss_index]}


def add_pullback(graph: ir.Graph, forward: ForwardGraph) -> None:
    """Adds a COTANGENT input for each seeded output, and an output for each gradient that these lead to."""

    def add_cotangent(index: int, output: ir.Value, op: Builder) -> ir.Value:
        assert output.dtype is not None
        return add_input(graph, Port(Role.COTANGENT, index).name, output.dtype, op.dims(output))

    seeded = seeded_outputs(graph, forward)
    seeds = {output: functools.partial(add_cotangent, index, output) for index, output in seeded.items()}
    wanted = gradient_ports(graph, forward)
    gradients = pull_back(graph, seeds, list(wanted))
    op = Builder(graph)
    for source, gradient in gradients.items():
        op.output(wanted[source].name, gradient)


def add_gradients(graph: ir.Graph, loss_index: int, trainable: Collection[str], *, scaled: bool = False) -> None:
    """Adds a GRADIENT output for each trainable weight that the loss depends on, and the statuses.

    If `scaled`, the backward pass starts from the input LOSS_SCALE instead of 1, and ends by dividing by it.
    """
    names = trainable_inputs(graph, trainable)
    scale = add_input(graph, LOSS_SCALE, ir.DataType.FLOAT, []) if scaled else None
    gradients = differentiate(graph, graph.outputs[loss_index], list(names), scale)
    op = Builder(graph)
    if scale is not None:
        gradients = {weight: _unscaled(op, gradient, scale) for weight, gradient in gradients.items()}
    buffers = list(filter(is_floating, ports.by_name(graph, Role.NEXT).values()))
    if buffers:  # x - x is zero, or NaN if x is not finite
        output_squared_norm(op, BUFFER_FAULTS, [op.cast(op.Sub(x, x), ir.DataType.FLOAT) for x in buffers])
    if gradients:
        output_squared_norm(op, SQUARED_NORM, [op.cast(x, ir.DataType.FLOAT) for x in gradients.values()])
    for weight, gradient in gradients.items():
        op.output(Port(Role.GRADIENT, names[weight]).name, gradient)


def output_squared_norm(op: Builder, name: str, tensors: Sequence[ir.Value]) -> None:
    op.output(name, op.high_level("SquaredNorm", *tensors, like=_SCALAR))


def _unscaled(op: Builder, gradient: ir.Value, scale: ir.Value) -> ir.Value:
    result = op.typed_as(op.Div(gradient, scale), gradient)
    if (source := gradient.producer()) and (division := result.producer()):
        op.graph.remove(division)
        source.append(division)  # at once, or every scaled gradient would be kept until the end
    return result
