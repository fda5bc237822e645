"""Mixtures of experts, in the ways in which they are written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

EXPERTS, WIDTH = 4, 8


class Mixture(nn.Module):
    """`dispatch(module, x, chosen, shares)` sends each row to its two experts. The forward returns a loss."""

    def __init__(self, dispatch, dropout=0.0, experts=EXPERTS):
        super().__init__()
        self.dispatch = dispatch
        self.inner = nn.Linear(WIDTH, WIDTH)
        self.router = nn.Linear(WIDTH, experts)
        self.stacked = nn.Parameter(torch.randn(experts, WIDTH, WIDTH) / 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 5), nn.GELU(), nn.Dropout(dropout), nn.Linear(5, WIDTH))
            for _ in range(experts)
        )

    def forward(self, x):
        hidden = self.inner(x)
        shares, chosen = self.router(hidden).softmax(-1).topk(2)
        y = self.dispatch(self, hidden, chosen, shares)
        return F.mse_loss(y, x), y


def grouped(m, x, chosen, shares):
    order = chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=len(m.experts)).cumsum(0).int()
    y = F.grouped_mm(x[order // 2], m.stacked.mT, offs=ends).tanh()
    return torch.zeros_like(x).index_add(0, order // 2, y * shares.flatten()[order, None])


def by_positions(m, x, chosen, shares):
    y = torch.zeros_like(x)
    for index, expert in enumerate(m.experts):
        rows, rank = torch.where(chosen == index)
        y.index_add_(0, rows, expert(x[rows]) * shares[rows, rank, None])
    return y


def by_masks(m, x, chosen, shares):
    y = torch.zeros_like(x)
    for index, expert in enumerate(m.experts):
        is_chosen = chosen == index
        mask = is_chosen.any(-1)
        y[mask] += expert(x[mask]) * shares[is_chosen].unsqueeze(1)
    return y


def by_copies(m, x, chosen, shares):
    copies = x.repeat_interleave(2, dim=0)
    y = torch.empty_like(copies)
    for index, expert in enumerate(m.experts):
        y[chosen.view(-1) == index] = expert(copies[chosen.view(-1) == index])
    return (y.view(*shares.shape, -1) * shares.unsqueeze(-1)).sum(1)


def by_splitting(m, x, chosen, shares):
    order = chosen.flatten().argsort()
    counts = F.one_hot(chosen, len(m.experts)).sum((0, 1)).tolist()
    y = torch.cat([expert(part) for expert, part in zip(m.experts, x[order // 2].split(counts), strict=True)])
    return (y[order.argsort()].view(-1, 2, WIDTH) * shares.unsqueeze(-1)).sum(1)


def _add_expert(m, index, y, x, chosen, shares):
    rows, rank = torch.where(chosen == index)
    y.index_add_(0, rows, m.experts[index](x[rows]) * shares[rows, rank, None])


def if_any(m, x, chosen, shares):
    y = torch.zeros_like(x)
    for rank in range(2):
        for index, expert in enumerate(m.experts):
            mask = chosen[:, rank] == index
            if mask.any():
                y[mask] += expert(x[mask]) * shares[mask, rank].unsqueeze(1)
    return y


def unless_empty(m, x, chosen, shares):
    y = torch.zeros_like(x)
    for index, expert in enumerate(m.experts):
        rows, rank = torch.where(chosen == index)
        if rows.numel() == 0:
            continue
        y = y.index_add(0, rows, expert(x[rows]) * shares[rows, rank, None])
    return y


def up_to_capacity(m, x, chosen, shares):
    y, capacity = torch.zeros_like(x), 2
    for index, expert in enumerate(m.experts):
        rows = (chosen == index).any(-1).nonzero().squeeze(-1)
        if len(rows) > capacity:
            rows = rows[:capacity]
        if len(rows) > 0:
            y.index_add_(0, rows, expert(x[rows]) * shares[rows, :1])
    return y


def by_counts(m, x, chosen, shares):
    y = torch.zeros_like(x)
    counts = torch.bincount(chosen.flatten(), minlength=len(m.experts)).tolist()
    for index in range(len(m.experts)):
        if counts[index] > 0:
            _add_expert(m, index, y, x, chosen, shares)
    return y


def over_nonzero(m, x, chosen, shares):
    """It has a slot behind the last expert, which no row chooses."""
    y = torch.zeros_like(x)
    for index in F.one_hot(chosen, len(m.experts) + 1).sum((0, 1)).nonzero():
        _add_expert(m, index[0], y, x, chosen, shares)
    return y


def over_unique(m, x, chosen, shares):
    y = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        _add_expert(m, index, y, x, chosen, shares)
    return y


def batches(sizes=(9, 1, 2, 30, 1, 3)):
    """The small ones leave some experts idle."""
    return [(3 * torch.randn(size, WIDTH),) for size in sizes]


def language_model(model_type, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 8, "num_experts_per_tok": 2}
    others = {"use_cache": False, "initializer_range": 0.2, "output_router_logits": True}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, **others | settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def texts(shapes=((3, 7), (1, 2), (2, 9))):
    found = []
    for shape in shapes:
        ids, mask = torch.randint(40, shape), torch.ones(shape, dtype=torch.int64)
        mask[1:, -2:] = 0
        found.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return found
