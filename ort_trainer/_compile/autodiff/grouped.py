"""The products of a mixture of experts. The gradients of each are such products again."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder


@gradient_rule("GroupedGemm")
def _grouped_gemm(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # `sparse` is the position of the factor that is a gradient, and so may have many rows of zeros.
    x, weights, ends = operands(node)
    flips = attribute(node, "flip_weights", 0)
    factors = (grad, x) if flips else (x, grad)
    return [
        op.high_level("GroupedGemm", grad, weights, ends, like=x, flip_weights=1 - flips, sparse=0),
        op.high_level("GroupedOuter", *factors, ends, like=weights, sparse=1 - flips),
    ]


@gradient_rule("GroupedOuter")
def _grouped_outer(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    left, right, ends = operands(node)
    return [
        op.high_level("GroupedGemm", right, grad, ends, like=left, flip_weights=1),
        op.high_level("GroupedGemm", left, grad, ends, like=right, flip_weights=0),
    ]
