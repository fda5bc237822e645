"""Recognizes formulas that are spelled out in simple nodes, among them GELU."""

import math
from typing import Any

import onnx_ir as ir

from ort_trainer._graph import operands, passes, produced_by, scalar_of
from ort_trainer._graph.builder import Builder


def inputs_of(value: ir.Value | None, op_type: str) -> list[Any]:
    """Two inputs of its producer, which are None if that is of another type."""
    return operands(node, 2) if (node := produced_by(value, op_type)) and not node.domain else [None, None]


def either_order(value: ir.Value | None, op_type: str) -> list[list[Any]]:
    inputs = inputs_of(value, op_type)
    return [] if inputs[0] is None else [inputs, inputs[::-1]]


def number_of(value: ir.Value | None) -> float | None:
    return scalar_of(value) if value is not None and value.shape is not None and len(value.shape) <= 1 else None


def is_near(value: ir.Value | None, number: float) -> bool:
    return math.isclose(number_of(value) or 0, number, rel_tol=1e-6)


def fuse_gelu(model: ir.Model) -> None:
    """Older opsets and GPT-2 write it out, which costs some twenty passes over memory with its gradient."""
    passes.rewrite(model, {"Mul": _gelu})


def _gelu(op: Builder, node: ir.Node) -> ir.Value | None:
    """The product, in any order, of x, 1/2 and 1 + a curve of x."""
    for inner, outer in either_order(node.outputs[0], "Mul"):
        factors = [outer, *inputs_of(inner, "Mul")]
        if not any(number_of(factor) == 0.5 for factor in factors):
            continue
        for curve, one in (pair for gate in factors for pair in either_order(gate, "Add")):
            for x, approximate in ((_under_erf(curve), "none"), (_under_tanh(curve), "tanh")):
                if x is not None and number_of(one) == 1 and x in factors and x.shape and x.dtype == ir.DataType.FLOAT:
                    return op.Gelu(x, approximate=approximate)
    return None


def _scaled_by(value: ir.Value | None, number: float) -> ir.Value | None:
    return next((x for x, factor in either_order(value, "Mul") if is_near(factor, number)), None)


def _under_erf(curve: ir.Value) -> ir.Value | None:
    """x, for erf(x / sqrt(2))."""
    x, root = inputs_of(inputs_of(curve, "Erf")[0], "Div")
    return x if is_near(root, math.sqrt(2)) else None


def _under_tanh(curve: ir.Value) -> ir.Value | None:
    """x, for tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))."""
    for x, term in either_order(_scaled_by(inputs_of(curve, "Tanh")[0], math.sqrt(2 / math.pi)), "Add"):
        base, power = inputs_of(_scaled_by(term, 0.044715), "Pow")
        if base is x and number_of(power) == 3:
            return x
    return None
