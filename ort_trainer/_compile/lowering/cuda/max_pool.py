"""Max pooling with indices or dilations, where the CUDA provider uses a kernel of its own in place of cuDNN's.

That kernel has four faults:
- It goes through a window by columns, so of equal elements another one wins than in PyTorch.
- It starts from a window's first element minus 1. If that is -inf or huge and wins, the index lies before the row.
- It misplaces a dilated window that begins in the padding.
- For an empty batch, it makes no tensor of indices at all.
"""

import math

import onnx_ir as ir

from ort_trainer._graph import attribute, is_floating, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.windows import Window


def max_pool(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Pools one axis at a time, from the last. That leaves the first of equal elements."""
    x = operands(node)[0]
    window = Window.of(node)
    if not is_floating(x) or (len(node.outputs) < 2 and window.extents == window.kernel):
        return None
    places = op.reshape(op.positions(op.product(op.dims(x))), op.dims(x))
    for index, axis in reversed(list(enumerate(window.axes))):
        x, places = (op.swap(value, axis, -1) for value in (x, places))
        winners = _winners(op, x, window.along(index), ceil=bool(attribute(node, "ceil_mode", 0)))
        x, places = (op.swap(op.GatherElements(value, winners, axis=-1), axis, -1) for value in (x, places))
    return [x, places]


def _winners(op: Builder, x: ir.Value, window: Window, *, ceil: bool) -> ir.Value:
    """Returns where on the last axis each window has its first maximum."""
    *outer, length = op.dims(x)
    rows = op.product(outer)
    (stride,), (dilation,), (before, after) = window.strides, window.dilations, window.pads
    if ceil:
        after += stride - 1
    # A spare first row serves an empty batch, and keeps the kernel's stray reads inside the tensor.
    padded = op.Pad(op.reshape(x, [rows, 1, length]), [1, 0, before, 0, 0, after], op.constant(-math.inf, x.dtype))
    indices = op.node("MaxPool", [padded], {**window.attributes, "pads": [0, 0]}, outputs=2)[1]
    indices = op.Slice(indices, [1], [2**62])
    if ceil:  # no window may start in the padding at the end
        indices = op.Slice(indices, [0], op.Div(op.Add(op.shape([length]), before + stride - 1), stride), [2])
    count = op.dims(indices)[-1]
    row_starts = op.Mul(op.Add(op.positions(rows), 1), op.Add(op.size(length), before + after))
    winners = op.Sub(op.reshape(indices, [rows, count]), op.Unsqueeze(op.Add(row_starts, before), [1]))
    starts = op.Sub(op.Mul(op.positions(count), stride), before)
    first_inside = op.Max(starts, op.Mod(starts, dilation))
    return op.reshape(op.Max(winners, first_inside), [*outer, count])
