"""Resizing as a few weighted neighbours along each axis, whose cost is linear in that axis's length."""

from typing import Any

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import FLOAT, add_kernel
from ort_trainer._compile.lowering.resizing import ResizedAxis, resized_axes
from ort_trainer._graph import attribute, constant_of, operands
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._graph.passes import Rewrite

# The neighbours that each mode reads, counted from the position that a point rounds down to.
_NEIGHBOURS = {"linear": range(2), "cubic": range(-1, 3)}
_TRANSFORM = "coordinate_transformation_mode"


def _is_plain(node: ir.Node) -> bool:
    is_stretched = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    is_cropped = attribute(node, _TRANSFORM) == "tf_crop_and_resize"
    return is_stretched and not (is_cropped or attribute(node, "antialias", 0) or attribute(node, "axes"))


def _taps(op: Builder, node: ir.Node, axis: ResizedAxis) -> dict[str, Any]:
    """Returns the kernel's arguments. The runtime's Resize finds them, from a few rows that are made for it."""
    positions = op.positions(axis.before)
    attributes = dict(node.attributes)

    def nearest(rounding: dict[str, Any]) -> ir.Value:
        found = axis.resize(op, op.cast(positions, FLOAT), 1, rounding)
        return op.cast(op.swap(found, 0, 1), INT64)

    if (neighbours := _NEIGHBOURS.get(attribute(node, "mode", "nearest"))) is None:
        return {"sources": nearest(attributes), "axis": axis.position}
    count = len(neighbours)
    below = nearest({"nearest_mode": "floor", _TRANSFORM: attribute(node, _TRANSFORM, "half_pixel")})
    sources = op.Add(below, list(neighbours))
    # A comb has a 1 at every `count`-th position, so it meets one neighbour of each point, and gives its weight.
    combs = op.Equal(op.Mod(positions, count), op.constant([[tooth] for tooth in range(count)]))
    by_comb = axis.resize(op, op.cast(combs, FLOAT), count, attributes)
    weights = op.GatherElements(op.swap(by_comb, 0, 1), op.Mod(sources, count), axis=1)
    inside = op.Clip(sources, 0, op.Sub(op.size(axis.before), 1))
    return {"sources": inside, "weights": weights, "axis": axis.position}


def _resize(op: Builder, node: ir.Node) -> ir.Value | None:
    x, _, scales, sizes = operands(node, 4)
    mode = attribute(node, "mode", "nearest")
    is_slow = mode == "cubic" or op.rank(x) != 4
    if not is_slow or not _is_plain(node) or (sizes is None and constant_of(scales) is None):
        return None
    for axis in reversed(list(resized_axes(op, node, x, node.outputs[0]))):
        x = add_kernel(op, "Resample", x=x, **_taps(op, node, axis)).outputs[0]
    return x


def _resize_grad(op: Builder, node: ir.Node) -> ir.Value | None:
    if not _is_plain(node):
        return None
    grad = operands(node)[0]
    for axis in list(resized_axes(op, node, node.outputs[0], grad)):
        length = op.shape([axis.before])
        grad = add_kernel(op, "ResampleGrad", grad=grad, length=length, **_taps(op, node, axis)).outputs[0]
    return grad


RULES: dict[str, Rewrite] = {"Resize": _resize, "ResizeGrad": _resize_grad}
