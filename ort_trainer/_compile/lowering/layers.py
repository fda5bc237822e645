"""RMSNorm, rotary embeddings and gated units as standard operators, and as composites that other rules expand."""

import onnx_ir as ir

from ort_trainer._compile.fusions.rms_norm import is_unscaled
from ort_trainer._compile.fusions.rotary import partners, turned_part
from ort_trainer._graph import attribute, operands, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._native.table import FactorPlace, GateCurve


def expand_layers(model: ir.Model) -> None:
    if any(node.op_type in _RULES for node in model.graph):
        passes.rewrite(model, _RULES)


def _inverse_root(op: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return op.Reciprocal(op.Sqrt(op.Add(op.ReduceMean(op.Mul(x, x), [-1]), attribute(node, "epsilon"))))


def _times_scale(op: Builder, x: ir.Value, scale: ir.Value) -> ir.Value:
    return x if is_unscaled(scale) else op.Mul(x, scale)


def _rms_norm(op: Builder, node: ir.Node) -> ir.Value:
    x, scale = operands(node)
    return _times_scale(op, op.Mul(x, _inverse_root(op, node, x)), scale)


def _rms_norm_grad(op: Builder, node: ir.Node) -> list[ir.Value]:
    # With h = grad * scale: dx = (h - normal * mean(h * normal)) / root.
    grad, x, scale = operands(node)
    inverse = _inverse_root(op, node, x)
    normal = op.Mul(x, inverse)
    scaled = _times_scale(op, grad, scale)
    grad_x = op.Mul(op.Sub(scaled, op.Mul(normal, op.ReduceMean(op.Mul(scaled, normal), [-1]))), inverse)
    return [grad_x, op.sum(op.Mul(grad, normal), range(op.rank(x) - 1))]


def _rotary(op: Builder, node: ir.Node) -> ir.Value:
    x, cos, sin = operands(node)
    part = turned_part(op, x, cos)
    turned = op.Add(op.Mul(part, cos), op.Mul(partners(op, part, attribute(node, "is_interleaved")), sin))
    if part is x:
        return turned
    return op.Concat(turned, op.Slice(x, [op.dims(part)[-1]], [op.dims(x)[-1]], [-1]), axis=-1)


def _unit_operands(
    op: Builder, node: ir.Node, x: ir.Value, factor: ir.Value | None
) -> tuple[ir.Value, ir.Value | None]:
    if not (place := attribute(node, "factor_place")):
        return x, factor
    half = int(str(op.dims(x)[-1])) // 2
    first, second = op.node("Split", [x, [half, half]], {"axis": -1}, outputs=2)
    return (first, second) if place == FactorPlace.SECOND_HALF else (second, first)


def _approximation(node: ir.Node) -> str:
    return "tanh" if attribute(node, "curve") == GateCurve.TANH_GELU else "none"


def _steepened(op: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    steepness = attribute(node, "steepness", 1.0)
    return x if steepness == 1 else op.Mul(x, steepness)


def _activation(op: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    if attribute(node, "curve") == GateCurve.SILU:
        return op.Mul(x, op.Sigmoid(_steepened(op, node, x)))
    return op.Gelu(x, approximate=_approximation(node))


def _activation_grad(op: Builder, node: ir.Node, grad: ir.Value, x: ir.Value) -> ir.Value:
    if attribute(node, "curve") != GateCurve.SILU:
        return op.high_level("GeluGrad", grad, x, like=x, approximate=_approximation(node))
    argument = _steepened(op, node, x)
    share = op.Sigmoid(argument)
    return op.Mul(grad, op.Add(share, op.Mul(op.Mul(argument, share), op.Sub(1.0, share))))


def _gated_unit(op: Builder, node: ir.Node) -> ir.Value:
    x, factor = _unit_operands(op, node, *operands(node, 2))
    activated = _activation(op, node, x)
    return activated if factor is None else op.Mul(activated, factor)


def _gated_unit_grad(op: Builder, node: ir.Node) -> list[ir.Value]:
    grad, *inputs = operands(node, 3)
    x, factor = _unit_operands(op, node, *inputs)
    if factor is None:
        return [_activation_grad(op, node, grad, x)]
    grads = [_activation_grad(op, node, op.Mul(grad, factor), x), op.Mul(grad, _activation(op, node, x))]
    if place := attribute(node, "factor_place"):
        return [op.Concat(*(grads if place == FactorPlace.SECOND_HALF else grads[::-1]), axis=-1)]
    return grads


_RULES: dict[str, passes.Rewrite] = {
    "GatedUnit": _gated_unit,
    "GatedUnitGrad": _gated_unit_grad,
    "RmsNorm": _rms_norm,
    "RmsNormGrad": _rms_norm_grad,
    "Rotary": _rotary,
}
