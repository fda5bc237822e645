"""High-level nodes as our own kernels. Those are for float32 only, and take their settings as constant inputs."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer import _native
from ort_trainer._graph import attribute, operands, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite

_REDUCTIONS = ("none", "mean", "sum")


def kernel(op: Builder, name: str, inputs: Sequence[Any], outputs: int = 1) -> Sequence[ir.Value]:
    results = op.node(name, inputs, outputs=outputs, domain=_native.DOMAIN)
    for result in results:
        result.type = ir.TensorType(ir.DataType.FLOAT)
    return results


def _same_node(op: Builder, node: ir.Node, *settings: Any) -> Sequence[ir.Value]:
    return kernel(op, node.op_type, [*node.inputs, *settings], len(node.outputs))


def _gelu_grad(op: Builder, node: ir.Node) -> Sequence[ir.Value]:
    return _same_node(op, node, [attribute(node, "approximate") == "tanh"])


def _drop(op: Builder, node: ir.Node) -> Sequence[ir.Value]:
    return _same_node(op, node, [attribute(node, "threshold")], attribute(node, "scale"))


def _softmax_grad(op: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    return _same_node(op, node) if attribute(node, "axis") in (-1, op.rank(node.outputs[0]) - 1) else None


def _batch_norm(op: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    has_planes = op.rank(node.outputs[0]) > 2  # without them, a channel's elements lie far apart
    return _same_node(op, node, attribute(node, "epsilon")) if has_planes else None


def _mask(op: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    return kernel(op, "MaskedFill", [*node.inputs, 0.0, [1]]) if op.rank(node.outputs[0]) else None


def _where(op: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    condition, if_true, if_false = operands(node)
    for x, fill, kept in ((if_true, if_false, 1), (if_false, if_true, 0)):
        if x.shape and x.shape == node.outputs[0].shape and fill.shape is not None and not fill.shape.rank():
            return kernel(op, "MaskedFill", [x, condition, fill, [kept]])
    return None


def _loss_inputs(node: ir.Node) -> list[Any]:
    return [*operands(node, 2), [attribute(node, "ignore_index")], [_REDUCTIONS.index(attribute(node, "reduction"))]]


def _cross_entropy(op: Builder, node: ir.Node) -> Sequence[ir.Value]:
    return kernel(op, "CrossEntropy", _loss_inputs(node), outputs=2)


def _cross_entropy_grad(op: Builder, node: ir.Node) -> Sequence[ir.Value]:
    statistics = _cross_entropy(op, node)[1]  # merged with the forward's later
    return kernel(op, "CrossEntropyGrad", [*_loss_inputs(node), statistics, node.inputs[2]])


def _for_float32(rule: Rewrite) -> Rewrite:
    return lambda op, node: rule(op, node) if node.outputs[0].dtype == ir.DataType.FLOAT else None


_RULES: dict[str, Rewrite] = {
    **dict.fromkeys(("SquaredNorm", "ReluGrad", "LayerNormGrad"), _same_node),
    **dict.fromkeys(("BatchNormTraining", "BatchNormGrad"), _batch_norm),
    "Mask": _mask,
    "Where": _where,
    "GeluGrad": _gelu_grad,
    "Drop": _drop,
    "SoftmaxGrad": _softmax_grad,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "CrossEntropyGrad": _cross_entropy_grad,
}
RULES = {op_type: _for_float32(rule) for op_type, rule in _RULES.items()}


def rewrite(model: ir.Model) -> None:
    passes.rewrite(model, RULES)
