"""From PyTorch operators to ONNX nodes, for our markers and wherever the stock translation will not do."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ort_trainer._graph import DOMAIN, branches
from ort_trainer._torch.operators import (
    clamping,
    complex_numbers,
    ctc,
    division,
    grids,
    grouped,
    markers,
    matrices,
    orthogonal,
    ranges,
    reductions,
    sizes,
)
from ort_trainer._torch.operators.emitting import constant, emit, op
from ort_trainer._torch.operators.stock import stock_translation

aten = torch.ops.aten

_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL


def _size(x: Any, axis: int) -> Any:
    return op.Gather(op.Shape(x), op.Constant(value_int=axis))


def _as_vector(size: Any) -> Any:
    return op.Constant(value_ints=[size]) if isinstance(size, int) else op.Reshape(size, [1])


def _checked(indices: Any, x: Any, axis: int) -> Any:
    return emit(DOMAIN, "CheckRange", [indices, _size(x, axis)], like=indices)[0] if len(x.shape) else indices


def _with_checked_indices(operator: Any) -> Callable[..., Any]:
    def translate(x: Any, dim: int, indices: Any, *rest: Any, **options: Any) -> Any:
        return stock_translation(operator)(x, dim, _checked(indices, x, dim), *rest, **options)

    return translate


def _scatter(x: Any, dim: int, indices: Any, source: Any, reduction: str) -> Any:
    return op.ScatterElements(x, _checked(indices, x, dim), source, axis=dim, reduction=reduction)


def _embedding(table: Any, indices: Any, padding_idx: int = -1, *_: Any) -> Any:
    indices = _checked(indices, table, 0)
    if padding_idx < 0:
        return op.Gather(table, indices)
    return emit(DOMAIN, "PaddedEmbedding", [table, indices], {"padding_idx": padding_idx})[0]


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if len(weight.shape) != 2 or (bias is not None and len(bias.shape) != 1):
        return stock_translation(aten.linear.default)(x, weight, bias)
    if len(x.shape) == 2:
        return op.Gemm(x, weight, bias, transB=1)
    # Flat batch axes make the weight's gradient a single product.
    rows = op.Gemm(op.Flatten(x, axis=len(x.shape) - 1), weight, bias, transB=1)
    return op.Reshape(rows, op.Concat(op.Shape(x, end=-1), op.Shape(weight, end=1), axis=0), allowzero=1)


def _unread_if_beta_is_zero(operator: Any) -> Callable[..., Any]:
    """Translates a product that ignores its addend if beta is 0. Multiplying would turn infinities into NaN."""

    def translate(x: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
        if beta == 0:
            x = op.Where(constant(False, _BOOL), x, constant(0, x.dtype))
        return stock_translation(operator)(x, a, b, beta=beta, alpha=alpha)

    return translate


def _dropout(x: Any, ratio: float) -> Any:
    ratio_value = op.Constant(value=ir.tensor(ratio, dtype=_FLOAT))
    training = op.Constant(value=ir.tensor(True, dtype=_BOOL))
    return emit("", "Dropout", [x, ratio_value, training])[0]


def _dropout_bits(x: Any, position: int) -> Any:
    return emit(DOMAIN, "DropoutBits", [x], {"position": position})[0]


def _split(x: Any, lengths: Sequence[Any], dim: int = 0) -> Any:
    return emit("", "Split", [x, op.Concat(*map(_as_vector, lengths), axis=0)], {"axis": dim}, outputs=len(lengths))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    if threshold < 17:  # from there on, float32 cannot tell softplus(x) from x
        return stock_translation(aten.softplus.default)(x, beta, threshold)
    return op.Softplus(x) if beta == 1 else op.Div(op.Softplus(op.Mul(x, float(beta))), float(beta))


def _any(x: Any, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Any:
    # The maximum of no elements is the least integer, which the stock translation takes for true.
    flags = op.Cast(op.Cast(x, to=_BOOL), to=ir.DataType.INT64)
    if len(x.shape) and dim != []:
        flags = op.ReduceMax(flags, [dim] if isinstance(dim, int) else dim, keepdims=keepdim)
    return op.Greater(flags, 0)


def _copy(destination: Any, source: Any, non_blocking: bool = False) -> Any:
    converted = op.CastLike(source, destination)
    return converted if source.shape == destination.shape else op.Expand(converted, op.Shape(destination))


def _hardtanh(x: Any, low: float = -1.0, high: float = 1.0) -> Any:
    return emit(DOMAIN, "Hardtanh", [x], {"low": float(low), "high": float(high)})[0]


def _huber(error: Any, delta: float) -> Any:
    return emit(DOMAIN, "Huber", [error], {"delta": float(delta)})[0]


def _cross_entropy(logits: Any, labels: Any, reduction: int, ignore_index: int) -> Any:
    attributes = {"reduction": ("none", "mean", "sum")[reduction], "ignore_index": ignore_index}
    return emit("", "SoftmaxCrossEntropyLoss", [logits, labels], attributes)[0]


def _recurrent(x: Any, from_input: Any, from_hidden: Any, bias: Any, state: Any, kind: str, reverse: bool) -> Any:
    attributes = {"hidden_size": from_hidden.shape[1], "direction": "reverse" if reverse else "forward"}
    op_type = kind if kind in ("LSTM", "GRU") else "RNN"
    if op_type == "GRU":
        attributes["linear_before_reset"] = 1
    elif op_type == "RNN":
        attributes["activations"] = [kind]
    # ONNX has an axis for the directions.
    from_input, from_hidden, bias, *state = (op.Unsqueeze(t, [0]) for t in (from_input, from_hidden, bias, *state))
    inputs = [x, from_input, from_hidden, bias, None, *state]
    output, *final = emit("", op_type, inputs, attributes, outputs=1 + len(state))
    return [op.Squeeze(output, [1]), *(op.Squeeze(part, [0]) for part in final)]


def _antialiased(operator: Any, mode: str) -> Callable[..., Any]:
    def translate(x: Any, size: Any, align_corners: bool, *scales: float | None) -> Any:
        if align_corners:
            raise NotImplementedError("ONNX resizes differently with both antialias and align_corners. Turn one off")
        if not any(scales):  # the stock translation would ignore them
            return stock_translation(operator)(x, size, align_corners)
        factors = op.Constant(value_floats=[1.0, 1.0, *scales])
        resized = op.Resize(x, None, factors, mode=mode, antialias=1, exclude_outside=1, cubic_coeff_a=-0.5)
        return op.Reshape(resized, op.Concat(op.Shape(x, end=2), *map(_as_vector, size), axis=0))

    return translate


def _attach(results: Any, cotangents: Any, arguments: Any, gradients: Any) -> Any:
    return emit(DOMAIN, "CustomGradient", [*results, *cotangents, *arguments, *gradients], outputs=len(results))


def _gradients(results: Any, seeds: Any, sources: Any, create_graph: bool) -> Any:
    attributes = {"create_graph": int(create_graph)}
    return emit(DOMAIN, "Gradients", [*results, *seeds, *sources], attributes, outputs=len(sources))


_ADDED_PRODUCTS = (aten.addmv.default, aten.addbmm.default, aten.baddbmm.default)
_INDEXED = (
    aten.gather.default,
    aten.index_select.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
)

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **clamping.TRANSLATIONS,
    **ctc.TRANSLATIONS,
    **complex_numbers.TRANSLATIONS,
    **division.TRANSLATIONS,
    **grouped.TRANSLATIONS,
    **grids.TRANSLATIONS,
    **matrices.TRANSLATIONS,
    **orthogonal.TRANSLATIONS,
    **ranges.TRANSLATIONS,
    **reductions.TRANSLATIONS,
    **sizes.TRANSLATIONS,
    markers.stop: lambda x: emit(DOMAIN, "StopGradient", [x])[0],
    markers.cotangent: lambda result, site: emit(DOMAIN, "Cotangent", [result], {"site": site})[0],
    markers.attach: _attach,
    markers.leaf: lambda x, site: emit(DOMAIN, "StopGradient", [x], {"site": site})[0],
    markers.gradients: _gradients,
    markers.gate: lambda x, flag, side: emit(DOMAIN, branches.GATE, [x, flag], {"side": int(side)})[0],
    markers.choose: lambda *args: emit(DOMAIN, branches.CHOOSE, args[:3], {"is_drawn": int(args[3])})[0],
    markers.batch_norm: lambda *args: emit(DOMAIN, "BatchNormTraining", args[:3], {"epsilon": args[3]}, outputs=3),
    markers.frozen_batch_norm: lambda *args: emit("", "BatchNormalization", args[:5], {"epsilon": args[5]})[0],
    markers.huber: _huber,
    markers.cross_entropy: _cross_entropy,
    markers.recurrent: _recurrent,
    markers.scatter: _scatter,
    markers.dropout: _dropout,
    markers.dropout_bits: _dropout_bits,
    markers.uniform_like: lambda x: op.RandomUniformLike(x),
    markers.normal_like: lambda x: op.RandomNormalLike(x),
    aten.embedding.default: _embedding,
    aten.linear.default: _linear,
    aten.split_with_sizes.default: _split,
    aten.softplus.default: _softplus,
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any),
    aten.copy.default: _copy,
    aten.hardtanh.default: _hardtanh,
    aten._upsample_bilinear2d_aa.default: _antialiased(aten._upsample_bilinear2d_aa.default, "linear"),
    aten._upsample_bicubic2d_aa.default: _antialiased(aten._upsample_bicubic2d_aa.default, "cubic"),
    **{operator: _with_checked_indices(operator) for operator in _INDEXED},
    **{operator: _unread_if_beta_is_zero(operator) for operator in _ADDED_PRODUCTS},
}
