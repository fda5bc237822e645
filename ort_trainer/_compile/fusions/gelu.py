"""Finds GELU where it is written out, as in older opsets and GPT-2. That costs some twenty passes over memory."""

import math

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import either_order, inputs_of, number_of
from ort_trainer._graph.builder import Builder


def match(op: Builder, node: ir.Node) -> ir.Value | None:
    """Matches the product, in any order, of x, 1/2 and 1 + a curve of x."""
    for inner, outer in either_order(node.outputs[0], "Mul"):
        factors = [outer, *inputs_of(inner, "Mul")]
        if not any(number_of(factor) == 0.5 for factor in factors):
            continue
        curves = [curve for gate in factors for curve, one in either_order(gate, "Add") if number_of(one) == 1]
        for curve in curves:
            for x, approximate in ((_under_erf(curve), "none"), (_under_tanh(curve), "tanh")):
                if x is not None and x in factors and x.shape and x.dtype == ir.DataType.FLOAT:
                    return op.Gelu(x, approximate=approximate)
    return None


def _is_near(value: ir.Value | None, number: float) -> bool:
    return math.isclose(number_of(value) or 0, number, rel_tol=1e-6)


def _scaled_by(value: ir.Value | None, number: float) -> ir.Value | None:
    """Returns x, for x * number."""
    return next((x for x, factor in either_order(value, "Mul") if _is_near(factor, number)), None)


def _under_erf(curve: ir.Value) -> ir.Value | None:
    """Returns x, for erf(x / sqrt(2))."""
    x, root = inputs_of(inputs_of(curve, "Erf")[0], "Div")
    return x if _is_near(root, math.sqrt(2)) else None


def _under_tanh(curve: ir.Value) -> ir.Value | None:
    """Returns x, for tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))."""
    polynomial = _scaled_by(inputs_of(curve, "Tanh")[0], math.sqrt(2 / math.pi))
    for x, term in either_order(polynomial, "Add"):
        base, power = inputs_of(_scaled_by(term, 0.044715), "Pow")
        if base is x and number_of(power) == 3:
            return x
    return None
