"""Finds x / sqrt(mean(x^2) + epsilon) over the last axis, with or without a scale, and makes an RmsNorm of it."""

import numpy as np
import onnx_ir as ir

from ort_trainer._compile.fusions.matching import averaged, either_order, inputs_of, number_of, private_producer
from ort_trainer._graph import attribute, constant_of, operands
from ort_trainer._graph.builder import Builder

OPERATORS = ("Mul", "Div", "Add", "Pow", "Sqrt", "Reciprocal", "ReduceMean")


def match(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the product or quotient of x and the root. The scale is all ones."""
    if node.op_type == "Div":
        x, root = operands(node)
        readings = [(x, inputs_of(root, "Sqrt")[0])]
    else:
        readings = [(x, _under_inverse_root(factor)) for x, factor in either_order(node.outputs[0], "Mul")]
    for x, radicand in readings:
        for mean, epsilon in either_order(radicand, "Add"):
            is_norm = _is_square(averaged(mean), x) and (number_of(epsilon) or 0) > 0
            if is_norm and x.dtype == ir.DataType.FLOAT and isinstance(width := x.shape[-1], int) and width:
                ones = op.constant(np.ones(width), x.dtype)
                return op.high_level("RmsNorm", x, ones, like=x, epsilon=number_of(epsilon))
    return None


def match_scale(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the product of such an RmsNorm with a vector."""
    for normal, scale in either_order(node.outputs[0], "Mul"):
        norm = private_producer(normal, "RmsNorm")
        if norm is None or scale.shape is None or op.dims(scale) != op.dims(normal)[-1:]:
            continue
        x, first_scale = operands(norm)
        if is_unscaled(first_scale):
            return op.high_level("RmsNorm", x, scale, like=x, epsilon=attribute(norm, "epsilon"))
    return None


def is_unscaled(scale: ir.Value) -> bool:
    known = constant_of(scale)
    return known is not None and bool((known == 1).all())


def _under_inverse_root(value: ir.Value) -> ir.Value | None:
    """Returns x, for 1 / sqrt(x)."""
    base, power = inputs_of(value, "Pow")
    one, divisor = inputs_of(value, "Div")
    root = divisor if number_of(one) == 1 else inputs_of(value, "Reciprocal")[0]
    radicand: ir.Value | None = base if number_of(power) == -0.5 else inputs_of(root, "Sqrt")[0]
    return radicand


def _is_square(value: ir.Value | None, x: ir.Value) -> bool:
    base, power = inputs_of(value, "Pow")
    return (base is x and number_of(power) == 2) or inputs_of(value, "Mul") == [x, x]
