"""Fused attention, and the rows that are left out around it, against standard operators."""

import functools

import numpy as np
import onnx_ir as ir
import pytest

from ort_trainer import register_gradient
from ort_trainer._compile.autodiff import RULES
from ort_trainer._compile.fusions import fuse
from ort_trainer._compile.lowering import lower
from ort_trainer._compile.lowering.native.kernels import input_position, is_kernel
from ort_trainer._graph import attribute
from ort_trainer._graph.target import Target
from tests.native.graphs import assert_trains_alike, build, dropout, normal

LOWEST = np.finfo(np.float32).min


def attend(op, q, k, v, mask=None, *, drops=False):
    """On [batch, length, heads, features]."""
    q, k, v = (op.swap(x, 1, 2) for x in (q, k, v))
    scores = op.Div(op.MatMul(q, op.swap(k, 2, 3)), 3.0)
    if mask is not None:
        scores = op.Where(mask, scores, -np.inf) if mask.dtype == ir.DataType.BOOL else op.Add(mask, scores)
    weights = op.Softmax(scores, axis=-1)
    return op.MatMul(dropout(op, weights) if drops else weights, v)


def heads(batch, queries, keys, count, depth, width):
    return [normal(batch, queries, count, depth), -normal(batch, keys, count, depth), normal(batch, keys, count, width)]


def masks(batch, queries, keys):
    lengths = 1 + np.arange(batch) * 7 % keys
    padding = np.arange(keys) < lengths[:, None, None, None]
    yield np.tril(np.ones((queries, keys), bool))
    yield np.where(padding, 0, -np.inf).astype(np.float32)
    yield np.where(padding[..., ::-1], 0, LOWEST).astype(np.float32)
    yield np.where(normal(batch, 1, queries, keys) > 1, 0, LOWEST).astype(np.float32)  # some rows see nothing
    yield normal(queries, 1)


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1, 1, 1), (2, 5, 7, 3, 4, 9), (3, 17, 16, 2, 16, 16), (2, 55, 49, 1, 70, 33), (4, 101, 131, 2, 8, 8)],
)
@pytest.mark.parametrize("drops", [False, True])
def test_attention(sizes, drops):
    for mask in ([], *([mask] for mask in masks(*sizes[:3]))):
        kernels = assert_trains_alike(lambda *x: attend(*x, drops=drops), [*heads(*sizes), *mask], fixed=[3])
        assert kernels.count("Attention") == kernels.count("AttentionGrad") == 1


@pytest.mark.parametrize("fixed", [(0,), (1,), (2,), (0, 1), (1, 2), ()])
def test_frozen_operands_other_layouts_and_a_factor_for_each_row(fixed):
    def forward(op, q, k, v, factors):
        q, k = op.swap(q, 1, 2), op.swap(k, 0, 1)  # heads first, and positions first
        return op.Mul(attend(op, q, k, v, drops=True), factors)

    arrays = [normal(2, 3, 9, 4), normal(9, 2, 3, 4), normal(2, 9, 3, 4), normal(2, 1, 9, 1).round()]
    assert "AttentionGrad" in assert_trains_alike(forward, arrays, fixed=(*fixed, 3))


@pytest.mark.parametrize(("order", "count"), [((0, 1, 2), 1), ((0, 1, 2), 3), ((1, 0, 2), 3), ((0, 1, 1), 3)])
def test_one_projection_for_all_three(order, count):
    def forward(op, x):
        parts = op.node("Split", [x, [4 * count] * 3], {"axis": 2}, outputs=3)
        return attend(op, *(op.reshape(parts[index], [2, 9, count, 4]) for index in order), drops=True)

    assert "AttentionGrad" in assert_trains_alike(forward, [normal(2, 9, 12 * count)])


def test_heads_that_are_merged_with_the_batch_drop_the_same_weights():
    def forward(op, q, flipped_k, v):
        return op.MatMul(dropout(op, op.Softmax(op.MatMul(q, flipped_k))), v)

    assert "AttentionGrad" in assert_trains_alike(forward, [normal(3, 9, 4), normal(3, 4, 7), normal(3, 7, 5)])


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 1, 1, 7), (2, 3, 5, 7), (5, 1)])
def test_a_learned_bias(shape):
    assert "AttentionGrad" in assert_trains_alike(attend, [*heads(2, 5, 7, 3, 4, 9), normal(*shape)])


@pytest.mark.parametrize("keys", [481, 500])
def test_long_sequences_whose_heads_share_keys(keys):
    """The keys come in several chunks, and several threads take the queries of one head."""

    def forward(op, q, k, v, mask):
        k, v = (op.reshape(op.expand(op.Unsqueeze(x, [3]), [1, keys, 1, 2, 20]), [1, keys, 2, 20]) for x in (k, v))
        return attend(op, op.Mul(q, 4.0), k, v, mask, drops=True)

    behind = np.arange(300)[:, None] + keys - 300 - np.arange(keys)
    window = (behind >= 0) & (behind < 130)
    arrays = [normal(1, 300, 2, 20), normal(1, keys, 1, 20), normal(keys, 20)[None, :, None]]
    for mask in (behind >= 0, window, window[::-1].copy(), np.where(window, normal(300, keys), LOWEST)):
        assert "AttentionGrad" in assert_trains_alike(forward, [*arrays, mask])


def test_a_learned_factor_for_each_row_stays_outside_the_kernel():
    def forward(op, q, k, v, factors):
        return op.Mul(attend(op, q, k, v), factors)

    assert "AttentionGrad" in assert_trains_alike(forward, [*heads(2, 5, 7, 3, 4, 9), normal(3, 1, 1)])


def test_a_users_rule_for_softmax_is_followed(monkeypatch):
    monkeypatch.setitem(RULES, "Softmax", RULES["Softmax"])  # restores it afterwards
    register_gradient("Softmax")(lambda op, node, grad: [grad])
    assert "Attention" not in assert_trains_alike(attend, heads(2, 5, 7, 3, 4, 9))


@pytest.mark.parametrize(
    ("between", "is_fused"),
    [
        (lambda op, x: op.Identity(op.Reshape(x, [2, 3, 5, 5])), True),
        (lambda op, x: op.swap(op.swap(x, 1, 2), 1, 2), True),
        (lambda op, x: op.swap(x, 2, 3), False),
        (lambda op, x: op.Slice(x, [-1], [-99], [3], [-1]), False),
        (lambda op, x: op.Add(x, x), False),
    ],
)
def test_only_views_that_change_nothing_are_looked_through(between, is_fused):
    def forward(op, q, flipped_k, v):
        return op.MatMul(between(op, op.Softmax(between(op, op.MatMul(q, flipped_k)))), v)

    kernels = assert_trains_alike(forward, [normal(2, 3, 5, 4), normal(2, 3, 4, 5), normal(2, 3, 5, 6)])
    assert ("AttentionGrad" in kernels) == is_fused


@pytest.mark.parametrize(
    "forward",
    [
        lambda op, scores, v: op.MatMul(op.Softmax(scores, axis=2), v),
        lambda op, scores, v: op.Add(op.MatMul(op.Softmax(scores), v), scores),
        lambda op, scores, v: op.Add(op.MatMul(weights := op.Softmax(scores), v), weights),
        lambda op, scores, v: op.MatMul(op.Softmax(op.Mul(scores, op.ReduceMean(v, keepdims=0))), v),
        lambda op, scores, v: op.MatMul(op.Softmax(scores), op.ReduceMean(v, [1])),
    ],
    ids=["other axis", "scores read twice", "weights read twice", "learned scale", "broadcast heads"],
)
def test_what_only_resembles_attention_is_not_fused(forward):
    model, _ = build(lambda op, x, v: [forward(op, op.MatMul(x, x), v)], [normal(2, 3, 5, 5)] * 2)
    fuse(model)
    assert "FusedAttention" not in [node.op_type for node in model.graph]


@pytest.mark.parametrize(("count", "is_fused"), [(4, True), (5, False), (1000, False)])
def test_a_long_sum_is_not_taken_for_masks(count, is_fused):
    def emit(op, x):
        return [op.MatMul(op.Softmax(functools.reduce(op.Add, [x] * count, op.MatMul(x, x))), x)]

    model, _ = build(emit, [normal(1, 1, 2, 2)])
    fuse(model)
    assert any(node.op_type == "FusedAttention" for node in model.graph) == is_fused


def encoder(pool):
    def forward(op, x, mask, scale, *weights):
        def linear(x, weight):
            return op.reshape(op.Gemm(op.Flatten(x, axis=2), weight, scale, transB=1), [5, 11, 8])

        for _ in range(2):
            q, k, v = (op.reshape(linear(x, weight), [5, 11, 2, 4]) for weight in weights[:3])
            mixed = op.reshape(op.swap(attend(op, q, k, v, mask, drops=True), 1, 2), [5, 11, 8])
            x = op.LayerNormalization(op.Add(dropout(op, op.Gelu(linear(mixed, weights[3]))), x), scale)
        return pool(op, x)

    return forward


@pytest.mark.parametrize(
    ("pool", "sparse_products"),
    [
        (lambda op, x: op.Gather(x, op.constant(0), axis=1), 8),
        (lambda op, x: op.Add(*(op.Gather(x, op.constant(at), axis=1) for at in (-1, 4))), 8),
        (lambda op, x: x, 4),  # the keys and values alone
        (lambda op, x: op.Gather(op.Div(x, op.ReduceL2(x, [2])), op.constant(0), axis=1), 4),
    ],
)
def test_positions_that_reach_no_output_are_left_out(pool, sparse_products):
    for mask in masks(5, 11, 11):
        arrays = [normal(5, 11, 8), mask, normal(8), *normal(4, 8, 8) / 3]
        assert_trains_alike(encoder(pool), arrays, fixed=[1])
    model, _ = build(lambda *inputs: [encoder(pool)(*inputs)], arrays)
    for node in model.graph:
        if node.op_type == "Dropout":
            node.op_type = "Identity"
            node.resize_inputs(1)
    fuse(model)
    lower(model, Target(native=True))
    products = [node for node in model.graph if is_kernel(node, "Gemm") and not attribute(node, "flip_left")]
    sparse = [node for node in products if not attribute(node, "absent") >> input_position(node, "live_rows") & 1]
    assert len(sparse) == sparse_products
