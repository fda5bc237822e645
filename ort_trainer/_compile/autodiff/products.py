"""Matrix products."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule, unbroadcast
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder


@gradient_rule("Gemm", broadcasts=True)
def _gemm(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    a, b, bias = operands(node, 3)
    flip_a, flip_b = attribute(node, "transA", 0), attribute(node, "transB", 0)
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    if flip_a:
        grad_a = op.Gemm(b, grad, transA=flip_b, transB=1, alpha=alpha)
    else:
        grad_a = op.Gemm(grad, b, transB=1 - flip_b, alpha=alpha)
    if flip_b:
        grad_b = op.Gemm(grad, a, transA=1, transB=flip_a, alpha=alpha)
    else:
        grad_b = op.Gemm(a, grad, transA=1 - flip_a, alpha=alpha)
    grad_bias = None if bias is None else grad if beta == 1 else op.Mul(grad, beta)
    return [op.typed_as(grad_a, a), op.typed_as(grad_b, b), grad_bias]


@gradient_rule("MatMul")
def _matmul(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    a, b = operands(node)
    a_dims, b_dims, dims = op.dims(a), op.dims(b), op.dims(grad)
    # Vectors take part as one-column and one-row matrices.
    if len(b_dims) == 1:
        b, dims = op.reshape(b, [*b_dims, 1]), [*dims, 1]
    if len(a_dims) == 1:
        a, dims = op.reshape(a, [1, *a_dims]), [*dims[:-1], 1, dims[-1]]
    if op.rank(b) == 2:
        # With the batch axes flattened, the gradient of a shared matrix is one product instead of a sum of many.
        rows = op.product(dims[:-1])
        grad = op.reshape(grad, [rows, dims[-1]])
        grad_a = op.Gemm(grad, b, transB=1)
        grad_b = op.Gemm(op.reshape(a, [rows, a_dims[-1]]), grad, transA=1)
    else:
        grad = op.reshape(grad, dims)
        grad_a, grad_b = op.MatMul(grad, op.swap(b, -1, -2)), op.MatMul(op.swap(a, -1, -2), grad)
        for product, factor in ((grad_a, a), (grad_b, b)):
            product.shape = ir.Shape(dims[:-2] + op.dims(factor)[-2:])
        grad_a, grad_b = unbroadcast(op, grad_a, a), unbroadcast(op, grad_b, b)
    return [op.reshape(grad_a, a_dims), op.reshape(grad_b, b_dims)]
