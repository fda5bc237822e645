"""Mixed precision: products take and give 16-bit numbers, and all else stays float32."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from ort_trainer._graph import ORIGIN, is_floating, operands, passes
from ort_trainer._graph.builder import Builder

# Node metadata. The backward pass inherits it.
_MAY_ROUND = "ort_trainer.may_round"

_PRODUCTS = ("Gemm", "MatMul", "Conv", "ConvTranspose")
_GRADIENTS = ("ConvInputGrad", "ConvWeightGrad")
_MOVES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity")
_FLOAT = ir.DataType.FLOAT


def mark_products(graph: ir.Graph, parameters: Collection[str]) -> None:
    """Chooses the products of a forward graph that may round, given the names of the inputs that are parameters.

    Those that no parameter leads to compute such things as rotary angles, which 16 bits would ruin. Those with a
    fixed matrix stand for pooling and other reductions.
    """
    learned = {value for value in graph.inputs if value.name in parameters}
    varying = set(graph.inputs)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        if learned.isdisjoint(node.inputs):
            continue
        learned.update(filter(is_floating, node.outputs))
        is_loss = node.metadata_props.get(ORIGIN, "").startswith(("loss_fn", "module 'loss_fn"))
        if node.op_type in _PRODUCTS and varying.issuperset(node.inputs[:2]) and not is_loss:
            node.metadata_props[_MAY_ROUND] = "1"


def round_products(model: ir.Model, half: ir.DataType, has_kernel: Callable[[str, ir.DataType], bool]) -> None:
    """Runs the marked products in `half`. One with no such kernel runs in float32, on and to rounded numbers.

    That gives what 16-bit hardware does, which also adds up in float32, and it overflows alike.
    """

    def rewrite(op: Builder, node: ir.Node) -> ir.Value | None:
        result = node.outputs[0]
        if _MAY_ROUND not in node.metadata_props or result.dtype != _FLOAT:
            return None
        dtype = half if has_kernel("Conv" if node.op_type in _GRADIENTS else node.op_type, half) else _FLOAT
        # On the CPU, the runtime would drop the casts around a 16-bit Transpose.
        narrowed = _narrowed if dtype == half else Builder.cast
        inputs = [op.cast(narrowed(op, x, half), dtype) if x and is_floating(x) else x for x in operands(node)]
        return op.cast(op.cast(_repeated(op, node, inputs, dtype), half), _FLOAT)

    passes.rewrite(model, dict.fromkeys(_PRODUCTS + _GRADIENTS, rewrite))


def _narrowed(op: Builder, x: ir.Value, half: ir.DataType) -> ir.Value:
    """Rounds before moving, so that both passes share one 16-bit copy, and one product may feed the next as it is."""
    node = x.producer()
    if node is None or node.domain:
        return op.cast(x, half)
    inputs = operands(node)
    if node.op_type == "Cast" and inputs[0].dtype == half:
        return op.cast(inputs[0], half)
    if node.op_type in _MOVES:
        return _repeated(op, node, [_narrowed(op, inputs[0], half), *inputs[1:]], half)
    return op.cast(x, half)


def _repeated(op: Builder, node: ir.Node, inputs: list[ir.Value], dtype: ir.DataType) -> ir.Value:
    result = op.node(node.op_type, inputs, dict(node.attributes), domain=node.domain)[0]
    op.typed_as(result, node.outputs[0]).type = ir.TensorType(dtype)
    return result
