"""The gradient of average pooling as standard operators, and a correction to the pooling itself."""

import math

import numpy as np
import onnx_ir as ir

from ort_trainer._graph import Dim, attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite
from ort_trainer._graph.windows import Window


def _average_pool(op: Builder, node: ir.Node) -> ir.Value | None:
    """Pads explicitly, since older runtimes count the part of a window that overhangs even the padding."""
    if not (attribute(node, "ceil_mode", 0) and attribute(node, "count_include_pad", 0)):
        return None
    x = operands(node)[0]
    window = Window.of(node)
    unpadded = {**window.attributes, "pads": [0] * 2 * window.rank, "ceil_mode": 1}
    if not any(window.pads):
        return op.AveragePool(x, **unpadded)
    # No window may start in the padding at the end.
    starts = [before + stride - 1 for before, stride in zip(window.pads, window.strides, strict=False)]
    counts = op.Div(op.Add(op.Shape(x, start=2), starts), window.strides)
    pooled = op.AveragePool(op.Pad(x, window.pads, None, window.axes), **unpadded)
    return op.Slice(pooled, [0] * window.rank, counts, window.axes)


def _average_pool_grad(op: Builder, node: ir.Node) -> ir.Value:
    """Spreads each window's share along one axis after the other, so that a large window costs little."""
    grad, shape = operands(node)
    window = Window.of(node)
    counts_pads = attribute(node, "count_include_pad")
    sides = [window.along(index) for index in range(window.rank)]
    sizes = [op.Gather(shape, [axis]) for axis in window.axes]
    counts = op.dims(grad)[2:]
    if attribute(node, "ceil_mode") or (any(window.pads) and not counts_pads):
        for index, side in enumerate(sides):
            divisors = op.cast(_divisors(op, side, counts[index], sizes[index], counts_pads), grad.dtype)
            grad = op.Div(grad, op.Reshape(divisors, [-1] + [1] * (window.rank - 1 - index)))
    else:
        grad = op.Div(grad, float(math.prod(window.kernel)))
    for index, side in reversed(list(enumerate(sides))):
        if side.kernel <= side.strides and side.dilations == [1]:
            grad = _repeated(op, grad, side, 2 + index, counts[index], sizes[index])
        else:
            grad = _overlapped(op, grad, side, index, window.rank, sizes[index])
    return grad


def _divisors(op: Builder, side: Window, count: Dim, size: ir.Value, counts_pads: bool) -> ir.Value:
    """Counts, along one axis, the elements of each window that lie in the input, or in the padded input."""
    (before, after), (stride,), (gap,), (extent,) = side.pads, side.strides, side.dilations, side.extents
    starts = op.Mul(op.positions(count), stride)
    last = op.Min(op.Sub(op.Add(size, before - 1 + after * counts_pads), starts), extent - 1)
    inside = op.Add(op.Div(last, gap), 1)
    if counts_pads:
        return inside
    return op.Sub(inside, op.Div(op.Add(op.Max(op.Sub(before, starts), 0), gap - 1), gap))


def _repeated(op: Builder, shares: ir.Value, side: Window, axis: int, count: Dim, size: ir.Value) -> ir.Value:
    """Gives each position the share of the one window that it lies in, or else a zero from behind the last."""
    (before, _), (stride,), (width,) = side.pads, side.strides, side.kernel
    places = op.Add(op.Range(0, op.Squeeze(size), 1), before)
    windows = op.Min(op.Div(places, stride), op.size(count))
    if width < stride:
        windows = op.Where(op.Less(op.Mod(places, stride), width), windows, op.size(count))
    zeros = [0] * (2 * op.rank(shares))
    zeros[op.rank(shares) + axis] = 1
    return op.Gather(op.Pad(shares, zeros), windows, axis=axis)


def _overlapped(op: Builder, shares: ir.Value, side: Window, index: int, rank: int, size: ir.Value) -> ir.Value:
    """Adds up the shares of all windows that a position lies in, by a transposed convolution of each plane."""

    def only_here(number: int, elsewhere: int) -> list[int]:
        return [number if axis == index else elsewhere for axis in range(rank)]

    (before, _), (stride,), (gap,), (width,) = side.pads, side.strides, side.dilations, side.kernel
    dims = op.dims(shares)
    planes = op.reshape(shares, [op.product(dims[:2]), 1, *dims[2:]])
    box = op.constant(np.ones([1, 1, *only_here(width, 1)]), shares.dtype)
    steps = {"strides": only_here(stride, 1), "dilations": only_here(gap, 1)}
    spread = op.ConvTranspose(planes, box, output_padding=only_here(stride - 1, 0), **steps)
    spread = op.Slice(spread, [before], op.Add(size, before), [2 + index])
    return op.reshape(spread, [*dims[: 2 + index], op.dims(spread)[2 + index], *dims[3 + index :]])


RULES: dict[str, Rewrite] = {"AveragePool": _average_pool, "AveragePoolGrad": _average_pool_grad}
