"""Finds the layers that older opsets had to spell out, so that they get the kernels of a module's layers."""

import math
from typing import Any

import onnx_ir as ir

from ort_trainer._graph import attribute, constant_of, operands, passes, produced_by, scalar_of
from ort_trainer._graph.builder import Builder


def fuse_layers(model: ir.Model) -> None:
    """Equal computations must have been merged."""
    passes.rewrite(model, {"Add": lambda op, node: _layer_norm(op, node) or _linear(op, node), "Mul": _gelu})


def _inputs_of(value: ir.Value | None, op_type: str) -> list[Any]:
    """Two inputs of its producer, which are None if that is of another type."""
    return operands(node, 2) if (node := produced_by(value, op_type)) and not node.domain else [None, None]


def _either_order(value: ir.Value | None, op_type: str) -> list[list[Any]]:
    inputs = _inputs_of(value, op_type)
    return [] if inputs[0] is None else [inputs, inputs[::-1]]


def _number(value: ir.Value | None) -> float | None:
    return scalar_of(value) if value is not None and value.shape is not None and len(value.shape) <= 1 else None


def _is_near(value: ir.Value | None, number: float) -> bool:
    return math.isclose(_number(value) or 0, number, rel_tol=1e-6)


def _averaged(value: ir.Value | None) -> ir.Value | None:
    """x, if the value is its mean over the last axis."""
    x, axes = _inputs_of(value, "ReduceMean")
    if (known := constant_of(axes)) is None or not x.shape or known.tolist() not in ([-1], [len(x.shape) - 1]):
        return None
    return x if attribute(value.producer(), "keepdims", 1) else None  # type: ignore[union-attr,arg-type]


def _layer_norm(op: Builder, node: ir.Node) -> ir.Value | None:
    for scaled, bias in _either_order(node.outputs[0], "Add"):
        for normal, scale in _either_order(scaled, "Mul"):
            centered, deviation = _inputs_of(normal, "Div")
            x, mean = _inputs_of(centered, "Sub")
            variance, epsilon = _inputs_of(_inputs_of(deviation, "Sqrt")[0], "Add")
            base, power = _inputs_of(_averaged(variance), "Pow")
            is_norm = x is not None and _averaged(mean) is x and base is centered and _number(power) == 2
            if is_norm and _number(epsilon) and op.dims(scale) == op.dims(bias) == op.dims(x)[-1:]:
                return op.LayerNormalization(x, scale, bias, axis=-1, epsilon=_number(epsilon))
    return None


def _linear(op: Builder, node: ir.Node) -> ir.Value | None:
    for product, bias in _either_order(node.outputs[0], "Add"):
        x, weight = _inputs_of(product, "MatMul")
        if x is None or x.dtype != ir.DataType.FLOAT or len(product.uses()) > 1 or product.is_graph_output():
            continue
        if op.rank(weight) == 2 <= op.rank(x) and op.dims(bias) == op.dims(weight)[1:]:
            rows = op.reshape(x, [op.product(op.dims(x)[:-1]), op.dims(weight)[0]])
            return op.reshape(op.Gemm(rows, weight, bias), op.dims(x)[:-1] + op.dims(bias))
    return None


def _gelu(op: Builder, node: ir.Node) -> ir.Value | None:
    """The product, in any order, of x, 1/2 and 1 + erf(x / sqrt(2))."""
    for inner, outer in _either_order(node.outputs[0], "Mul"):
        factors = [outer, *_inputs_of(inner, "Mul")]
        for gate in factors:
            for curve, one in _either_order(gate, "Add"):
                x, root = _inputs_of(_inputs_of(curve, "Erf")[0], "Div")
                is_gate = x is not None and _number(one) == 1 and _is_near(root, math.sqrt(2))
                if is_gate and x in factors and any(_number(factor) == 0.5 for factor in factors) and op.rank(x):
                    return op.Gelu(x)
    return None
