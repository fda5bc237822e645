"""Folds explicit padding into the convolution or pooling that reads it."""

import math

import onnx_ir as ir

from ort_trainer._compile.autodiff.registration import has_user_rule
from ort_trainer._graph import attribute, constant_of, is_used, operands, passes, produced_by, scalar_of

_FILLS = {"Conv": 0, "AveragePool": 0, "MaxPool": -math.inf}


def fold_padding(model: ir.Model) -> None:
    """Is for a target with our kernels. Others would pad unevenly padded inputs again themselves."""
    readers = [node for node in model.graph if node.op_type in _FILLS and produced_by(node.inputs[0], "Pad")]
    if readers and not any(map(has_user_rule, ("Pad", *_FILLS))):
        for node in readers:
            _fold(node)
        passes.prune(model)


def _spatial_pads(padding: ir.Node, wanted_fill: float) -> list[int] | None:
    x, given, fill, axes = operands(padding, 4)
    pads = constant_of(given)
    if pads is None or axes is not None or attribute(padding, "mode", "constant") != "constant":
        return None
    ends = pads.reshape(2, -1)
    is_plain = (0 if fill is None else scalar_of(fill)) == wanted_fill and pads.min() >= 0 and not ends[:, :2].any()
    return ends[:, 2:].flatten().tolist() if is_plain and x.dtype == ir.DataType.FLOAT else None


def _fold(node: ir.Node) -> None:
    padding = operands(node)[0].producer()
    added = _spatial_pads(padding, _FILLS[node.op_type])
    if added is None or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return
    own = attribute(node, "pads", [0] * len(added))
    pads = [first + second for first, second in zip(own, added, strict=True)]
    if node.op_type != "Conv":
        is_within_kernel = all(pad < size for pad, size in zip(pads, attribute(node, "kernel_shape") * 2, strict=True))
        if not is_within_kernel or attribute(node, "ceil_mode") or any(map(is_used, node.outputs[1:])):
            return
    if node.op_type == "AveragePool":
        if any(own) and not attribute(node, "count_include_pad"):
            return
        node.attributes.add(ir.AttrInt64("count_include_pad", 1))
    node.attributes.add(ir.AttrInt64s("pads", pads))
    node.replace_input_with(0, padding.inputs[0])
