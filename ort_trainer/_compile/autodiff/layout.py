"""Operators that rearrange, repeat, cut or pad a tensor."""

import numpy as np
import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, constant_axes, gradient_rule
from ort_trainer._graph import Dim, attribute, constant_of, operands
from ort_trainer._graph.builder import INT64, Builder


@gradient_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.reshape(grad, op.dims(operands(node)[0]))]


@gradient_rule("Transpose")
def _transpose(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    order = list(attribute(node, "perm", reversed(range(op.rank(grad)))))
    return [op.transpose(grad, map(order.index, range(len(order))))]


@gradient_rule("Expand", broadcasts=True)
def _expand(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [grad]


@gradient_rule("Tile")
def _tile(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, repeats = operands(node)
    pairs = op.Concat(op.Unsqueeze(repeats, [1]), op.Unsqueeze(op.shape(op.dims(x)), [1]), axis=1)
    copies = op.Reshape(grad, op.Reshape(pairs, [-1]), allowzero=1)
    return [op.sum(copies, range(0, 2 * op.rank(x), 2))]


@gradient_rule("Concat")
def _concat(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    axis = attribute(node, "axis")
    sizes = op.shape(op.dims(value)[axis] for value in operands(node))
    return op.node("Split", [grad, sizes], {"axis": axis}, outputs=len(node.inputs))


@gradient_rule("Split")
def _split(op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
    parts = [op.zeros_like(part) if grad is None else grad for part, grad in zip(node.outputs, grads, strict=True)]
    return [op.Concat(*parts, axis=attribute(node, "axis", 0))]


@gradient_rule("DepthToSpace")
def _depth_to_space(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    block = attribute(node, "blocksize")
    dims = op.dims(operands(node)[0])
    cells = op.reshape(grad, [dims[0], op.dims(grad)[1], dims[2], block, dims[3], block])
    order = [0, 1, 3, 5, 2, 4] if attribute(node, "mode", "DCR") == "CRD" else [0, 3, 5, 1, 2, 4]
    return [op.reshape(op.transpose(cells, order), dims)]


@gradient_rule("SpaceToDepth")
def _space_to_depth(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.DepthToSpace(grad, blocksize=attribute(node, "blocksize"), mode="DCR")]


@gradient_rule("ReverseSequence")
def _reverse_sequence(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    return [op.ReverseSequence(grad, node.inputs[1], **node.attributes)]


def _sent_back(op: Builder, grad: ir.Value, sources: ir.Value, axis: int, size: Dim) -> ir.Value:
    """Returns the gradient of taking the positions `sources` along an axis of length `size`."""
    dims = op.dims(grad)
    sources.shape = ir.Shape([dims[axis]])
    dims[axis] = size
    like = ir.val("", grad.dtype, ir.Shape(dims))
    return op.high_level("GatherGrad", grad, sources, op.shape(dims), like=like, axis=axis)


def _fixed_pads(dims: list[Dim], part_dims: list[Dim], starts: np.ndarray | None, axes: list[int]) -> list[int] | None:
    """Returns the pads that lead from a slice back to the whole, if they are the same in every run."""
    pads = [0] * (2 * len(dims))
    for index, axis in enumerate(axes):
        size, length = dims[axis], part_dims[axis]
        if starts is None or not isinstance(size, int) or not isinstance(length, int):
            return None
        pads[axis] = slice(int(starts[index]), None).indices(size)[0]
        pads[len(dims) + axis] = size - pads[axis] - length
    return pads


@gradient_rule("Slice")
def _slice(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, starts, ends, given_axes, steps = operands(node, 5)
    dims = op.dims(x)
    count = op.dims(starts)[0]
    axes = list(range(int(str(count)))) if given_axes is None else constant_axes(op, given_axes, x)
    known_steps = constant_of(steps)
    if steps is None or (known_steps is not None and (known_steps == 1).all()):
        if op.dims(grad) == dims:
            return [grad]
        if (pads := _fixed_pads(dims, op.dims(grad), constant_of(starts), axes)) is not None:
            return [op.Pad(grad, pads)]
        sizes = op.shape(dims[axis] for axis in axes)
        starts = op.cast(starts, INT64)
        before = op.Min(op.Max(op.Where(op.Less(starts, 0), op.Add(starts, sizes), starts), 0), sizes)
        after = op.Sub(op.Sub(sizes, before), op.shape(op.dims(grad)[axis] for axis in axes))
        # For every axis, since ONNX Runtime 1.19 ignores the operand `axes` on an empty tensor.
        places = [-1] * (2 * len(dims))  # the zero at the end
        for index, axis in enumerate(axes):
            places[axis] = index
            places[len(dims) + axis] = len(axes) + index
        return [op.Pad(grad, op.Gather(op.Concat(before, after, [0], axis=0), places))]
    for index, axis in enumerate(axes):
        start, end, step = (op.cast(op.Gather(bound, [index]), INT64) for bound in (starts, ends, steps))
        grad = _sent_back(op, grad, op.Slice(op.positions(dims[axis]), start, end, [0], step), axis, dims[axis])
    return [grad]


@gradient_rule("Pad")
def _pad(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    x, pads, fill, given_axes = operands(node, 4)
    dims = op.dims(x)
    mode = attribute(node, "mode", "constant")
    if mode == "constant":
        inside = op.Pad(grad, op.Neg(pads), None, given_axes)
        outside = op.Sub(grad, op.Pad(inside, pads, None, given_axes))
        return [inside, None, fill and op.reshape(op.ReduceSum(outside, keepdims=0), op.dims(fill))]
    axes = list(range(len(dims))) if given_axes is None else constant_axes(op, given_axes, x)
    known_pads = constant_of(pads)
    for index, axis in enumerate(axes):
        ends = [index, index + len(axes)]
        if known_pads is None or known_pads[ends].any():
            # Padding the positions themselves tells where each element came from.
            sources = op.Pad(op.positions(dims[axis]), op.Gather(pads, ends), mode=mode)
            grad = _sent_back(op, grad, sources, axis, dims[axis])
    return [grad]
