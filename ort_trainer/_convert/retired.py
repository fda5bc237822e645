"""Operators that old files have in the standard domain, though the standard dropped them or never had them."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._convert.composites import expand_rms_norm
from ort_trainer._convert.rewriter import END, Rewriter, Rule
from ort_trainer._graph import OPSET, UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Replacement
from ort_trainer._graph.tensor_types import schema_at

SCALED = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}


def standard_dropout(op: Rewriter, node: ir.Node, *inputs: ir.Value | None) -> Sequence[ir.Value]:
    """Adds a Dropout with the node's seed, which one early variant stored as a float."""
    seed = attribute(node, "seed")
    return op.node("Dropout", inputs, {"seed": None if seed is None else int(seed)}, outputs=2)


def _trainable_dropout(op: Rewriter, node: ir.Node) -> Replacement:
    data, ratio = operands(node, 2)
    if ratio is not None and ratio.dtype == ir.DataType.BFLOAT16:
        ratio = op.folded(op.Cast(ratio, to=ir.DataType.FLOAT))
    return standard_dropout(op, node, data, ratio)


def as_standard(op: Rewriter, node: ir.Node) -> Replacement:
    """Rewrites an operator that the standard took up later, with the same name and meaning."""
    schema = schema_at(node.op_type, OPSET)
    assert schema is not None
    if unknown := [name for name in node.attributes if name not in schema.attributes]:
        raise UnsupportedNodeError(f"the standard operator has no attribute `{unknown[0]}`")
    return op.like(node.inputs)


def gather_nd(op: Rewriter, node: ir.Node) -> Replacement:
    data, indices = operands(node, 2)
    batch_dims = attribute(node, "batch_dims", attribute(node, "axis"))
    return op.GatherND(data, op.cast(indices, ir.DataType.INT64), batch_dims=batch_dims)


def _mean_variance_norm(op: Rewriter, node: ir.Node) -> Replacement:
    """Normalizes over the batch too, as ONNX Runtime does."""
    (data,) = operands(node, 1)
    axes = [0, 1, 2, 3] if attribute(node, "across_channels") else [0, 2, 3]
    if attribute(node, "normalize_variance", 1):
        return op.MeanVarianceNormalization(data, axes=axes)
    return op.Sub(data, op.ReduceMean(data, axes))


def _image_scaler(op: Rewriter, node: ir.Node) -> Replacement:
    (image,) = operands(node, 1)
    bias = op.constant_like([[[value]] for value in attribute(node, "bias", [0.0])], image)
    return op.Add(op.Mul(image, attribute(node, "scale", 1.0)), bias)


def _crop(op: Rewriter, node: ir.Node) -> Replacement:
    left, top, right, bottom = attribute(node, "border")
    size = attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or END, -right or END]
    return op.Slice(node.inputs[0], [top, left], ends, [2, 3])


def _constant_fill(op: Rewriter, node: ir.Node) -> Replacement:
    (given,) = operands(node, 1)
    if given is None:
        shape = op.constant(attribute(node, "shape", []))
    elif attribute(node, "input_as_shape"):
        shape = op.cast(given, ir.DataType.INT64)
    else:
        shape = op.Shape(given)
    shape = op.Concat(shape, list(attribute(node, "extra_shape", [])), axis=0)
    dtype = ir.DataType(attribute(node, "dtype", 1))
    return op.ConstantOfShape(shape, value=ir.tensor([attribute(node, "value", 0.0)], dtype=dtype))


def scaled(op: Rewriter, name: str, x: ir.Value, alpha: float | None, beta: float | None) -> ir.Value:
    """Returns alpha * activation(beta * x)."""
    if alpha is None or beta is None:
        raise UnsupportedNodeError(f"{name} needs both alpha and beta")
    return op.Mul(getattr(op, SCALED[name])(op.Mul(x, beta)), alpha)


def _scaled(op: Rewriter, node: ir.Node) -> Replacement:
    return scaled(op, node.op_type, operands(node, 1)[0], attribute(node, "alpha"), attribute(node, "beta"))


def _affine(op: Rewriter, node: ir.Node) -> Replacement:
    return op.Add(op.Mul(node.inputs[0], attribute(node, "alpha", 1.0)), attribute(node, "beta", 0.0))


def _sparse_cross_entropy(op: Rewriter, node: ir.Node) -> Replacement:
    """Rewrites a loss whose classes lie along the last axis, and whose weights are for samples."""
    logits, labels, weights = operands(node, 3)
    rows = op.Flatten(logits, axis=-1)
    if weights is None:
        loss = op.SoftmaxCrossEntropyLoss(rows, op.Reshape(labels, [-1]), reduction=attribute(node, "reduction"))
    else:
        losses = op.SoftmaxCrossEntropyLoss(rows, op.Reshape(labels, [-1]), reduction="none")
        loss = op.ReduceSum(op.Mul(losses, op.Reshape(weights, [-1])), keepdims=0)
        if attribute(node, "reduction", "mean") == "mean":
            loss = op.Div(loss, op.ReduceSum(weights, keepdims=0))
    return loss, op.LogSoftmax(logits)


def dense_cross_entropy(op: Rewriter, node: ir.Node) -> Replacement:
    logits, targets = operands(node, 2)
    logarithms = op.LogSoftmax(logits)
    losses = op.Neg(op.ReduceSum(op.Mul(logarithms, targets), [-1]))
    reduce = op.ReduceMean if attribute(node, "reduction", "mean") == "mean" else op.ReduceSum
    return reduce(losses, keepdims=0), logarithms


RULES: dict[str, Rule] = {
    "TrainableDropout": _trainable_dropout,
    # From ONNX Runtime, ahead of the standard or beside it.
    **dict.fromkeys(("Gelu", "LayerNormalization", "SoftmaxCrossEntropyLoss", "ThresholdedRelu"), as_standard),
    "GatherND": gather_nd,
    "SimplifiedLayerNormalization": expand_rms_norm,
    "SoftmaxCrossEntropy": dense_cross_entropy,
    "SparseSoftmaxCrossEntropy": _sparse_cross_entropy,
    # The experimental operators of ONNX up to 1.4.
    "Affine": _affine,
    "ConstantFill": _constant_fill,
    "Crop": _crop,
    "DynamicSlice": lambda op, node: op.Slice(*node.inputs),
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _mean_variance_norm,
    "ParametricSoftplus": _scaled,
    "Scale": lambda op, node: op.Mul(node.inputs[0], attribute(node, "scale", 1.0)),
    "ScaledTanh": _scaled,
}
