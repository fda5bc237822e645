"""Folds the reshapes, transposes and scale factors around matrix products into them."""

import math

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import scaled
from ort_trainer._graph import CONTRIB_DOMAIN, attribute, constant_of, operands, passes, produced_by
from ort_trainer._graph.builder import Builder


def tidy(model: ir.Model, *, contrib: bool) -> None:
    rules: dict[str, passes.Rewrite] = {
        "Reshape": _merge_reshapes,
        "SquaredNorm": lambda op, node: op.Sum(*(_squared_norm(op, x, contrib) for x in operands(node))),
    }
    if contrib:
        rules |= {"MatMul": _absorb_operands, "Transpose": _absorb_transpose}
        rules |= dict.fromkeys(("Mul", "Div"), _absorb_factor)
    passes.rewrite(model, rules)


def _merge_reshapes(op: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = operands(node)
    known = constant_of(shape)
    if attribute(node, "allowzero", 0) or (known is not None and known.all()):
        while inner := produced_by(x, "Reshape"):
            x = inner.inputs[0]
        node.replace_input_with(0, x)
    return x if x.shape is not None and x.shape == node.outputs[0].shape else None


def _swaps_last_axes(node: ir.Node) -> bool:
    order = list(attribute(node, "perm", []))
    return len(order) >= 2 and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


def _fused(op: Builder, a: ir.Value, b: ir.Value, flips: list[int], alpha: float, like: ir.Value) -> ir.Value:
    attributes = {"transA": flips[0], "transB": flips[1], "alpha": alpha}
    return op.typed_as(op.node("FusedMatMul", [a, b], attributes, domain=CONTRIB_DOMAIN)[0], like)


def _absorb_operands(op: Builder, node: ir.Node) -> ir.Value | None:
    factors, flips, alpha = operands(node), [0, 0], 1.0
    if any(x.dtype != ir.DataType.FLOAT or x.shape is None or x.shape.rank() < 2 for x in factors):
        return None
    for side in (0, 1):
        while producer := factors[side].producer():
            if producer.op_type == "Transpose" and _swaps_last_axes(producer):
                factors[side], flips[side] = producer.inputs[0], 1 - flips[side]
            elif found := scaled(producer):
                factors[side], alpha = found[0], alpha * found[1]
            else:
                break
    return _fused(op, factors[0], factors[1], flips, alpha, node.outputs[0])


def _sole_product(value: ir.Value) -> tuple[list[ir.Value], list[int], float] | None:
    product = produced_by(value, "FusedMatMul")
    if product is None or len(value.uses()) > 1 or value.is_graph_output():
        return None
    return operands(product), [attribute(product, "transA"), attribute(product, "transB")], attribute(product, "alpha")


def _absorb_factor(op: Builder, node: ir.Node) -> ir.Value | None:
    if (found := scaled(node)) and (product := _sole_product(found[0])):
        (a, b), flips, alpha = product
        return _fused(op, a, b, flips, alpha * found[1], node.outputs[0])
    return None


def _absorb_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    if _swaps_last_axes(node) and (product := _sole_product(operands(node)[0])):
        (a, b), flips, alpha = product
        return _fused(op, b, a, [1 - flips[1], 1 - flips[0]], alpha, node.outputs[0])
    return None


def _squared_norm(op: Builder, x: ir.Value, contrib: bool) -> ir.Value:
    size = op.product(op.dims(x))
    if not isinstance(size, int) or size < 1 << 16:
        return op.ReduceSumSquare(x, keepdims=0)
    if not contrib or (width := math.gcd(size, 4096)) < 64:
        return op.ReduceSum(op.ReduceSumSquare(x, [-1]), keepdims=0)  # one long sum would lose digits
    # Many short dot products run on all threads, and round less than one long sum.
    rows = op.reshape(x, [size // width, 1, width])
    squares = _fused(op, rows, rows, [0, 1], 1.0, ir.val("", x.dtype, [size // width, 1, 1]))
    return op.ReduceSum(squares, keepdims=0)
