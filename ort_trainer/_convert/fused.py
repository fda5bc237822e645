"""ONNX Runtime's fused operators (the domain `com.microsoft`) in standard ones, as its CPU kernels compute them."""

import onnx_ir as ir

from ort_trainer._convert import attention, retired
from ort_trainer._convert.composites import plus, rms_norm
from ort_trainer._convert.rewriter import Rewriter, Rule
from ort_trainer._graph import OPSET, UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Replacement
from ort_trainer._graph.tensor_types import rank_of, schema_at

_EPSILON = 1e-12
_INT32 = ir.DataType.INT32
_ACTIVATION_PARAMETERS = ("alpha", "beta", "gamma")


def _bias_dropout(op: Rewriter, node: ir.Node) -> Replacement:
    data, bias, residual, ratio, mode = operands(node, 5)
    output, mask = retired.standard_dropout(op, node, plus(op, data, bias), ratio, mode)
    return plus(op, output, residual), mask


def _gelu(approximate: str | None) -> Rule:
    return lambda op, node: op.Gelu(plus(op, *operands(node, 2)), approximate=approximate)


def _gemm_fast_gelu(op: Rewriter, node: ir.Node) -> Replacement:
    data, weight, bias = operands(node, 3)
    return op.Gelu(plus(op, op.MatMul(data, weight), bias), approximate="tanh")


def _quick_gelu(op: Rewriter, node: ir.Node) -> Replacement:
    (x,) = operands(node, 1)
    return op.Mul(x, op.Sigmoid(op.Mul(x, attribute(node, "alpha", 1.702))))


def _skip_layer_norm(op: Rewriter, node: ir.Node) -> Replacement:
    data, skip, scale, shift, bias = operands(node, 5)
    total = op.Add(plus(op, data, bias), skip)
    count = 3 if any(output.name for output in node.outputs[1:3]) else 1
    epsilon = attribute(node, "epsilon", _EPSILON)
    results = op.node("LayerNormalization", [total, scale, shift], {"epsilon": epsilon}, outputs=count)
    return [*results, *[None] * (3 - count), total]


def _skip_rms_norm(op: Rewriter, node: ir.Node) -> Replacement:
    data, skip, scale, bias = operands(node, 4)
    total = op.Add(plus(op, data, bias), skip)
    output, inverse_root = rms_norm(op, total, scale, -1, attribute(node, "epsilon", _EPSILON))
    return output, None, inverse_root, total


def _embed_layer_norm(op: Rewriter, node: ir.Node) -> Replacement:
    ids, segment_ids, words, positions, segments, scale, shift, mask, position_ids = operands(node, 9)
    position_ids = position_ids or op.Range(0, op.axis_size(ids, 1), 1)
    total = op.Add(op.Gather(words, ids), op.Gather(positions, position_ids))
    if segment_ids is not None:
        total = op.Add(total, op.Gather(segments, segment_ids))
    if mask is None:
        lengths = op.ConstantOfShape(op.Shape(ids, end=1), value=ir.tensor([0], dtype=_INT32))
    else:
        lengths = op.ReduceSum(op.Cast(op.Equal(mask, 1), to=_INT32), [1], keepdims=0)
    return op.LayerNormalization(total, scale, shift, epsilon=attribute(node, "epsilon", _EPSILON)), lengths, total


def _matmul(op: Rewriter, node: ir.Node) -> Replacement:
    factors = [
        _transposed(op, value, attribute(node, f"trans{side}"), attribute(node, f"transBatch{side}"))
        for side, value in zip("AB", operands(node, 2), strict=True)
    ]
    product = op.MatMul(*factors)
    alpha = attribute(node, "alpha", 1.0)
    return product if alpha == 1 else op.Mul(product, alpha)


def _transposed(op: Rewriter, value: ir.Value, matrix: bool, batch: bool) -> ir.Value:
    """Undoes a factor's transpositions. With `batch`, the rows of its matrices lie along axis 0."""
    if not (matrix or batch) or rank_of(value) == 1:
        return value
    if rank_of(value) is None and not batch:
        return op.Einsum(value, equation="...ij->...ji")
    order = list(range(op.rank(value)))
    if batch:
        order.insert(-1, order.pop(0))
    if matrix:
        order[-2:] = order[-1], order[-2]
    return op.Transpose(value, perm=order)


def _gemm(op: Rewriter, node: ir.Node) -> Replacement:
    product = op.Gemm(*node.inputs, **_without_activation(node))
    parameters = {name: attribute(node, f"activation_{name}") for name in _ACTIVATION_PARAMETERS}
    return _activate(op, node, product, parameters)


def _conv(op: Rewriter, node: ir.Node) -> Replacement:
    *inputs, addend = operands(node, 4)
    result = plus(op, op.Conv(*inputs, **_without_activation(node)), addend)
    parameters = attribute(node, "activation_params", [])
    if attribute(node, "activation") == "Clip":
        return op.Clip(result, *parameters)
    return _activate(op, node, result, dict(zip(_ACTIVATION_PARAMETERS, parameters, strict=False)))


def _without_activation(node: ir.Node) -> dict[str, ir.Attr]:
    return {name: found for name, found in node.attributes.items() if not name.startswith("activation")}


def _activate(op: Rewriter, node: ir.Node, value: ir.Value, parameters: dict[str, float | None]) -> ir.Value:
    if not (name := attribute(node, "activation")):
        return value
    if name in retired.SCALED:
        return retired.scaled(op, name, value, parameters.get("alpha"), parameters.get("beta"))
    if (schema := schema_at(name, OPSET)) is None:
        raise UnsupportedNodeError(f"its activation {name!r} is not known")
    return op.node(name, [value], {key: given for key, given in parameters.items() if key in schema.attributes})[0]


def _expand_dims(op: Rewriter, node: ir.Node) -> Replacement:
    data, axis = operands(node, 2)
    return op.Unsqueeze(data, op.folded(op.Reshape(op.cast(axis, ir.DataType.INT64), [1])))


def _grid_sample(op: Rewriter, node: ir.Node) -> Replacement:
    return op.node("GridSample", node.inputs, node.attributes, opset=16)


def _range(op: Rewriter, node: ir.Node) -> Replacement:
    start, limit, step = (value and op.Reshape(value, []) for value in operands(node, 3))
    return op.Range(start, limit, step or 1)


RULES: dict[str, Rule] = {
    "Attention": attention.expand_attention,
    "BiasAdd": lambda op, node: plus(op, *operands(node, 3)),
    "BiasDropout": _bias_dropout,
    "BiasGelu": _gelu(None),
    "EmbedLayerNormalization": _embed_layer_norm,
    "ExpandDims": _expand_dims,
    "FastGelu": _gelu("tanh"),
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "GatherND": retired.gather_nd,
    "Gelu": _gelu(None),
    "GemmFastGelu": _gemm_fast_gelu,
    "GridSample": _grid_sample,
    "LayerNormalization": retired.as_standard,
    "MultiHeadAttention": attention.expand_multi_head_attention,
    "QuickGelu": _quick_gelu,
    "Range": _range,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "SoftmaxCrossEntropy": retired.dense_cross_entropy,
    "TrainableDropout": retired.RULES["TrainableDropout"],
    "TransposeMatMul": _matmul,
    "TransposeScaleMatMul": _matmul,
    "Trilu": retired.as_standard,
}
