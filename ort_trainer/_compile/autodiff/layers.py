"""The composites of a transformer's layers, other than attention. Their gradients read only the inputs."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule, unbroadcast
from ort_trainer._compile.fusions.rotary import partners, turned_part
from ort_trainer._graph import DOMAIN, attribute, operands
from ort_trainer._graph.builder import Builder


@gradient_rule("GatedUnit", "RmsNorm")
def _by_its_composite(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    inputs = operands(node)
    results = op.node(f"{node.op_type}Grad", [grad, *inputs], node.attributes, outputs=len(inputs), domain=DOMAIN)
    return [op.typed_as(result, x) for result, x in zip(results, inputs, strict=True)]


@gradient_rule("Rotary")
def _rotary(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, cos, sin = operands(node)
    is_interleaved = attribute(node, "is_interleaved")
    grad_x = op.high_level("Rotary", grad, cos, partners(op, sin, is_interleaved), like=x, **node.attributes)
    grad, x = turned_part(op, grad, cos), turned_part(op, x, cos)
    grad_cos = op.typed_as(op.Mul(grad, x), x)
    grad_sin = op.typed_as(op.Mul(grad, partners(op, x, is_interleaved)), x)
    return [grad_x, unbroadcast(op, grad_cos, cos), unbroadcast(op, grad_sin, sin)]
