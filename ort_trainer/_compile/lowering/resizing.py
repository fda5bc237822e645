"""The gradient of Resize in standard operators. Resizing is linear along each axis in turn."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_trainer._graph import Dim, constant_of, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite


class ResizedAxis(NamedTuple):
    position: int
    before: Dim
    after: Dim
    # One of these is a vector of one element: the node's own factor or new size for this axis.
    scale: ir.Value | None
    size: ir.Value | None

    def resize(self, op: Builder, rows: ir.Value, count: Dim, attributes: dict[str, Any]) -> ir.Value:
        """Resizes each of `count` rows as the node does this axis."""
        images = op.reshape(rows, [1, count, 1, self.before])
        if self.scale is None:
            sizes = op.Concat(op.shape([1, count, 1]), self.size, axis=0)
            resized = op.Resize(images, None, None, sizes, **attributes)
        else:
            scales = op.Concat(op.constant([1, 1, 1], self.scale.dtype), self.scale, axis=0)
            resized = op.Resize(images, None, scales, **attributes)
        matrix = op.Flatten(resized, axis=3)
        matrix.shape = ir.Shape([count, self.after])
        return matrix


def resized_axes(op: Builder, node: ir.Node, old: ir.Value, new: ir.Value) -> Iterator[ResizedAxis]:
    """Yields the axes that a Resize or a ResizeGrad may change. `old` and `new` have its shapes."""
    _, _, scales, sizes = operands(node, 4)
    known_scales = constant_of(scales) if sizes is None else None
    for axis, (before, after) in enumerate(zip(op.dims(old), op.dims(new), strict=True)):
        if before != after or (known_scales is not None and known_scales[axis] != 1):
            picked = op.Gather(scales if sizes is None else sizes, [axis])
            yield ResizedAxis(axis, before, after, *((picked, None) if sizes is None else (None, picked)))


def _resize_grad(op: Builder, node: ir.Node) -> ir.Value:
    """Resizing an identity matrix gives an axis's weights."""
    grad = operands(node)[0]
    for axis in resized_axes(op, node, node.outputs[0], grad):
        positions = op.positions(axis.before)
        identity = op.cast(op.Equal(op.Unsqueeze(positions, [1]), positions), grad.dtype)
        weights = axis.resize(op, identity, axis.before, dict(node.attributes))
        if axis.position == op.rank(grad) - 2:
            grad = op.MatMul(weights, grad)
        else:
            grad = op.swap(op.MatMul(op.swap(grad, axis.position, -1), op.swap(weights, 0, 1)), axis.position, -1)
    return grad


RULES: dict[str, Rewrite] = {"ResizeGrad": _resize_grad}
