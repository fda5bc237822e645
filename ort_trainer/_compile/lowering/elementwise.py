"""Markers, masks and activation gradients as standard operators."""

import math

import numpy as np
import onnx_ir as ir

from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite, first_input


def hardtanh(op: Builder, node: ir.Node) -> ir.Value:
    return op.Clip(node.inputs[0], attribute(node, "low"), attribute(node, "high"))


def huber(op: Builder, node: ir.Node) -> ir.Value:
    error, delta = node.inputs[0], attribute(node, "delta")
    slope = op.Clip(error, -delta, delta)
    return op.Mul(slope, op.Sub(error, op.Mul(slope, 0.5)))


def _selected_mask(op: Builder, node: ir.Node) -> ir.Value:
    grad, keep = node.inputs
    return op.Where(keep, grad, 0.0)


def _multiplied_mask(op: Builder, node: ir.Node) -> ir.Value:
    grad, keep = operands(node)
    if op.rank(grad) <= 1:
        return _selected_mask(op, node)  # too short to gain anything
    return op.Mul(grad, op.cast(keep, grad.dtype))


def _multiplied_relu_grad(op: Builder, node: ir.Node) -> ir.Value:
    grad, y = operands(node)
    if y.dtype != ir.DataType.FLOAT:
        return _selected_relu_grad(op, node)
    # One pass that maps 0 to 0 and every positive normal number to 1.
    return op.Mul(grad, op.HardSigmoid(y, alpha=float(np.finfo(np.float32).max), beta=0.0))


def _selected_relu_grad(op: Builder, node: ir.Node) -> ir.Value:
    grad, y = node.inputs
    return op.Where(op.LessOrEqual(y, 0.0), 0.0, grad)


FAST_MASKS: dict[str, Rewrite] = {"Mask": _multiplied_mask, "ReluGrad": _multiplied_relu_grad}
EXACT_MASKS: dict[str, Rewrite] = {"Mask": _selected_mask, "ReluGrad": _selected_relu_grad}


def _gelu_grad(op: Builder, node: ir.Node) -> ir.Value:
    grad, x = node.inputs
    square = op.Mul(x, x)
    if attribute(node, "approximate") == "tanh":
        # y = x * gate with gate = (1 + tanh(u)) / 2, so dy/dx = gate * (1 + 2 x u' (1 - gate)).
        linear = math.sqrt(2 / math.pi)
        cubic = 0.044715 * math.sqrt(2 / math.pi)
        gate = op.Mul(op.Add(op.Tanh(op.Mul(x, op.Add(op.Mul(square, cubic), linear))), 1.0), 0.5)
        steepness = op.Mul(x, op.Add(op.Mul(square, 6 * cubic), 2 * linear))
        return op.Mul(op.Mul(grad, gate), op.Add(op.Mul(steepness, op.Sub(1.0, gate)), 1.0))
    density = op.Mul(op.Mul(op.Exp(op.Mul(square, -0.5)), x), 1 / math.sqrt(2 * math.pi))
    # On erf's range, this HardSigmoid is (1 + erf) / 2 in one pass.
    cumulative = op.HardSigmoid(op.Erf(op.Mul(x, math.sqrt(0.5))), alpha=0.5, beta=0.5)
    return op.Mul(grad, op.Add(cumulative, density))


def _dropout(op: Builder, node: ir.Node) -> ir.Value:
    x, bits = operands(node)
    # The bits are whole numbers, so this ramp is 1 from the threshold on and 0 below it.
    keep = op.HardSigmoid(op.cast(bits, ir.DataType.FLOAT), alpha=1.0, beta=1.0 - attribute(node, "threshold"))
    return op.Mul(x, op.cast(op.Mul(keep, attribute(node, "scale")), x.dtype))


def _sigmoid(op: Builder, node: ir.Node) -> ir.Value:
    # The runtime's kernel is accurate only to 1e-7 absolute, which the logarithm of a small probability exposes.
    return op.Div(1.0, op.Add(op.Exp(op.Neg(node.inputs[0])), 1.0))


RULES: dict[str, Rewrite] = {
    "StopGradient": first_input,
    "WithZeroSlope": first_input,
    "CustomGradient": lambda op, node: node.inputs[: len(node.outputs)],
    "RecurrentGrad": lambda op, node: node.inputs[-len(node.outputs) :],
    "PaddedEmbedding": lambda op, node: op.Gather(*node.inputs),
    "Hardtanh": hardtanh,
    "Huber": huber,
    "DropoutWithBits": _dropout,
    "GeluGrad": _gelu_grad,
    "Sigmoid": _sigmoid,
}
