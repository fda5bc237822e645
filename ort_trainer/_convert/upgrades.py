"""One rule for each opset at which an operator's signature or meaning changed. It turns the form before into that one.

Every other new version of an operator only admits more than the last, so a node passes it as it is.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_trainer._convert.rewriter import Rewriter, Rule
from ort_trainer._graph import UnsupportedNodeError, attribute, is_used, operands
from ort_trainer._graph.builder import Replacement
from ort_trainer._graph.tensor_types import evaluate, rank_of

FLOAT = ir.DataType.FLOAT
REDUCTIONS = [
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
]
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic"}
OLD_HAMMING: dict[str, Any] = {"alpha": 25 / 46, "beta": 21 / 46}


def _to_inputs(*names: str) -> Rule:
    """Returns the rule for lists of integers that were attributes."""

    def rule(op: Rewriter, node: ir.Node) -> Replacement:
        if not any(name in node.attributes for name in names):
            return None
        lists = [np.ravel(attribute(node, name, [])).tolist() or None for name in names]
        return op.like([*node.inputs, *lists], **dict.fromkeys(names))

    return rule


def _clip(op: Rewriter, node: ir.Node) -> Replacement:
    return op.like([node.inputs[0], attribute(node, "min"), attribute(node, "max")], min=None, max=None)


def _pad(op: Rewriter, node: ir.Node) -> Replacement:
    inputs = [node.inputs[0], list(attribute(node, "pads")), attribute(node, "value") or None]
    return op.like(inputs, pads=None, value=None)


def _dropout_mask(op: Rewriter, node: ir.Node) -> Replacement:
    """Casts the mask to the type of the data, which the older form gave it."""
    if len(node.outputs) < 2:
        return None
    (data,) = operands(node, 1)
    output, mask = op.like([data])
    return output, op.cast_like(mask, data) if is_used(node.outputs[1]) else mask


def _dropout_ratio(op: Rewriter, node: ir.Node) -> Replacement:
    return op.like([node.inputs[0], op.constant(attribute(node, "ratio", 0.5), FLOAT)], ratio=None)


def _batch_norm_spatial(op: Rewriter, node: ir.Node) -> Replacement:
    """Makes a channel of each position, where `spatial=0` gave each its own statistics."""
    if "spatial" not in node.attributes:
        return None
    data, *vectors = operands(node)
    if attribute(node, "spatial") or rank_of(vectors[0]) == 1:
        return op.like(node.inputs, spatial=None)
    output, *statistics = op.like([op.Flatten(data), *(op.Reshape(v, [-1]) for v in vectors)], spatial=None)
    return [op.Reshape(output, op.Shape(data)), *(op.Reshape(s, op.Shape(vectors[0])) for s in statistics)]


def _batch_norm_mode(op: Rewriter, node: ir.Node) -> Replacement:
    """Sets `training_mode` from the number of outputs."""
    if len(node.outputs) == 1:
        return None
    if not any(output.name for output in node.outputs[1:]):
        return op.like(node.inputs, outputs=1)
    return op.like(node.inputs, outputs=3, training_mode=1)


def _scan(op: Rewriter, node: ir.Node) -> Replacement:
    """Runs an outer Scan over the batch axis that the older form has."""
    lengths, *inputs = operands(node)
    if lengths is not None:
        raise UnsupportedNodeError("later versions have no `sequence_lens`")
    rows = [ir.Value(name=op.names.new(f"{value.name}_row"), type=value.type) for value in inputs]
    attributes = {name: found for name, found in node.attributes.items() if name != "directions"}
    if "directions" in node.attributes:
        attributes["scan_input_directions"] = attribute(node, "directions")
    results = [ir.Value(name=op.names.new(f"{value.name}_row"), type=value.type) for value in node.outputs]
    inner = ir.node("Scan", rows, attributes, outputs=results, version=op.opset, name=op.names.new("Scan"))
    body = ir.Graph(rows, results, nodes=[inner], name=op.names.new("batch"))
    return op.like(inputs, body=body, num_scan_inputs=len(inputs), directions=None)


def _upsample_scales(op: Rewriter, node: ir.Node) -> Replacement:
    return op.like([node.inputs[0], op.constant(attribute(node, "scales"), FLOAT)], scales=None)


def _upsample(op: Rewriter, node: ir.Node) -> Replacement:
    data, scales = operands(node, 2)
    mode = attribute(node, "mode", "nearest")
    return _asymmetric_resize(op, data, scales, "linear" if mode == "bilinear" else mode, "floor")


def _resize_coordinates(op: Rewriter, node: ir.Node) -> Replacement:
    """Rounds down to enlarge and up to shrink, as ONNX Runtime does. The specification left that open."""
    data, scales = operands(node, 2)
    mode = attribute(node, "mode", "nearest")
    known = evaluate(scales)
    if mode != "nearest" or (known is not None and known.min() >= 1):
        return _asymmetric_resize(op, data, scales, mode, "floor")
    shrunk = _asymmetric_resize(op, data, op.folded(op.Min(scales, 1.0)), mode, "ceil")
    if known is not None and known.max() <= 1:
        return shrunk
    return _asymmetric_resize(op, shrunk, op.folded(op.Max(scales, 1.0)), mode, "floor")


def _asymmetric_resize(op: Rewriter, data: ir.Value, scales: ir.Value, mode: str, rounding: str) -> ir.Value:
    return op.Resize(data, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


def _resize_optional_inputs(op: Rewriter, node: ir.Node) -> Replacement:
    data, roi, scales, sizes = operands(node, 4)
    coordinates = attribute(node, "coordinate_transformation_mode")
    changes: dict[str, Any] = {}
    if coordinates == "tf_half_pixel_for_nn":  # half a pixel further than half_pixel, which the rounding makes up for
        rounding = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
        old_rounding = attribute(node, "nearest_mode", "round_prefer_floor")
        if attribute(node, "mode", "nearest") != "nearest" or old_rounding not in rounding:
            raise UnsupportedNodeError("opset 13 has nothing like its `tf_half_pixel_for_nn`. Choose opset 12")
        changes = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": rounding[old_rounding]}
    roi = roi if coordinates == "tf_crop_and_resize" else None
    return op.like([data, roi, scales if sizes is None else None, sizes], **changes)


def _softmax(op: Rewriter, node: ir.Node) -> Replacement:
    """Flattens the axes from `axis` on, all of which the older form runs over."""
    (data,) = operands(node, 1)
    axis = attribute(node, "axis", 1)
    if axis == -1 or rank_of(data) == axis + 1:
        return op.like([data], axis=axis)
    return op.Reshape(op.like([op.Flatten(data, axis=axis)], axis=-1)[0], op.Shape(data), allowzero=1)


def _roi_align(op: Rewriter, node: ir.Node) -> Replacement:
    return op.like(node.inputs, coordinate_transformation_mode="output_half_pixel")


def _split(op: Rewriter, node: ir.Node) -> Replacement:
    return op.like(node.inputs[:1], num_outputs=len(node.outputs)) if operands(node, 2)[1] is None else None


def _dft(op: Rewriter, node: ir.Node) -> Replacement:
    return op.like([*operands(node, 2), op.constant(attribute(node, "axis", 1))], axis=None)


def _grid_sample(op: Rewriter, node: ir.Node) -> Replacement:
    mode = attribute(node, "mode")
    return op.like(node.inputs, mode=GRID_SAMPLE_MODES[mode]) if mode in GRID_SAMPLE_MODES else None


RULES: dict[tuple[str, int], Rule] = {
    ("BatchNormalization", 9): _batch_norm_spatial,
    ("Scan", 9): _scan,
    ("Upsample", 9): _upsample_scales,
    ("Dropout", 10): _dropout_mask,
    ("Slice", 10): _to_inputs("starts", "ends", "axes"),
    ("TopK", 10): _to_inputs("k"),
    ("Upsample", 10): _upsample,
    ("Clip", 11): _clip,
    ("Pad", 11): _pad,
    ("Resize", 11): _resize_coordinates,
    ("Scatter", 11): lambda op, node: op.ScatterElements(*node.inputs, **node.attributes),
    ("Dropout", 12): _dropout_ratio,
    **{(name, 13): _to_inputs("axes") for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{(name, 13): _softmax for name in SOFTMAXES},
    ("Resize", 13): _resize_optional_inputs,
    ("Split", 13): _to_inputs("split"),
    ("BatchNormalization", 14): _batch_norm_mode,
    ("RoiAlign", 16): _roi_align,
    **{(name, 18): _to_inputs("axes") for name in REDUCTIONS},
    ("Split", 18): _split,
    ("DFT", 20): _dft,
    ("GridSample", 20): _grid_sample,
    ("HammingWindow", 29): lambda op, node: op.like(node.inputs, **OLD_HAMMING),
}
