"""Builds the graph of one step from a forward graph: noise, gradients and their norm."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_trainer._autodiff import differentiate
from ort_trainer._graph import add_input, is_floating
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.noise import NoiseSite, feed_noise
from ort_trainer._graph.patterns import fuse_gelu

GRADIENT_NORM, BUFFER_FAULTS = "status/squared_norm", "status/buffer_faults"
LOSS_SCALE = "loss_scale"

_SCALAR = ir.val("", ir.DataType.FLOAT, [])


@dataclass
class StepGraph:
    """It reads state and changes none. Besides the forward's outputs, it has `gradient/<name>` and the statuses."""

    model: ir.Model
    noise: list[NoiseSite]
    trained: list[str]  # the weights that the loss depends on


def step_graph(
    model: ir.Model, loss_index: int | None, trainable: Collection[str], *, scaled: bool = False
) -> StepGraph:
    """Extends the forward graph in place. With no loss, it only evaluates.

    If `scaled`, the backward pass starts from the input LOSS_SCALE instead of 1, and ends by dividing by it.
    """
    graph = model.graph
    fuse_gelu(model)
    noise = feed_noise(model)
    if loss_index is None:
        return StepGraph(model, noise, [])
    names = {f"state/{name}": name for name in trainable}
    weights = [value for value in graph.inputs if value.name in names]
    scale = add_input(graph, LOSS_SCALE, ir.DataType.FLOAT, []) if scaled else None
    gradients = differentiate(graph, graph.outputs[loss_index], weights, scale)
    op = Builder(graph)
    if scale is not None:
        gradients = {weight: _unscaled(op, gradient, scale) for weight, gradient in gradients.items()}
    buffers = [value for value in graph.outputs if str(value.name).startswith("next/") and is_floating(value)]
    if buffers:  # x - x is zero, or NaN if x is not finite
        output_squared_norm(op, BUFFER_FAULTS, [op.cast(op.Sub(x, x), ir.DataType.FLOAT) for x in buffers])
    if gradients:
        output_squared_norm(op, GRADIENT_NORM, list(gradients.values()))
    for weight, gradient in gradients.items():
        op.output(f"gradient/{names[str(weight.name)]}", gradient)
    return StepGraph(model, noise, [names[str(weight.name)] for weight in gradients])


def _unscaled(op: Builder, gradient: ir.Value, scale: ir.Value) -> ir.Value:
    result = op.typed_as(op.Div(gradient, scale), gradient)
    if (source := gradient.producer()) and (division := result.producer()):
        op.graph.remove(division)
        source.append(division)  # at once, or every scaled gradient would be kept until the end
    return result


def output_squared_norm(op: Builder, name: str, tensors: Sequence[ir.Value]) -> None:
    op.output(name, op.high_level("SquaredNorm", *tensors, like=_SCALAR))


def exact_norm(tensors: Iterable[Any]) -> float:
    """Tells huge gradients, whose squares overflow float32, from non-finite ones."""
    flat = (tensor.cpu().numpy().reshape(-1) for tensor in tensors)
    return math.sqrt(sum(np.einsum("i,i->", array, array, dtype=np.float64) for array in flat))
