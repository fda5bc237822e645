"""Tensors without elements, which the provider's kernels and cuDNN check for on the host."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.cuda.helpers import sgd, unchecked
from tests.support import Lambda

pytestmark = pytest.mark.cuda_mock


def test_a_selection_of_nothing():
    """Over the mock no mask selects. The provider fills an empty sum without a kernel, so its zero is real."""

    def forward(m, x, y, keep):
        z, y = m.linear(x)[keep], y[keep]
        others = [z.mean(), z.prod(0), z.norm(), z.norm(p=1, dim=0), (z > 0).any(), y.sum()]
        others += [F.cross_entropy(z, y, reduction="sum"), F.mse_loss(z, z * 2), m.head(z).softmax(1).sum((0, 1))]
        return z.sum(), sum(other.sum() for other in others), z.sum(0)

    head = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU())
    model = Lambda(lambda m, *batch: {"loss": sum((r := forward(m, *batch))[:2]), "sums": r[::2]}, head=head)
    model.linear = nn.Linear(6, 3)
    batch = torch.randn(5, 6), torch.randint(3, (5,)), torch.ones(5, dtype=torch.bool)
    total, by_column = sgd(model, unchecked("cuda"), None).train_step(*batch)["sums"]
    assert (total.tolist(), by_column.tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize(
    ("layer", "empty"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(), nn.Softmax(1)), torch.ones(0, 4)),
        (lambda: nn.Embedding(1000, 4), torch.ones(0, 2, dtype=torch.int64)),
        (lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3), nn.MaxPool2d(2)), torch.ones(0, 2, 8, 8)),
    ],
    ids=["dense", "embedding", "convolution"],
)
def test_an_input_without_rows(layer, empty):
    trainer = sgd(Lambda(lambda m, x: m.layer(x).sum(), layer=layer()), unchecked("cuda"), None)
    trainer.train_step(empty.new_ones(3, *empty.shape[1:]))
    assert trainer.train_step(empty).item() == 0
