"""Decides whether a graph's float32 products may round their operands to TF32.

PyTorch has a switch each for matrix products, convolutions and recurrent layers, and by default only the first is off.
The provider has one for all three. So it is on only if nothing would be rounded that PyTorch keeps exact.
"""

import enum
import math

import onnx_ir as ir

from ort_trainer._graph import ORIGIN, constant_of, operands, passes, ports, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.dataflow import producers, upstream
from ort_trainer._graph.ports import Role

_MATRIX_PRODUCTS = traits.MATRIX_PRODUCTS | {"FusedMatMul", "Einsum"}
# A convolution uses each weight at every position, so a head with an eighth of the weights is a sliver of the work.
_LIGHT_HEAD = 1 / 8


class Tf32(enum.Flag):
    """The kinds of product that may use TF32."""

    NONE = 0
    MATMUL = enum.auto()
    CONVOLUTION = enum.auto()
    RECURRENCE = enum.auto()


def choose_tf32(model: ir.Model, allowed: Tf32) -> bool:
    """Returns the provider's switch. To let convolutions have it, a light head is moved to float64."""
    nodes = [node for node in model.graph.all_nodes() if node.inputs and _is_float32(node.inputs[0])]
    # Without the switch, the provider keeps even 16-bit convolutions off the tensor cores.
    convolutions = [node for node in model.graph.all_nodes() if _is_learned_convolution(node)]
    if any(map(_is_learned_convolution, nodes)) and Tf32.CONVOLUTION not in allowed:
        return False
    if any(node.op_type in traits.RECURRENCES for node in nodes) and Tf32.RECURRENCE not in allowed:
        return False
    if Tf32.MATMUL in allowed or not convolutions:
        return Tf32.MATMUL in allowed
    outputs = ports.by_position(model.graph, Role.OUTPUT).values()
    forward = producers(upstream(outputs, subgraphs=False))
    head = _other_products(nodes, convolutions, forward)
    if not _is_light(head, [node for node in convolutions if node in forward], forward):
        return False
    _move_to_float64(model, head)
    return True


def _is_float32(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def _is_learned_convolution(node: ir.Node) -> bool:
    """Tells whether it convolves with a weight. Those with a constant kernel stand for pooling and copying."""
    return node.op_type in traits.CONVOLUTIONS and constant_of(node.inputs[1]) is None


def _other_products(nodes: list[ir.Node], convolutions: list[ir.Node], forward: set[ir.Node]) -> list[ir.Node]:
    """Returns the model's matrix products in both passes, except those for the gradient of a convolution's weight."""
    products = [node for node in nodes if node.op_type in _MATRIX_PRODUCTS and ORIGIN in node.metadata_props]
    only_convolve = {node.metadata_props.get(ORIGIN) for node in convolutions}
    only_convolve -= {node.metadata_props[ORIGIN] for node in products if node in forward}
    return [node for node in products if node.metadata_props[ORIGIN] not in only_convolve]


def _is_light(products: list[ir.Node], convolutions: list[ir.Node], forward: set[ir.Node]) -> bool:
    """Tells whether the products act once a sample, on few weights."""
    batch_dims = [shape[0] for node in convolutions if (shape := operands(node)[0].shape)]
    for node in products:
        for value in operands(node, 2):
            if value is None or value.shape is None or value.shape.rank() != 2:
                return False
            if not all(isinstance(dim, int) or dim in batch_dims for dim in value.shape):
                return False
    head = sum(_known_size(value) for node in products if node in forward for value in operands(node, 2))
    return head <= _LIGHT_HEAD * sum(_known_size(operands(node)[1]) for node in convolutions)


def _known_size(value: ir.Value) -> int:
    return math.prod(dim for dim in value.shape or () if isinstance(dim, int))


def _move_to_float64(model: ir.Model, products: list[ir.Node]) -> None:
    op = Builder(model.graph)
    for node in products:
        op.cursor = node
        op.origin = node.metadata_props[ORIGIN]
        inputs = [value and op.cast(value, ir.DataType.DOUBLE) for value in node.inputs]
        (result,) = op.node(node.op_type, inputs, node.attributes, domain=node.domain)
        op.typed_as(result, node.outputs[0]).type = ir.TensorType(ir.DataType.DOUBLE)
        op.replace(node, [op.cast(result, ir.DataType.FLOAT)])
    passes.prune(model)
