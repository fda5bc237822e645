"""Folds the reshapes, transposes and scale factors around matrix products into them."""

import math
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import scaled
from ort_trainer._compile.views import has_shape_of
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
    return x if has_shape_of(x, node.outputs[0]) else None


def _swaps_last_axes(node: ir.Node) -> bool:
    order = list(attribute(node, "perm", []))
    return len(order) >= 2 and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


class _Product(NamedTuple):
    """The arguments of the runtime's FusedMatMul."""

    a: ir.Value
    b: ir.Value
    flips_a: bool = False
    flips_b: bool = False
    alpha: float = 1.0

    def add_node(self, op: Builder, like: ir.Value) -> ir.Value:
        attributes = {"transA": int(self.flips_a), "transB": int(self.flips_b), "alpha": self.alpha}
        return op.typed_as(op.node("FusedMatMul", [self.a, self.b], attributes, domain=CONTRIB_DOMAIN)[0], like)


def _absorb_operands(op: Builder, node: ir.Node) -> ir.Value | None:
    factors = operands(node)
    if any(x.dtype != ir.DataType.FLOAT or x.shape is None or x.shape.rank() < 2 for x in factors):
        return None
    flips = [False, False]
    alpha = 1.0
    for side in (0, 1):
        while producer := factors[side].producer():
            if producer.op_type == "Transpose" and _swaps_last_axes(producer):
                factors[side] = producer.inputs[0]
                flips[side] = not flips[side]
            elif found := scaled(producer):
                factors[side], factor = found
                alpha *= factor
            else:
                break
    return _Product(factors[0], factors[1], flips[0], flips[1], alpha).add_node(op, node.outputs[0])


def _sole_product(value: ir.Value) -> _Product | None:
    """Returns the product that computes the value, if only one node reads that."""
    node = produced_by(value, "FusedMatMul")
    if node is None or len(value.uses()) > 1 or value.is_graph_output():
        return None
    a, b = operands(node)
    return _Product(a, b, attribute(node, "transA"), attribute(node, "transB"), attribute(node, "alpha"))


def _absorb_factor(op: Builder, node: ir.Node) -> ir.Value | None:
    if (found := scaled(node)) and (product := _sole_product(found[0])):
        return product._replace(alpha=product.alpha * found[1]).add_node(op, node.outputs[0])
    return None


def _absorb_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    if _swaps_last_axes(node) and (product := _sole_product(operands(node)[0])):
        flipped = _Product(product.b, product.a, not product.flips_b, not product.flips_a, product.alpha)
        return flipped.add_node(op, node.outputs[0])
    return None


def _squared_norm(op: Builder, x: ir.Value, contrib: bool) -> ir.Value:
    size = op.product(op.dims(x))
    if not isinstance(size, int) or size < 1 << 16:
        return op.ReduceSumSquare(x, keepdims=0)
    if not contrib or (width := math.gcd(size, 4096)) < 64:
        return op.ReduceSum(op.ReduceSumSquare(x, [-1]), keepdims=0)  # one long sum would lose digits
    # Many short dot products run on all threads, and round less than one long sum.
    rows = op.reshape(x, [size // width, 1, width])
    squares = _Product(rows, rows, flips_b=True).add_node(op, ir.val("", x.dtype, [size // width, 1, 1]))
    return op.ReduceSum(squares, keepdims=0)
