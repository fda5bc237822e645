"""Ordinary PyTorch code that the stock export refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.live.twin import counted_builds
from tests.support import Lambda, assert_follows_pytorch, mlp


def test_views_find_the_strides_that_pytorch_gives():
    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (part.view(batch, length, 2, 4).transpose(1, 2) for part in self.qkv(x).split(8, 2))
        turned = self.qkv(x).transpose(1, 2)
        results = [
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).contiguous().view(batch, length, 8),
            F.scaled_dot_product_attention(q, k, v).transpose(1, 2).view(batch, length, 8),
            self.batch_norm(turned).view(batch, -1),
            F.instance_norm(turned).view(batch, -1),
            F.group_norm(turned, 2).view(batch, -1),
            F.adaptive_avg_pool2d(q, (3, 2)).contiguous().view(batch, -1),
            F.adaptive_max_pool1d(turned, 2).contiguous().view(batch, -1),
            F.logsigmoid(turned).contiguous().view(batch, -1),
            F.mse_loss(turned, turned.flip(0), reduction="none").transpose(1, 2).contiguous().view(batch, -1),
            q.var(-1).contiguous().view(batch, -1),
        ]
        return sum(result.sin()[:, ::2].mean() for result in results)

    model = Lambda(forward, qkv=nn.Linear(8, 24), batch_norm=nn.BatchNorm1d(24))
    assert_follows_pytorch(model, [(torch.randn(*shape, 8),) for shape in ((3, 5), (2, 7))])


def test_transformers_take_any_mask_without_is_causal():
    def forward(self, x, mask):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.transformer(x, x, src_mask=mask, tgt_mask=causal + mask).sin().mean()

    model = Lambda(forward, transformer=nn.Transformer(8, 2, 1, 1, 8, dropout=0.0, batch_first=True))
    masks = [nn.Transformer.generate_square_subsequent_mask(5), torch.randn(5, 5), torch.zeros(7, 7)]
    assert_follows_pytorch(model, [(torch.randn(3, len(mask), 8), mask) for mask in masks])


def test_uint8_labels():
    def loss_fn(logits, labels):
        return F.cross_entropy(logits, labels) + F.nll_loss(logits, labels, ignore_index=1)

    batches = [(torch.randn(4, 6), torch.tensor([0, 1, 156, 199], dtype=torch.uint8)) for _ in range(2)]
    assert_follows_pytorch(mlp(classes=200), batches, loss_fn)


def test_choosing_between_booleans():
    def forward(self, x):
        y = self.net(x)
        high, wide = y > 0, y.abs() > 0.2
        masks = [high.masked_fill(wide, 0), high.masked_fill(wide[:1], True), torch.where(wide, high, ~high)]
        return sum((y * mask).sin().sum() * weight for weight, mask in enumerate(masks, 1))

    assert_follows_pytorch(Lambda(forward, net=mlp()), [(torch.randn(rows, 6),) for rows in (5, 3)])


@pytest.mark.exports
def test_a_loop_over_chunks_builds_once_for_each_number_of_them():
    def forward(self, x):
        starts = range(0, x.shape[0], 4)
        assert isinstance(starts, range)
        return sum(self.net(x[start : min(start + 4, x.shape[0])]).logsumexp(0).sum() for start in starts)

    with counted_builds() as builds:
        assert_follows_pytorch(Lambda(forward, net=mlp()), [(torch.randn(rows, 6),) for rows in (7, 6, 8, 11, 10, 3)])
    assert len(builds) == 3
