"""RMSNorm, rotary embeddings, gated units and attention's variants, as people write them, against PyTorch."""

import collections
import math

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from ort_trainer import register_gradient
from ort_trainer._compile.autodiff import RULES
from ort_trainer._compile.lowering.native.kernels import input_position
from ort_trainer._graph import attribute
from ort_trainer._native.table import FactorPlace, GateCurve, Layout
from tests.native.graphs import assert_trains_alike, normal
from tests.support import Lambda, assert_follows_pytorch


def nodes_of(trainer):
    return list(trainer._programs._entries[0].program.step.model.unpack().graph)


def train_side_by_side(functions, shapes, native, **members):
    """Gives each function a projection of its own of one input. Returns the step's nodes."""

    def forward(m, x):
        results = [function(m, m.projection(x) + index / 7).flatten() for index, function in enumerate(functions)]
        y = torch.cat(results)
        return (y * torch.arange(y.numel()).cos()).sum() / 10

    model = Lambda(forward, projection=nn.Linear(3, 24), **members)
    batches = [(torch.randn(*shape, 3),) for shape in shapes]
    return nodes_of(assert_follows_pytorch(model, batches, options={"utils": {"native_kernels": native}}))


def count(nodes):
    return collections.Counter(node.op_type for node in nodes)


def test_norms_and_gated_units(native):
    def root(x):
        return x.pow(2).mean(-1, keepdim=True) + 1e-6

    def joined(x, order):
        gate, factor = x.chunk(2, -1)[::order]
        return F.silu(gate) * factor

    norms = [
        lambda m, x: m.scale * (x * root(x).rsqrt()),
        lambda m, x: x * root(x).rsqrt() * (1 + m.scale),
        lambda m, x: x * root(x) ** -0.5,
        lambda m, x: x / (1e-3 + (x * x).mean(2, keepdim=True)).sqrt() * m.scale,
        lambda m, x: m.norm(x),
        lambda m, x: F.rms_norm(x, [24]),
        lambda m, x: (y := x * root(x).rsqrt()) * m.scale + y,
        lambda m, x: x * root(x).rsqrt() * m.scale[:1],
    ]
    units = [
        lambda m, x: F.silu(x),
        lambda m, x: torch.sigmoid(1.702 * x) * x,
        lambda m, x: x.cos() * F.silu(x),
        lambda m, x: F.gelu(x) * x,
        lambda m, x: F.gelu(x, approximate="tanh") * x.sin(),
        lambda m, x: joined(x, 1),
        lambda m, x: joined(x, -1),
        lambda m, x: F.gelu(x[..., :12]) * x[..., 12:],
        lambda m, x: F.silu(x[..., ::2]) * x[..., 1::2],
        lambda m, x: F.silu(x) * m.scale,
        lambda m, x: (y := F.silu(x)) * x + y,
    ]
    others = [
        lambda m, x: x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(),
        lambda m, x: x * root(x.cos()).rsqrt(),
        lambda m, x: x * torch.sigmoid(x + 1),
        lambda m, x: x + m.up(m.down(x)) * 0.3,
        lambda m, x: (y := m.up(m.down(x))) * 0.3 + y,
    ]
    members = {"norm": nn.RMSNorm(24), "down": nn.Linear(24, 2, bias=False), "up": nn.Linear(2, 24, bias=False)}
    nodes = train_side_by_side(norms + units + others, [(2, 5), (3, 17)], native, scale=torch.randn(24), **members)
    kinds = count(nodes)
    assert kinds["RmsNorm"] == kinds["RmsNormGrad"] == native * len(norms)
    assert kinds["GatedUnit"] == kinds["GatedUnitGrad"] == native * len(units)
    assert sum(node.op_type == "GatedUnit" and bool(attribute(node, "factor_place")) for node in nodes) == native * 3


def test_rotary_embeddings(native):
    def tables(m, x, width):
        angles = torch.arange(x.shape[-2])[:, None] * m.rates[:width]  # learned, and unlike within a pair
        return angles.cos(), angles.sin()

    def halves(m, x):
        cos, sin = tables(m, x, x.shape[-1])
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def neighbours(m, x):
        cos, sin = tables(m, x, x.shape[-1])
        return sin * torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) + cos * x

    def unbound(m, x):
        cos, sin = tables(m, x, 8)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return x * cos + torch.stack([-odd, even], -1).reshape(x.shape) * sin

    def by_halves(m, x):
        cos, sin = tables(m, x, 4)
        first, second = x[..., :4], x[..., 4:]
        return torch.cat([first * cos + second * sin, first * -sin + second * cos], 3)

    def by_pairs(m, x):
        cos, sin = tables(m, x, 4)
        pairs = x.reshape(*x.shape[:-1], -1, 2)
        even, odd = pairs[..., 0], pairs[..., 1]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3)

    def uneven(m, x):
        cos, sin = tables(m, x, 8)
        return x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin

    forms = [halves, neighbours, unbound, by_halves, by_pairs]
    forms += [lambda m, x, turn=turn: torch.cat([turn(m, x[..., :6]), x[..., 6:]], -1) for turn in (halves, neighbours)]
    on_heads = [lambda m, x, form=form: form(m, x.unflatten(-1, (3, 8)).transpose(1, 2)) for form in (*forms, uneven)]
    kinds = count(train_side_by_side(on_heads, [(2, 5), (3, 9)], native, rates=torch.rand(8)))
    assert kinds["Rotary"] == native * 2 * len(forms)


def test_ways_to_attend(native):
    attend = F.scaled_dot_product_attention

    def split(x, counts):
        return [part.transpose(1, 2) for part in x.unflatten(-1, (6, 4)).split(counts, 2)]

    def bias(m, x):
        return m.bias[:, : x.shape[1], : x.shape[1]]

    def repeated_before_moving(m, x):
        q, k, v = x[..., :16], x[..., 16:], x[..., 8:16]
        k, v = (t.unflatten(-1, (2, 1, 4)).expand(-1, -1, -1, 2, -1).flatten(2, 3) for t in (k, v))
        return attend(*(t.transpose(1, 2) for t in (q.unflatten(-1, (4, 4)), k, v)), is_causal=True)

    def one_head_for_all(m, x):
        q, k, v = split(x, [4, 1, 1])
        return (q @ k.mT).softmax(-1) @ v

    def stacked(x):
        return x.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)

    def indexed(m, x):
        heads = stacked(x)
        return ((heads[0] * 0.4) @ heads[1].mT + bias(m, x)).softmax(-1) @ heads[2]

    def capped(m, x):
        q, k, v = split(3 * x, [2, 2, 2])
        return (torch.tanh(q @ k.mT * 0.5 / 2.0) * 2.0 + bias(m, x)).softmax(-1) @ v

    def sees(x):
        return (x[:, None, :, :1] > 0) & (x[:, None, None, :, 1] > -0.5)  # some rows see nothing

    def filled(m, x, fill):
        q, k, v = split(x, [2, 2, 2])
        causal = torch.full((x.shape[1], x.shape[1]), fill).triu(1)  # the same number, but added
        return (q @ k.mT / 2 + bias(m, x) + causal * (fill < -1e8)).masked_fill(~sees(x), fill).softmax(-1) @ v

    def merged(m, x):
        q, k, v = (t.flatten(0, 1) for t in split(x, [2, 2, 2]))
        scores = (torch.bmm(q, k.mT / 3) + x[..., 0].repeat(2, 1)[:, None]).unflatten(0, (-1, 2))
        return torch.bmm(scores.where(sees(x), torch.finfo(x.dtype).min).softmax(-1).flatten(0, 1), v)

    def sliced(m, x):
        return attend(*(x[..., at : at + 8].unflatten(-1, (2, 4)).transpose(1, 2) for at in (0, 8, 16)))

    def padding(x):
        return (x[..., 0] > 0) & (torch.arange(x.shape[1]) > 0)

    forms = [
        lambda m, x: filled(m, x, -1e9),
        lambda m, x: filled(m, x, -1e4),
        merged,
        sliced,
        lambda m, x: (x @ x.cos().mT / 5 + bias(m, x)[0]).softmax(2) @ x,
        lambda m, x: m.heads(x, x, x, key_padding_mask=padding(x))[0],
        lambda m, x: m.heads(x, x, x, key_padding_mask=padding(x), need_weights=False)[0],
        lambda m, x: m.heads(x[:, 1:], x, x.sin(), need_weights=False)[0],
        lambda m, x: attend(*split(x, [4, 1, 1]), enable_gqa=True),
        repeated_before_moving,
        one_head_for_all,
        lambda m, x: attend(*stacked(x).unbind(), attn_mask=sees(x)),
        lambda m, x: attend(*stacked(x).unbind(), attn_mask=bias(m, x).masked_fill(~sees(x), -math.inf), scale=1.0),
        indexed,
        capped,
    ]
    members = {"bias": torch.randn(2, 19, 19), "heads": nn.MultiheadAttention(24, 2, batch_first=True)}
    nodes = train_side_by_side(forms, [(2, 5), (3, 19)], native, **members)
    kernels = [node for node in nodes if node.op_type == "AttentionGrad"]
    assert len(kernels) == native * len(forms)
    layouts = collections.Counter(attribute(node, "q_layout") for node in kernels)
    in_place = [layouts[layout] for layout in (Layout.JOINED, Layout.JOINED_SEQUENCE_FIRST, Layout.SEQUENCE_FIRST)]
    assert in_place == [native * 8, native * 1, native * 2]
    assert not [node for node in nodes if node.op_type == "Expand" and len(node.outputs[0].shape or ()) == 5]


@pytest.mark.parametrize("family", ["Qwen3", "T5"])
def test_padding_is_left_out_wherever_it_lies(family):
    if family == "T5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
        model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes))
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = hf.Qwen3ForCausalLM(hf.Qwen3Config(vocab_size=30, num_hidden_layers=2, head_dim=4, **sizes))
    positions = torch.arange(21)
    right, left = positions < torch.tensor([[21], [4], [9]]), positions >= torch.tensor([[0], [17], [6]])
    tokens = torch.randint(30, (3, 21))
    batches = [
        (tokens, mask.long(), tokens.where(mask & labelled, -100))
        for mask, labelled in [(right, True), (left, True), (right, positions % 5 == 3), (right & left, positions < 8)]
    ]
    only_loss = Lambda(lambda m, x, mask, y: m.model(x, attention_mask=mask, labels=y).loss, model=model)
    nodes = nodes_of(assert_follows_pytorch(only_loss, batches))
    assert count_skipping(nodes) >= 16
    assert count(nodes)["Shape"] <= 6


def count_skipping(nodes):
    """Counts the forward products and attentions that are told which rows are live."""
    last = next(index for index, node in enumerate(nodes) if node.outputs[0].is_graph_output())
    able = [node for node in nodes[:last] if node.op_type in ("Gemm", "Attention")]
    return sum(not attribute(node, "absent", 0) >> input_position(node, "live_rows") & 1 for node in able)


def test_pooling_needs_only_the_positions_that_it_reads():
    def forward(m, x, weights):
        by_weight = m.layers[0](x) * weights.unsqueeze(-1).expand(-1, -1, 4).float()
        by_mask = (weights > 0)[..., None] * m.layers[1](x)
        by_index = m.layers[2](x)[torch.arange(len(x)), weights[:, 0]]
        by_gate = m.layers[3](x) * (m.gate * weights[..., None])  # whose gradient needs every row
        return ((by_weight + by_mask + by_gate).sum(1) + by_index).sin().sum()

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(3, 4) for _ in range(4)), gate=torch.zeros(()))
    batches = [(torch.randn(*shape, 3), torch.randint(-1, 2, shape)) for shape in [(5, 7), (6, 2)]]
    assert count_skipping(nodes_of(assert_follows_pytorch(model, batches))) == 3


@pytest.mark.parametrize("shape", [(1, 2), (3, 0, 4), (2, 3, 5, 34), (70, 1030)])
def test_kernels_on_awkward_shapes(shape):
    def forward(op, x, other, scale, cos, sin):
        results = [op.high_level("RmsNorm", x, scale, like=x, epsilon=1e-5)]
        results += [op.high_level("Rotary", x, cos, sin, like=x, is_interleaved=flag) for flag in (0, 1)]
        results += [op.high_level("GatedUnit", x, other, like=x, curve=curve.value) for curve in GateCurve]
        half = ir.val("", x.dtype, [*shape[:-1], shape[-1] // 2])
        places = FactorPlace.FIRST_HALF, FactorPlace.SECOND_HALF
        results += [op.high_level("GatedUnit", x, like=half, curve=0, factor_place=place.value) for place in places]
        return op.Concat(*results, axis=-1)

    x = 3 * normal(*shape)
    x[1:2] = 0
    turned = max(2, shape[-1] - 4)
    arrays = [x, np.cos(x), normal(shape[-1]), normal(turned), normal(*shape[:-2], 1, turned)]
    assert {"RmsNormGrad", "Rotary", "GatedUnitGrad"} <= set(assert_trains_alike(forward, arrays, fixed=[3, 4]))


def test_a_users_rule_for_a_part_of_a_formula_is_followed(monkeypatch):
    def silu(op, x):
        return op.Mul(x, op.Sigmoid(x))

    assert "GatedUnit" in assert_trains_alike(silu, [normal(2, 3)])
    monkeypatch.setitem(RULES, "Sigmoid", RULES["Sigmoid"])  # restores it afterwards
    register_gradient("Sigmoid")(lambda op, node, grad: [grad])
    assert "GatedUnit" not in assert_trains_alike(silu, [normal(2, 3)])
