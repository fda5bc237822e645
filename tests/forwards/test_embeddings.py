"""The options of embeddings against PyTorch's."""

import torch
from torch import nn

from tests.forwards.ways_in import each_way
from tests.support import Lambda


def batches():
    repeated = [(torch.randint(7, shape),) for shape in ((3, 6), (4, 9), (1, 1))]
    return [(torch.tensor([[0, 2], [3, 4]]),), *repeated]  # no id repeats in the first, which a build would check


@each_way
def test_gradients_scaled_by_frequency(train):
    def forward(model, ids):
        rows = model.table(ids).sin().sum() + model.table(ids[:, 0].int()).cos().sum()
        return rows + model.mean(ids).sin().sum() + model.sum(ids, per_sample_weights=ids.cos()).sin().sum()

    bags = {mode: nn.EmbeddingBag(7, 2, mode=mode, padding_idx=2, scale_grad_by_freq=True) for mode in ("mean", "sum")}
    train(Lambda(forward, table=nn.Embedding(7, 2, padding_idx=1, scale_grad_by_freq=True), **bags), batches())


@each_way
def test_max_norm_edits_the_rows_that_are_looked_up(train):
    def forward(model, ids):
        return model.table(ids).sin().sum() + model.table(6 - ids).cos().sum() + model.bags(ids).sin().sum()

    tables = {"table": nn.Embedding(9, 3, max_norm=0.8), "bags": nn.EmbeddingBag(9, 3, max_norm=1.5, norm_type=1)}
    train(Lambda(forward, **tables), batches())
