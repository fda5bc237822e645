"""ONNX Runtime's `Attention` and `MultiHeadAttention` in standard operators.

Shapes: B is the batch, S the queries, T the keys with their past, N the heads and H the size of one.
"""

import math

import numpy as np
import onnx_ir as ir

from ort_trainer._convert.composites import plus
from ort_trainer._convert.rewriter import END, Rewriter
from ort_trainer._graph import UnsupportedNodeError, attribute, is_used, operands
from ort_trainer._graph.builder import Replacement

_LOWEST = float(np.finfo(np.float32).min)


def expand_attention(op: Rewriter, node: ir.Node) -> Replacement:
    data, weights, bias, mask, past, score_bias, past_length = operands(node, 7)
    if past_length is not None or attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer"):
        raise UnsupportedNodeError("rotary embeddings and a cache of fixed size have no standard form here")
    projected = plus(op, op.MatMul(data, weights), bias)
    sizes = list(attribute(node, "qkv_hidden_sizes", []))
    parts = op.node("Split", [projected, sizes or None], {"axis": 2}, outputs=3, opset=13)
    query, key, value = (_split_heads(op, node, part) for part in parts)
    width = sizes[0] if sizes else _last_dim(weights, parts=3)
    past_key, past_value = (past and op.Gather(past, op.constant(index)) for index in (0, 1))
    output, key, value, _ = _attend(op, node, [query, key, value], [past_key, past_value], mask, score_bias, width)
    if not any(map(is_used, node.outputs[1:])):
        return output
    return output, op.Concat(op.Unsqueeze(key, [0]), op.Unsqueeze(value, [0]), axis=0)


def expand_multi_head_attention(op: Rewriter, node: ir.Node) -> Replacement:
    query, key, value, bias, mask, score_bias, past_key, past_value, *cache = operands(node, 10)
    if any(cache):
        raise UnsupportedNodeError("a cache of fixed size has no standard form here")
    if key is None:  # [B, S, N, 3, H]
        query, key, value = (_unpack(op, query, index) for index in range(3))
    elif value is None:  # [B, T, N, 2, H]
        key, value = (_unpack(op, key, index) for index in range(2))
    width = _last_dim(query)
    biases = [None] * 3 if bias is None else _split_bias(op, bias, query)
    heads = [_split_heads(op, node, plus(op, query, biases[0]))]
    if key.shape is not None and len(key.shape) == 4:  # projected and split in an earlier run
        heads += [key, value]
    else:
        heads += [_split_heads(op, node, plus(op, *pair)) for pair in zip((key, value), biases[1:], strict=True)]
    return _attend(op, node, heads, [past_key, past_value], mask, score_bias, width)


def _last_dim(value: ir.Value, parts: int = 1) -> int | None:
    """Returns the size of one of the equal parts of the last axis, if it is a number."""
    last = None if value.shape is None else value.shape[-1]
    return last // parts if isinstance(last, int) else None


def _unpack(op: Rewriter, packed: ir.Value, index: int) -> ir.Value:
    return op.Reshape(op.Gather(packed, op.constant(index), axis=3), [0, 0, -1])


def _split_bias(op: Rewriter, bias: ir.Value, query: ir.Value) -> list[ir.Value | None]:
    width = op.constant([known]) if (known := _last_dim(query)) else op.Shape(query, start=-1)
    twice = op.folded(op.Mul(width, 2))
    return [op.Slice(bias, [0], width), op.Slice(bias, width, twice), op.Slice(bias, twice, [END])]


def _split_heads(op: Rewriter, node: ir.Node, value: ir.Value) -> ir.Value:
    """Turns [B, S, N * H] into [B, N, S, H]."""
    heads = attribute(node, "num_heads")
    return op.Transpose(op.Reshape(value, [0, 0, heads, _last_dim(value, heads) or -1]), perm=[0, 2, 1, 3])


def _attend(
    op: Rewriter,
    node: ir.Node,
    heads: list[ir.Value],
    past: list[ir.Value | None],
    mask: ir.Value | None,
    score_bias: ir.Value | None,
    width: int | None,
) -> tuple[ir.Value, ir.Value, ir.Value, ir.Value]:
    """Returns the output, the keys and values with their past, and the scores."""
    query, key, value = heads
    past_key, past_value = past
    if past_key is not None:
        key = op.Concat(past_key, key, axis=2)
        value = op.Concat(past_value, value, axis=2)
    scores = _scale(op, node, op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2])), query, width)
    positions = op.Range(0, op.axis_size(key, 2), 1)
    if mask is not None:
        filling = op.constant_like(attribute(node, "mask_filter_value", -10000.0), scores)
        score_bias = plus(op, op.Where(_visible(op, mask, positions, query), 0.0, filling), score_bias)
    scores = plus(op, scores, score_bias)
    if attribute(node, "unidirectional"):
        own = plus(op, op.Range(0, op.axis_size(query, 2), 1), past_key and op.axis_size(past_key, 2))
        scores = op.Where(op.Greater(positions, op.Unsqueeze(own, [1])), _LOWEST, scores)
    mixed = op.Transpose(op.MatMul(op.Softmax(scores), value), perm=[0, 2, 1, 3])
    size = _last_dim(value)
    output = op.Reshape(mixed, [0, 0, size * attribute(node, "num_heads") if size else -1])
    return output, key, value, scores


def _scale(op: Rewriter, node: ir.Node, scores: ir.Value, query: ir.Value, width: int | None) -> ir.Value:
    if scale := attribute(node, "scale"):
        return op.Mul(scores, scale)
    if width is not None:
        return op.Div(scores, math.sqrt(width / attribute(node, "num_heads")))
    return op.Div(scores, op.Sqrt(op.cast_like(op.axis_size(query, 3), scores)))


def _visible(op: Rewriter, mask: ir.Value, positions: ir.Value, query: ir.Value) -> ir.Value:
    """Returns which keys count, in a shape that broadcasts to [B, N, S, T]."""
    rank = op.rank(mask)
    if rank in (2, 3):  # [B, T] or [B, S, T]
        return op.Unsqueeze(op.Greater(mask, 0), [1, 2] if rank == 2 else [1])
    if rank != 1:
        raise UnsupportedNodeError(f"its mask has {rank} axes")
    # Where each sequence ends. If there are two numbers for each, the second half says where they start.
    bounds = op.cast(mask, ir.DataType.INT64)
    batch = op.Shape(query, end=1)
    twice = op.Mul(batch, 2)
    has_starts = op.Cast(op.Equal(op.Shape(bounds), twice), to=ir.DataType.INT64)
    ends = op.Slice(bounds, [0], batch)
    starts = op.Mul(op.Slice(bounds, op.Neg(batch), [END]), has_starts)
    before_end, before_start = (op.Less(positions, op.Unsqueeze(edge, [1, 2, 3])) for edge in (ends, starts))
    return op.And(before_end, op.Not(before_start))
