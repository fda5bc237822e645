"""Has convolutions do the work of the normalizations around them, while the activations are in cache."""

import math

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import (
    arguments_of,
    input_of,
    input_position,
    is_kernel,
    output_of,
    set_input,
)
from ort_trainer._graph import attribute, passes, traits
from ort_trainer._graph.names import names_of
from ort_trainer._native.table import EPILOGUE, KERNELS, NORM, Activation

_COSTLY = (Activation.SILU, Activation.GELU, Activation.TANH_GELU)
_VECTOR = 16  # floats


def absorb_norms(model: ir.Model) -> None:
    """Moves statistics into the convolution before them, and a `Normalize` into the convolutions that alone read it.

    Their weights' gradients then apply it too, so its result is never stored.
    """
    nodes = [node for node in model.graph if is_kernel(node, "ChannelStatistics", "Normalize")]
    if not nodes:
        return
    names = names_of(model.graph)
    for node in nodes:
        if node.op_type == "Normalize":
            _apply_in_readers(node)
        elif (producer := _measuring_producer(node)) is not None:
            producer.attributes.add(ir.AttrInt64("measures", 1))
            producer.resize_outputs(len(KERNELS["Conv"].outputs))
            for name in KERNELS[node.op_type].outputs:
                old, new = output_of(node, name), output_of(producer, name)
                new.name, new.type, new.shape = names.numbered("Conv/"), old.type, old.shape
                old.replace_all_uses_with(new)
    passes.prune(model)


def _measuring_producer(node: ir.Node) -> ir.Node | None:
    producer = input_of(node, "x").producer()
    if producer is None or not is_kernel(producer, "Conv") or attribute(producer, "measures"):
        return None
    return None if attribute(node, "norm_groups") or any(v.is_graph_output() for v in node.outputs) else producer


def _apply_in_readers(node: ir.Node) -> None:
    arguments = arguments_of(node)
    result = node.outputs[0]
    readers = [use for use in result.uses() if use.node.op_type not in traits.SIZE_READERS]
    if result.is_graph_output() or any(arguments[name] for name in (*EPILOGUE.inputs, *EPILOGUE.attributes)):
        return
    if not all(is_kernel(use.node, "Conv", "ConvWeightGrad") and _can_apply(node, *use) for use in readers):
        return
    result.replace_all_uses_with(arguments["x"])
    for reader, _ in readers:
        for name in NORM.inputs:
            if arguments[name] is not None:
                set_input(reader, name, arguments[name])
        for name in NORM.attributes:
            reader.attributes.add(node.attributes[name])


def _can_apply(norm: ir.Node, reader: ir.Node, position: int) -> bool:
    """Tells whether that is cheap. The direct algorithm maps each pixel again for each tap that reads it."""
    if position != input_position(reader, "x"):
        return False
    channels = input_of(norm, "x").shape[-1]
    kernel, strides = attribute(reader, "kernel"), attribute(reader, "strides")
    width = channels // attribute(reader, "groups")
    if math.prod(kernel) <= math.prod(strides) or width == 1:
        return bool(channels >= _VECTOR)
    is_winograd = list(kernel) == [1, 3, 3] and max(*strides, *attribute(reader, "dilations")) == 1
    is_cheap = attribute(norm, "activation") not in _COSTLY or (is_winograd and not attribute(reader, "bfloat16"))
    return is_cheap and bool(width >= _VECTOR)
