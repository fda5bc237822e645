"""Gradients of convolution and max pooling as standard operators."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from ort_trainer._graph import Dim, attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite
from ort_trainer._graph.windows import Window

# Up to this many inputs per output element, all of them are laid out side by side for one product.
_SMALL_PATCH = 320
# Beyond this many kernel elements, work for each of them in turn costs more than one slow Conv.
_LARGE_KERNEL = 64
# From this many weights per kernel element on, a gradient for each sample takes too much memory.
_WIDE_LAYER = 128 * 128


def _input_grad(op: Builder, node: ir.Node) -> ir.Value:
    grad, weight, shape = operands(node)
    window = Window.of(node)
    group = attribute(node, "group")
    if all(stride == 1 for stride in window.strides):
        return op.ConvTranspose(grad, weight, group=group, **window.attributes)
    # Several input sizes give the same output size. Produce the largest and cut it down.
    attributes = {**window.attributes, "pads": window.pads[: window.rank] + [0] * window.rank}
    spare = [stride - 1 for stride in window.strides]
    largest = op.ConvTranspose(grad, weight, group=group, output_padding=spare, **attributes)
    return op.Slice(largest, [0] * (window.rank + 2), shape)


def _weight_grad(op: Builder, node: ir.Node) -> ir.Value:
    """Multiplies the gradient, for each group and kernel element, by the inputs which that element saw."""
    grad, x = operands(node)
    window = Window.of(node)
    group = attribute(node, "group")
    dims = [int(str(dim)) for dim in op.dims(node.outputs[0])]
    outputs = dims[0] // group
    inputs = dims[1]
    elements = math.prod(window.kernel)
    positions = op.dims(grad)[2:]
    if window.tiles:
        patches = [_tiles(op, x, window, positions)]
    elif elements > _LARGE_KERNEL:
        return _weight_grad_by_conv(op, grad, x, window, group, inputs)
    elif inputs * elements <= _SMALL_PATCH:
        patches = [_all_patches(op, x, window)]
    else:
        patches = _patches_by_element(op, x, window, positions)
    batch = op.dims(x)[0]
    length = op.product(positions)
    patch_rows = inputs * elements // len(patches)
    is_wide = outputs * patch_rows >= _WIDE_LAYER * 2

    def matrices(value: ir.Value, rows: int) -> ir.Value:
        value = op.reshape(value, [batch, group, rows, length])
        if not is_wide:
            return value
        return op.reshape(op.transpose(value, [1, 2, 0, 3]), [group, rows, op.product([batch, length])])

    grad = matrices(grad, outputs)
    products = [op.MatMul(grad, op.swap(matrices(patch, patch_rows), -1, -2)) for patch in patches]
    totals = products if is_wide else [op.sum(product, [0]) for product in products]
    if len(totals) == 1:
        return op.reshape(totals[0], dims)
    stacked = op.reshape(op.Concat(*totals, axis=0), [elements, dims[0] * inputs])
    return op.reshape(op.swap(stacked, 0, 1), dims)


def _tiles(op: Builder, x: ir.Value, window: Window, positions: list[Dim]) -> ir.Value:
    if math.prod(window.kernel) == 1:
        return x
    covered = op.Slice(x, [0] * window.rank, op.Mul(op.shape(positions), window.kernel), window.axes)
    cells = op.reshape(covered, [*op.dims(x)[:2], *itertools.chain(*zip(positions, window.kernel, strict=True))])
    return op.transpose(cells, [0, 1, *range(3, 2 * window.rank + 2, 2), *range(2, 2 * window.rank + 2, 2)])


def _all_patches(op: Builder, x: ir.Value, window: Window) -> ir.Value:
    # Convolving with one-hot kernels copies on all threads, which Slice and Concat do not.
    dims = op.dims(x)
    elements = math.prod(window.kernel)
    one_hot = op.constant(np.eye(elements).reshape(elements, 1, *window.kernel), x.dtype)
    return op.Conv(op.reshape(x, [op.product(dims[:2]), 1, *dims[2:]]), one_hot, **window.attributes)


def _patches_by_element(op: Builder, x: ir.Value, window: Window, positions: list[Dim]) -> list[ir.Value]:
    if any(window.pads):
        x = op.Pad(x, window.pads, None, window.axes)
    span = op.Mul(op.shape(positions), window.strides)
    patches = []
    for element in itertools.product(*map(range, window.kernel)):
        starts = [offset * dilation for offset, dilation in zip(element, window.dilations, strict=True)]
        patches.append(op.Slice(x, starts, op.Add(span, starts), window.axes, window.strides))
    return patches


def _weight_grad_by_conv(op: Builder, grad: ir.Value, x: ir.Value, window: Window, group: int, inputs: int) -> ir.Value:
    """Adds a convolution in which batch and channels, and strides and dilations, swap roles."""
    batch, _, *spatial = op.dims(x)
    x = op.swap(op.reshape(x, [batch, group, inputs, *spatial]), 0, 2)
    x = op.reshape(x, [inputs, op.product([group, batch]), *spatial])
    result = op.Conv(
        x, op.swap(grad, 0, 1), group=group, strides=window.dilations, dilations=window.strides, pads=window.pads
    )
    return op.Transpose(op.Slice(result, [0] * window.rank, window.kernel, window.axes), perm=[1, 0, *window.axes])


def _max_pool_grad(op: Builder, node: ir.Node) -> ir.Value:
    grad, x, _ = operands(node)
    window = Window.of(node)
    dims = op.dims(x)
    winners = op.node("MaxPool", [x], dict(node.attributes), outputs=2)[1]
    if window.tiles and x.dtype == ir.DataType.FLOAT:
        return op.MaxUnpool(grad, winners, op.shape(dims), kernel_shape=window.kernel, strides=window.strides)
    zeros = op.zeros([op.product(dims)], x.dtype)
    added = op.ScatterElements(zeros, op.Reshape(winners, [-1]), op.Reshape(grad, [-1]), reduction="add")
    return op.reshape(added, dims)


RULES: dict[str, Rewrite] = {
    "ConvInputGrad": _input_grad,
    "ConvWeightGrad": _weight_grad,
    "MaxPoolGrad": _max_pool_grad,
}
