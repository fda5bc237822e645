"""Gathers and scatters. Negative indices wrap and repeated ones add up."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule, masked
from ort_trainer._graph import UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import INT64, Builder


def _gather_grad(op: Builder, grad: ir.Value, data: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    dims = op.dims(data)
    count = op.product(op.dims(indices))
    rows = op.reshape(grad, [*dims[:axis], count, *dims[axis + 1 :]])
    flat_indices = op.reshape(op.cast(indices, INT64), [count])
    return op.high_level("GatherGrad", rows, flat_indices, op.shape(dims), like=data, axis=axis)


@gradient_rule("Gather")
def _gather(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    data, indices = operands(node)
    return [_gather_grad(op, grad, data, indices, attribute(node, "axis", 0) % op.rank(data))]


@gradient_rule("PaddedEmbedding")
def _padded_embedding(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    table, indices = operands(node)
    is_real = op.Not(op.Equal(indices, attribute(node, "padding_idx")))
    return [_gather_grad(op, masked(op, grad, op.Unsqueeze(is_real, [-1])), table, indices, 0)]


@gradient_rule("GatherElements")
def _gather_elements(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    data, indices = operands(node)
    return [op.ScatterElements(op.zeros_like(data), indices, grad, axis=attribute(node, "axis", 0), reduction="add")]


@gradient_rule("TopK")
def _top_k(op: Builder, node: ir.Node, grad: ir.Value, _: None = None) -> Gradients:
    zeros = op.zeros_like(operands(node)[0])
    return [op.ScatterElements(zeros, node.outputs[1], grad, axis=attribute(node, "axis", -1))]


@gradient_rule("GatherND")
def _gather_nd(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    data, indices = operands(node)
    *places, depth = op.dims(indices)
    if not isinstance(depth, int):
        raise UnsupportedNodeError("the depth of its indices changes with the batch")
    if batch_axes := attribute(node, "batch_dims", 0):  # spell out the batch's indices
        columns = [
            op.expand(op.reshape(op.positions(size), [size] + [1] * (len(places) - axis)), [*places, 1])
            for axis, size in enumerate(places[:batch_axes])
        ]
        indices = op.reshape(op.Concat(*columns, indices, axis=-1), [*places, batch_axes + depth])
    return [op.ScatterND(op.zeros_like(data), indices, grad, reduction="add")]


@gradient_rule("Compress")
def _compress(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    data, condition = operands(node)
    dims = op.dims(data)
    axis = attribute(node, "axis")
    indices = op.reshape(op.NonZero(condition), [op.dims(grad)[axis or 0]])
    if axis is None:
        return [op.reshape(op.ScatterElements(op.zeros([op.product(dims)], data.dtype), indices, grad), dims)]
    return [_gather_grad(op, grad, data, indices, axis % len(dims))]


@gradient_rule("ScatterElements")
def _scatter_elements(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    data, indices, updates = operands(node)
    axis = attribute(node, "axis", 0)
    reduction = attribute(node, "reduction", "none")

    def picked(x: ir.Value) -> ir.Value:
        return op.GatherElements(x, indices, axis=axis)

    def flags(condition: ir.Value) -> ir.Value:
        return op.cast(condition, grad.dtype)

    if reduction in ("max", "min"):  # ties share the gradient
        result = node.outputs[0]
        stayed, won = flags(op.Equal(data, result)), flags(op.Equal(updates, picked(result)))
        share = op.Div(grad, op.ScatterElements(stayed, indices, won, axis=axis, reduction="add"))
        return [op.Mul(share, stayed), None, op.Mul(picked(share), won)]
    if reduction == "mul":  # as for ReduceProd
        data_zero, update_zero = flags(op.Equal(data, 0.0)), flags(op.Equal(updates, 0.0))
        data, updates = op.Add(data, data_zero), op.Add(updates, update_zero)
        zeros = op.ScatterElements(data_zero, indices, update_zero, axis=axis, reduction="add")
        product = op.Mul(grad, op.ScatterElements(data, indices, updates, axis=axis, reduction="mul"))
        data_grad = op.Mul(op.Div(product, data), flags(op.Equal(zeros, data_zero)))
        return [data_grad, None, op.Mul(op.Div(picked(product), updates), flags(op.Equal(picked(zeros), update_zero)))]
    kept = op.ScatterElements(grad, indices, op.zeros_like(updates), axis=axis) if reduction == "none" else grad
    return [kept, None, picked(grad)]


@gradient_rule("ScatterND")
def _scatter_nd(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    _, indices, updates = operands(node)
    reduction = attribute(node, "reduction", "none")
    if reduction not in ("none", "add"):
        raise UnsupportedNodeError(f"the gradient of a scatter that reduces by {reduction} is not built")
    kept = op.ScatterND(grad, indices, op.zeros_like(updates)) if reduction == "none" else grad
    return [kept, None, op.GatherND(grad, indices)]
