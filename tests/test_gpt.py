"""A small GPT with the habits of hand-written ones: tied weights, heads by `view`, and a loss that is optional."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ORTTrainer

WORDS, WIDTH, HEADS, CONTEXT = 23, 16, 2, 12


class Layer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.mix_in = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix_out = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.register_buffer("visible", torch.ones(1, 1, CONTEXT, CONTEXT).tril())

    def attend(self, query, key, value):
        if self.fused:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        length = query.size(2)
        scores = query @ key.transpose(-2, -1) / math.sqrt(key.size(-1))
        return scores.masked_fill(self.visible[:, :, :length, :length] == 0, -math.inf).softmax(-1) @ value

    def forward(self, x):
        parts = self.mix_in(self.norms[0](x)).split(WIDTH, dim=2)
        heads = [part.view(*x.shape[:2], HEADS, -1).transpose(1, 2) for part in parts]
        x = x + self.mix_out(self.attend(*heads).transpose(1, 2).contiguous().view(x.shape))
        return x + self.feed(self.norms[1](x))


class GPT(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.tables = nn.ModuleDict({"word": nn.Embedding(WORDS, WIDTH), "place": nn.Embedding(CONTEXT, WIDTH)})
        self.layers = nn.Sequential(Layer(fused), Layer(fused), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.tables.word.weight = self.head.weight

    def forward(self, words, following=None):
        assert words.size(1) <= CONTEXT, f"{words.size(1)} words are too many"
        places = torch.arange(0, words.size(1), dtype=torch.long, device=words.device)
        x = self.layers(self.tables.word(words) + self.tables.place(places))
        if following is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, WORDS), following.view(-1), ignore_index=-1)


def decaying_matrices_only(model):
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    vectors = [weight for weight in model.parameters() if weight.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    # The keys' bias has no gradient but rounding noise, which Adam would magnify at its usual eps.
    return torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-4)


@pytest.mark.parametrize("fused", [True, False], ids=["fused attention", "attention by hand"])
def test_training_and_evaluation_follow_pytorch(fused):
    model = GPT(fused)
    twin = copy.deepcopy(model)
    trainer = ORTTrainer(model, optim_config=decaying_matrices_only(model))
    optimizer = decaying_matrices_only(twin)
    for shape in (4, 8), (3, CONTEXT), (2, 5):
        words, following = torch.randint(WORDS, (2, *shape))
        following[0, 0] = -1
        logits, loss = twin(words, following)
        torch.testing.assert_close(trainer.train_step(words, following), (logits, loss))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(trainer.eval_step(words, following), twin(words, following))
        torch.testing.assert_close(trainer.eval_step(words), twin(words))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
