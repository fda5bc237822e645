"""Activation functions. At each kink the slope is the one PyTorch takes."""

import math

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, derivative, gradient_rule, masked
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder

derivative("Sigmoid", lambda op, x, y: op.Mul(y, op.Sub(1.0, y)))
derivative("Tanh", lambda op, x, y: op.Sub(1.0, op.Mul(y, y)))
derivative("Softsign", lambda op, x, y: op.Pow(op.Sub(1.0, op.Abs(y)), 2.0))
derivative("Softplus", lambda op, x, y: op.Sigmoid(x))


def _is_positive(op: Builder, x: ir.Value) -> ir.Value:
    return op.cast(op.Greater(x, 0.0), x.dtype)


def _between(op: Builder, x: ir.Value, low: float, high: float) -> ir.Value:
    """Tests for low < x < high. An infinite bound stands for none, so an infinite element lies within it."""
    if high == math.inf:
        return op.Greater(x, low)
    if low == -math.inf:
        return op.Less(x, high)
    return op.And(op.Greater(x, low), op.Less(x, high))


@gradient_rule("Relu")
def _relu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.high_level("ReluGrad", grad, node.outputs[0], like=grad)]


@gradient_rule("Gelu")
def _gelu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    approximate = attribute(node, "approximate", "none")
    return [op.high_level("GeluGrad", grad, node.inputs[0], like=grad, approximate=approximate)]


@gradient_rule("LeakyRelu")
def _leaky_relu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    alpha = attribute(node, "alpha", 0.01)
    return [op.Mul(grad, op.Add(op.Mul(_is_positive(op, operands(node)[0]), 1.0 - alpha), alpha))]


@gradient_rule("PRelu", broadcasts=True)
def _prelu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, slope = operands(node)
    passed = op.Mul(grad, _is_positive(op, x))
    leaked = op.Sub(grad, passed)
    return [op.typed_as(op.Add(passed, op.Mul(leaked, slope)), grad), op.Mul(leaked, x)]


def _exponential_unit_slope(op: Builder, x: ir.Value, alpha: float, rate: float = 1.0) -> ir.Value:
    """Returns 1 above zero, and alpha * exp(rate * x) below."""
    decayed = op.Exp(op.Mul(op.Clip(x, None, 0.0), rate))
    return op.Add(op.Mul(decayed, alpha), op.Mul(_is_positive(op, x), 1.0 - alpha))


@gradient_rule("Elu")
def _elu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Mul(grad, _exponential_unit_slope(op, operands(node)[0], attribute(node, "alpha", 1.0)))]


@gradient_rule("Celu")
def _celu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Mul(grad, _exponential_unit_slope(op, operands(node)[0], 1.0, 1 / attribute(node, "alpha", 1.0)))]


@gradient_rule("Selu")
def _selu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    slope = _exponential_unit_slope(op, operands(node)[0], attribute(node, "alpha", 1.6732631921768188))
    return [op.Mul(grad, op.Mul(slope, attribute(node, "gamma", 1.0507010221481323)))]


@gradient_rule("Hardtanh")
def _hardtanh(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # Unlike Clip, it passes no gradient at the bounds. Reading the output lets the input go early.
    return [masked(op, grad, _between(op, node.outputs[0], attribute(node, "low"), attribute(node, "high")))]


@gradient_rule("HardSigmoid")
def _hard_sigmoid(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [masked(op, op.Mul(grad, attribute(node, "alpha", 0.2)), _between(op, node.outputs[0], 0.0, 1.0))]


@gradient_rule("HardSwish")
def _hard_swish(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x = operands(node)[0]
    inner = op.Mul(op.Add(op.Div(x, 3.0), 0.5), op.cast(_between(op, x, -3.0, 3.0), x.dtype))
    return [op.Mul(grad, op.Add(inner, op.cast(op.GreaterOrEqual(x, 3.0), x.dtype)))]


@gradient_rule("Mish")
def _mish(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x = operands(node)[0]
    gate = op.Tanh(op.Softplus(x))
    gate_slope = op.Mul(op.Sub(1.0, op.Mul(gate, gate)), op.Sigmoid(x))
    return [op.Mul(grad, op.Add(gate, op.Mul(x, gate_slope)))]


@gradient_rule("ThresholdedRelu")
def _thresholded_relu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [masked(op, grad, op.Greater(node.inputs[0], attribute(node, "alpha", 1.0)))]


@gradient_rule("Shrink")
def _shrink(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [masked(op, grad, op.Greater(op.Abs(node.inputs[0]), attribute(node, "lambd", 0.5)))]


@gradient_rule("DropoutWithBits")
def _dropout(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.high_level("DropoutWithBits", grad, node.inputs[1], like=grad, **node.attributes)]
