"""Matrix products and attention."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule, unbroadcast
from ort_trainer._compile.fusions.attention_node import Attention, Change
from ort_trainer._graph import DOMAIN, attribute, operands
from ort_trainer._graph.builder import Builder


@gradient_rule("Gemm", broadcasts=True)
def _gemm(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    a, b = operands(node, 2)
    flip_a = attribute(node, "transA", 0)
    flip_b = attribute(node, "transB", 0)
    alpha = attribute(node, "alpha", 1.0)
    beta = attribute(node, "beta", 1.0)
    if flip_a:
        grad_a = op.Gemm(b, grad, transA=flip_b, transB=1, alpha=alpha)
    else:
        grad_a = op.Gemm(grad, b, transB=1 - flip_b, alpha=alpha)
    if flip_b:
        grad_b = op.Gemm(grad, a, transA=1, transB=flip_a, alpha=alpha)
    else:
        grad_b = op.Gemm(a, grad, transA=1 - flip_a, alpha=alpha)
    grad_bias = grad if beta == 1 else op.Mul(grad, beta)
    return [op.typed_as(grad_a, a), op.typed_as(grad_b, b), grad_bias]


@gradient_rule("MatMul")
def _matmul(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    a, b = operands(node)
    a_dims, b_dims = op.dims(a), op.dims(b)
    dims = op.dims(grad)
    # Vectors take part as one-column and one-row matrices.
    if len(b_dims) == 1:
        b = op.reshape(b, [*b_dims, 1])
        dims = [*dims, 1]
    if len(a_dims) == 1:
        a = op.reshape(a, [1, *a_dims])
        dims = [*dims[:-1], 1, dims[-1]]
    if op.rank(b) == 2:
        # With the batch axes flattened, the gradient of a shared matrix is one product instead of a sum of many.
        rows = op.product(dims[:-1])
        grad = op.reshape(grad, [rows, dims[-1]])
        grad_a = op.Gemm(grad, b, transB=1)
        grad_b = op.Gemm(op.reshape(a, [rows, a_dims[-1]]), grad, transA=1)
    else:
        grad = op.reshape(grad, dims)
        grad_a = op.MatMul(grad, op.swap(b, -1, -2))
        grad_b = op.MatMul(op.swap(a, -1, -2), grad)
        for product, factor in ((grad_a, a), (grad_b, b)):
            product.shape = ir.Shape(dims[:-2] + op.dims(factor)[-2:])
        grad_a = unbroadcast(op, grad_a, a)
        grad_b = unbroadcast(op, grad_b, b)
    return [op.reshape(grad_a, a_dims), op.reshape(grad_b, b_dims)]


@gradient_rule("FusedAttention")
def _attention(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    # The gradient's node finds all else from the result, which is always a kernel's.
    attention = Attention.of(node)
    *grads, grad_scores = op.node("FusedAttentionGrad", [grad, node.outputs[0]], outputs=4, domain=DOMAIN)
    grad_scores.type = grad.type
    grad_scores.shape = ir.Shape([*op.dims(attention.q)[:-1], op.dims(attention.flipped_k)[-1]])
    biases = [unbroadcast(op, grad_scores, x) if change is Change.ADD else None for change, x, _ in attention.steps]
    return [*grads, None, None, *biases]  # a node whose row factors or scale need gradients has been expanded
