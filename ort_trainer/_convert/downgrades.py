"""One rule for each opset at which an operator gained something that can be said in the form before it.

What a rule leaves alone is the business of `signatures`, which refuses all that the older form cannot hold.
"""

import itertools

import numpy as np
import onnx_ir as ir

from ort_trainer._convert import composites
from ort_trainer._convert.rewriter import END, Rewriter, Rule
from ort_trainer._convert.upgrades import FLOAT, GRID_SAMPLE_MODES, OLD_HAMMING, REDUCTIONS, SOFTMAXES
from ort_trainer._graph import UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Replacement
from ort_trainer._graph.tensor_types import evaluate, rank_of, schema_at


def _axes_to_attribute(op: Rewriter, node: ir.Node) -> Replacement:
    data, axes = operands(node, 2)
    return None if axes is None else op.like([data], axes=op.integers(axes, "axes") or None)


def _reduction(op: Rewriter, node: ir.Node) -> Replacement:
    data, given = operands(node, 2)
    axes = op.integers(given, "axes")
    if axes or not attribute(node, "noop_with_empty_axes"):
        return op.like([data], axes=axes or None, noop_with_empty_axes=None)
    # Reducing over no axis is reducing over a new one of length 1.
    return op.like([op.Unsqueeze(data, [0])], axes=[0], keepdims=0, noop_with_empty_axes=None)


def _softmax(op: Rewriter, node: ir.Node) -> Replacement:
    """Moves the axis to the end, since the older form runs over all axes from `axis` on."""
    (data,) = operands(node, 1)
    axis = attribute(node, "axis", -1)
    if axis == -1 or rank_of(data) == axis + 1:
        return op.like([data], axis=axis)
    if rank_of(data) is None and node.op_type != "Hardmax":
        shifted = op.Sub(data, op.ReduceMax(data, [axis]))
        logarithm = op.Sub(shifted, op.Log(op.ReduceSum(op.Exp(shifted), [axis])))
        return op.Exp(logarithm) if node.op_type == "Softmax" else logarithm
    order = list(range(op.rank(data)))
    order[axis], order[-1] = order[-1], order[axis]
    return op.Transpose(op.like([op.Transpose(data, perm=order)], axis=-1)[0], perm=order)


def _split_sizes(op: Rewriter, node: ir.Node) -> Replacement:
    data, sizes = operands(node, 2)
    if sizes is None:
        return None
    if evaluate(sizes) is not None:
        return op.like([data], split=op.integers(sizes, "sizes"))
    edges = op.CumSum(op.Concat([0], sizes, axis=0), op.constant(0))
    cuts = [op.Gather(edges, [index]) for index in range(len(node.outputs) + 1)]
    return [op.Slice(data, start, end, [attribute(node, "axis", 0)]) for start, end in itertools.pairwise(cuts)]


def _split_count(op: Rewriter, node: ir.Node) -> Replacement:
    """Computes the sizes that `num_outputs` stands for. The last piece may be shorter."""
    if "num_outputs" not in node.attributes:
        return None
    (data,) = operands(node, 1)
    count = len(node.outputs)
    axis = attribute(node, "axis", 0)
    known = None if data.shape is None else data.shape[axis]
    length = op.constant([known]) if isinstance(known, int) else op.Gather(op.Shape(data), [axis])
    piece = op.Div(op.Add(length, count - 1), count)
    sizes = op.Concat(*[piece] * (count - 1), op.Sub(length, op.Mul(piece, count - 1)), axis=0)
    return op.like([data, op.folded(sizes)], num_outputs=None)


def _reshape(op: Rewriter, node: ir.Node) -> Replacement:
    """Gives the data the shape's zeros first, since without `allowzero` a zero copies the data's size."""
    if not attribute(node, "allowzero"):
        return None
    data, shape = operands(node, 2)
    known = evaluate(shape)
    if known is not None and not known.all():
        return op.cast_like(op.ConstantOfShape(shape), data)
    if known is None and not _copies_only_zeros(data, node.outputs[0]):
        zeros_and_ones = op.Cast(op.Cast(shape, to=ir.DataType.BOOL), to=ir.DataType.INT64)
        data = op.Expand(op.Reshape(data, [-1]), zeros_and_ones)
    return op.like([data, shape], allowzero=None)


def _copies_only_zeros(data: ir.Value, result: ir.Value) -> bool:
    """Tells whether each size of the result that may be zero is known to be the data's size on the same axis."""
    if data.shape is None or result.shape is None:
        return False
    for axis, size in enumerate(result.shape):
        if isinstance(size, int) and size > 0:
            continue
        if result.shape.is_unknown_dim(axis) or axis >= len(data.shape) or data.shape[axis] != size:
            return False
    return True


def _hamming_window(op: Rewriter, node: ir.Node) -> Replacement:
    """Keeps the node only if it has the older form's coefficients, which are not the newer one's defaults."""
    if all(np.float32(attribute(node, name, 0)) == np.float32(old) for name, old in OLD_HAMMING.items()):
        return op.like(node.inputs, **dict.fromkeys(OLD_HAMMING))
    return _spelled_out(op, node)


def _spelled_out(op: Rewriter, node: ir.Node) -> Replacement:
    """Expands an operator whose older form computes something else."""
    rule = composites.rule_for(schema_at(node.op_type, node.version))
    if rule is None:
        raise UnsupportedNodeError("older versions compute something else")
    return rule(op, node)


def _shape(op: Rewriter, node: ir.Node) -> Replacement:
    start = attribute(node, "start", 0)
    end = attribute(node, "end", END)
    whole = op.like(node.inputs, start=None, end=None)[0]
    return whole if (start, end) == (0, END) else op.Slice(whole, [start], [end])


def _for_every_axis(
    op: Rewriter, given: ir.Value, others: ir.Value, axes: list[int], rank: int, rows: int = 1
) -> ir.Value:
    """Extends `rows` entries for each of `axes` to every axis. `others` has `rank` entries to fill in."""
    places = {axis % rank: index for index, axis in enumerate(axes)}
    indices = [
        row * len(axes) + places[axis] if axis in places else rows * len(axes) + axis
        for row in range(rows)
        for axis in range(rank)
    ]
    return op.folded(op.Gather(op.Concat(given, others, axis=0), indices))


def _pad_axes(op: Rewriter, node: ir.Node) -> Replacement:
    data, pads, filling, given = operands(node, 4)
    if (axes := op.integers(given, "axes")) is None:
        return None
    rank = op.rank(data)
    return op.like([data, _for_every_axis(op, pads, op.constant([0] * rank), axes, rank, rows=2), filling])


def _pad_wrap(op: Rewriter, node: ir.Node) -> Replacement:
    if attribute(node, "mode") != "wrap":
        return None
    data, given, _, axes = operands(node, 4)
    pads = op.integers(given, "pads") or []
    if min(pads, default=0) < 0:
        raise UnsupportedNodeError("it wraps around and crops at once")
    count = len(pads) // 2
    for axis, before, after in zip(op.integers(axes, "axes") or range(count), pads[:count], pads[count:], strict=True):
        if before or after:
            length = op.axis_size(data, axis)
            data = op.Gather(data, op.Mod(op.Range(-before, op.Add(length, after), 1), length), axis=axis)
    return data


def _resize_axes(op: Rewriter, node: ir.Node) -> Replacement:
    axes = attribute(node, "axes")
    if axes is None or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    data, _, scales, sizes = operands(node, 4)
    rank = op.rank(data)
    if sizes is None:
        ones = op.constant([1.0] * rank, FLOAT)
        return op.like([data, None, _for_every_axis(op, scales, ones, axes, rank)], axes=None)
    return op.like([data, None, None, _for_every_axis(op, sizes, op.Shape(data), axes, rank)], axes=None)


def _resize_required_inputs(op: Rewriter, node: ir.Node) -> Replacement:
    data, roi, scales, sizes = operands(node, 4)
    return op.like([data, roi or op.constant([], FLOAT), scales or op.constant([], FLOAT), sizes])


def _batch_norm(op: Rewriter, node: ir.Node) -> Replacement:
    """Says `training_mode` by the number of outputs."""
    return op.like(node.inputs, outputs=5, training_mode=None) if attribute(node, "training_mode") else None


def _batch_norm_types(op: Rewriter, node: ir.Node) -> Replacement:
    data, *vectors = operands(node)
    if all(vector.dtype == data.dtype for vector in vectors):
        return None
    output, *statistics = op.like([op.cast(value, FLOAT) for value in operands(node)])
    return [op.cast_like(output, data), *(op.cast_like(value, vectors[-1]) for value in statistics)]


def _relu(op: Rewriter, node: ir.Node) -> Replacement:
    (data,) = operands(node, 1)
    return op.Max(data, 0) if data.dtype is not None and data.dtype.is_integer() else None


def _quantization_axis(op: Rewriter, node: ir.Node) -> Replacement:
    shape = operands(node, 2)[1].shape
    if shape is None or list(shape) not in ([], [1]):
        raise UnsupportedNodeError("it has a scale for each channel")
    return op.like(node.inputs, axis=None)


def _unless(name: str, *values: str, then: Rule = lambda op, node: None) -> Rule:
    """Returns the rule that refuses the values which an attribute gained."""

    def rule(op: Rewriter, node: ir.Node) -> Replacement:
        if attribute(node, name) in values:
            raise UnsupportedNodeError(f"it has {name}={attribute(node, name)!r}")
        return then(op, node)

    return rule


def _int64_indices(op: Rewriter, node: ir.Node) -> Replacement:
    data, indices, *rest = operands(node)
    if indices.dtype != ir.DataType.INT32:
        return None
    return op.like([data, op.cast(indices, ir.DataType.INT64), *rest])


def _roi_align(op: Rewriter, node: ir.Node) -> Replacement:
    if attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
        raise UnsupportedNodeError("it has the coordinates `half_pixel`")
    return op.like(node.inputs, coordinate_transformation_mode=None)


def _dft(op: Rewriter, node: ir.Node) -> Replacement:
    data, length, axis = operands(node, 3)
    return op.like([data, length], axis=(op.integers(axis, "axes") or [-2])[0] % op.rank(data))


def _grid_sample(op: Rewriter, node: ir.Node) -> Replacement:
    if op.rank(operands(node, 1)[0]) != 4:
        raise UnsupportedNodeError("it samples something other than images")
    mode = attribute(node, "mode")
    return op.like(node.inputs, mode={new: old for old, new in GRID_SAMPLE_MODES.items()}.get(mode, mode))


def _mod(op: Rewriter, node: ir.Node) -> Replacement:
    dividend, divisor = operands(node, 2)
    if attribute(node, "fmod") or dividend.dtype is None or dividend.dtype.is_integer():
        return None
    rest = op.like(node.inputs, fmod=1)[0]
    return op.Where(op.Less(op.Mul(op.Sign(rest), divisor), 0.0), op.Add(rest, divisor), rest)


def _gemm(op: Rewriter, node: ir.Node) -> Replacement:
    if rank_of(operands(node, 1)[0]) not in (2, None):
        raise UnsupportedNodeError("its first operand is not a matrix")
    return None


RULES: dict[tuple[str, int], Rule] = {
    **{(name, 13): _softmax for name in SOFTMAXES},
    **{(name, 13): _axes_to_attribute for name in ("Squeeze", "Unsqueeze")},
    **{(name, 13): _quantization_axis for name in ("QuantizeLinear", "DequantizeLinear")},
    ("ReduceSum", 13): _reduction,
    ("Resize", 13): _resize_required_inputs,
    ("Split", 13): _split_sizes,
    ("BatchNormalization", 14): _batch_norm,
    ("Relu", 14): _relu,
    ("Reshape", 14): _reshape,
    ("BatchNormalization", 15): _batch_norm_types,
    ("Shape", 15): _shape,
    ("RoiAlign", 16): _roi_align,
    **{(name, 18): _reduction for name in REDUCTIONS},
    **{(name, 18): _unless("reduction", "max", "min") for name in ("ScatterElements", "ScatterND")},
    ("Pad", 18): _pad_axes,
    ("Resize", 18): _resize_axes,
    ("Split", 18): _split_count,
    ("Pad", 19): _pad_wrap,
    ("Resize", 19): _unless("coordinate_transformation_mode", "half_pixel_symmetric"),
    ("DFT", 20): _dft,
    ("GridSample", 20): _grid_sample,
    ("Mod", 28): _mod,
    ("GatherND", 29): _int64_indices,
    ("ScatterElements", 29): _unless("reduction", "mean"),
    ("ScatterND", 29): _unless("reduction", "mean", then=_int64_indices),
    ("Gemm", 29): _gemm,
    ("HammingWindow", 29): _hamming_window,
    ("MeanVarianceNormalization", 29): _spelled_out,  # the older kernel has no epsilon
}
