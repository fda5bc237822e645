"""Gives a lowered float32 graph the 16-bit inputs and outputs that its caller has.

Each reader of such an input gets a cast of its own, right before it. So a weight's float32 copy lives for one node,
and not from the forward pass to the backward pass. No pass that merges equal nodes may follow. A large weight in
bfloat16 needs no cast for our own products, which convert it block by block.
"""

import math
from collections.abc import Mapping

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import positions_for_bfloat16
from ort_trainer._graph import dataflow, half_ports, operands, passes, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Port, Role, port_of

_FLOAT = ir.DataType.FLOAT
# The role of the tensor that a port of a split step is the gradient of.
_GRADIENT_OF = {Role.COTANGENT: Role.OUTPUT, Role.GRADIENT: Role.STATE, Role.INPUT_GRADIENT: Role.BATCH}


def narrow_ports(model: ir.Model, types: Mapping[str, ir.DataType], *, gradients: bool) -> None:
    """`types` are those of the forward graph's ports. With `gradients`, theirs get them too, as autograd requires."""

    def type_of(value: ir.Value) -> ir.DataType | None:
        port = port_of(value)
        if gradients and port is not None and port.role in _GRADIENT_OF:
            return types.get(Port(_GRADIENT_OF[port.role], port.key).name)
        return types.get(str(value.name))

    graph = model.graph
    op = Builder(graph, find_sizes=False)
    for index, value in enumerate(list(graph.outputs)):
        if (half := type_of(value)) is not None:
            graph.outputs[index] = _narrowed(op, value, half)
    for value in graph.inputs:
        if (half := type_of(value)) is not None:
            value.type = ir.TensorType(half)
    _widen_for_readers(op, {value for value in graph.inputs if type_of(value) is not None})
    passes.prune(model)
    half_ports.forget(model)


def _narrowed(op: Builder, output: ir.Value, half: ir.DataType) -> ir.Value:
    """Casts at once, or every float32 gradient would be kept until the end."""
    source = output.producer()
    assert source is not None
    result = ir.Value(name=output.name, type=ir.TensorType(half))
    result.shape = None if output.shape is None else output.shape.copy()
    output.name = op.names.numbered("wide/")
    source.append(ir.node("Cast", [output], {"to": half}, outputs=[result], name=op.names.numbered("Cast/")))
    return result


def _widen_for_readers(op: Builder, narrow: set[ir.Value]) -> None:
    """A rearrangement of a `narrow` input stays narrow itself, and is cast for its own readers."""
    for node in list(op.graph):
        read = [value for value in dict.fromkeys(dataflow.read_by(node)) if value in narrow]
        read = [value for value in read if not _is_read_as_it_is(node, value)]
        if not read or (node.op_type in traits.SIZE_READERS and not node.domain):
            continue
        if _moves_elements(node):
            node.outputs[0].type = ir.TensorType(operands(node)[0].dtype)
            narrow.add(node.outputs[0])
            continue
        op.cursor = node
        wide = {value: op.cast(value, _FLOAT) for value in read}
        inner = [nested for subgraph in dataflow.subgraphs_of(node) for nested in subgraph.all_nodes()]
        for reader in (node, *inner):
            for index, value in enumerate(reader.inputs):
                if value in wide:
                    reader.replace_input_with(index, wide[value])


def _is_read_as_it_is(node: ir.Node, value: ir.Value) -> bool:
    sizes = [size for size in value.shape or () if isinstance(size, int)]
    if value.dtype != ir.DataType.BFLOAT16 or math.prod(sizes) < half_ports.LARGE_WEIGHT:
        return False
    positions = {position for position, given in enumerate(node.inputs) if given is value}
    return bool(positions) and positions <= positions_for_bfloat16(node)


def _moves_elements(node: ir.Node) -> bool:
    """Gather is among these, so that a few rows of an embedding are cast and not its whole table."""
    is_moving = node.op_type in traits.REARRANGEMENTS | {"Gather"} and not node.domain
    return is_moving and not node.outputs[0].is_graph_output()
