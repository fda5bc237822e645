"""Elementwise arithmetic and elementary functions."""

import functools
import math

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, derivative, gradient_rule, masked, sign
from ort_trainer._graph import attribute, operands, scalar_of
from ort_trainer._graph.builder import Builder

derivative("Abs", lambda op, x, y: sign(op, x))
derivative("Exp", lambda op, x, y: y)
derivative("Reciprocal", lambda op, x, y: op.Neg(op.Mul(y, y)))
derivative("Erf", lambda op, x, y: op.Mul(op.Exp(op.Neg(op.Mul(x, x))), 2 / math.sqrt(math.pi)))
derivative("Sin", lambda op, x, y: op.Cos(x))
derivative("Cos", lambda op, x, y: op.Neg(op.Sin(x)))
derivative("Tan", lambda op, x, y: op.Add(op.Mul(y, y), 1.0))
derivative("Asin", lambda op, x, y: op.Div(1.0, op.Sqrt(op.Sub(1.0, op.Mul(x, x)))))
derivative("Acos", lambda op, x, y: op.Div(-1.0, op.Sqrt(op.Sub(1.0, op.Mul(x, x)))))
derivative("Atan", lambda op, x, y: op.Div(1.0, op.Add(op.Mul(x, x), 1.0)))
derivative("Sinh", lambda op, x, y: op.Cosh(x))
derivative("Cosh", lambda op, x, y: op.Sinh(x))
derivative("Asinh", lambda op, x, y: op.Div(1.0, op.Sqrt(op.Add(op.Mul(x, x), 1.0))))
derivative("Acosh", lambda op, x, y: op.Div(1.0, op.Sqrt(op.Sub(op.Mul(x, x), 1.0))))
derivative("Atanh", lambda op, x, y: op.Div(1.0, op.Sub(1.0, op.Mul(x, x))))


@gradient_rule("Identity")
def _identity(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [grad]


@gradient_rule("Cast")
def _cast(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.cast(grad, operands(node)[0].dtype)]


@gradient_rule("Floor", "Ceil", "Round", "Sign")
def _piecewise_constant(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # Zeros rather than no gradient: as in PyTorch, the weights before it still decay.
    return [op.zeros_like(grad)]


@gradient_rule("Neg")
def _neg(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Neg(grad)]


@gradient_rule("Log")
def _log(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Div(grad, node.inputs[0])]


@gradient_rule("Sqrt")
def _sqrt(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Div(grad, op.Mul(node.outputs[0], 2.0))]


@gradient_rule("Add", "Sum", broadcasts=True)
def _add(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [grad] * len(node.inputs)


@gradient_rule("Mean", broadcasts=True)
def _mean(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return _add(op, node, op.Div(grad, float(len(node.inputs))))


@gradient_rule("Sub", broadcasts=True)
def _sub(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [grad, op.Neg(grad)]


@gradient_rule("Mul", broadcasts=True)
def _mul(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.typed_as(op.Mul(grad, other), grad) for other in reversed(node.inputs)]


@gradient_rule("Div", broadcasts=True)
def _div(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # d(a/b)/db = -y/b. Reusing y avoids b*b, which overflows early.
    scaled = op.typed_as(op.Div(grad, node.inputs[1]), grad)
    return [scaled, op.Neg(op.Mul(scaled, node.outputs[0]))]


@gradient_rule("Mod", broadcasts=True)
def _mod(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    dividend, divisor = node.inputs
    quotient = op.Round(op.Div(op.Sub(dividend, node.outputs[0]), divisor))
    return [grad, op.Neg(op.Mul(grad, quotient))]


@gradient_rule("Pow", broadcasts=True)
def _pow(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    base, exponent = operands(node)
    power = scalar_of(exponent)
    if power == 0:
        return [op.zeros_like(grad)]
    if power is not None:
        # The runtime's Pow is fast only for squares and cubes.
        lowered = base if power == 2 else op.Pow(base, float(power - 1))
        return [op.Mul(grad, op.Mul(lowered, float(power)))]
    base, exponent = op.cast(base, grad.dtype), op.cast(exponent, grad.dtype)
    base_slope = op.Where(op.Equal(exponent, 0.0), 0.0, op.Mul(exponent, op.Pow(base, op.Sub(exponent, 1.0))))
    # PyTorch takes the limit 0 for y * log(base) at base 0.
    at_limit = op.And(op.Equal(base, 0.0), op.GreaterOrEqual(exponent, 0.0))
    exponent_slope = op.Where(at_limit, 0.0, op.Mul(node.outputs[0], op.Log(base)))
    return [op.Mul(grad, base_slope), op.cast(op.Mul(grad, exponent_slope), operands(node)[1].dtype)]


@gradient_rule("Max", "Min", broadcasts=True)
def _extreme(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # Tied inputs share the gradient equally, as in torch.maximum.
    winners = [op.Equal(value, node.outputs[0]) for value in node.inputs]
    share = op.Div(grad, functools.reduce(op.Add, (op.cast(winner, grad.dtype) for winner in winners)))
    return [masked(op, op.typed_as(share, grad), winner) for winner in winners]


@gradient_rule("Where", broadcasts=True)
def _where(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    condition = operands(node)[0]
    return [None, masked(op, grad, condition), masked(op, grad, op.Not(condition))]


@gradient_rule("Clip", broadcasts=True)
def _clip(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # The bounds themselves pass the gradient, as in torch.clamp up to PyTorch 2.13. See operators/clamping.py.
    x, low, high = operands(node, 3)
    y = node.outputs[0]
    is_kept = op.Equal(x, y)
    is_raised = op.Less(x, y)
    is_lowered = op.Greater(x, y)
    if low is not None and high is not None and None in (scalar_of(low), scalar_of(high)):
        # Where the bounds cross, the upper one is the result.
        is_crossed = op.Less(high, low)
        is_kept = op.And(is_kept, op.Not(is_crossed))
        is_raised = op.And(is_raised, op.Less(low, high))
        is_lowered = op.Or(is_lowered, is_crossed)
    return [masked(op, grad, keep) for keep in (is_kept, is_raised, is_lowered)]


@gradient_rule("Trilu")
def _trilu(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.Trilu(grad, *node.inputs[1:], upper=attribute(node, "upper", 1))]
