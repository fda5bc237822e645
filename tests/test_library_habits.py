"""What the code of well-known architectures does, each in a few lines and beside PyTorch."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer, UnsupportedModelError, optim
from tests.support import Lambda, assert_follows_pytorch


def rows():
    return [(torch.randn(count, 4),) for count in (3, 5)]


def linear(forward, **members):
    return Lambda(forward, layer=nn.Linear(4, 4), **members)


class Factory(dict):
    def __getitem__(self, name):
        return super().__getitem__(name)()


def test_a_dict_that_makes_its_items_is_watched_as_it_stores_them(caplog):
    activations = Factory(used=nn.Tanh, unused=nn.PReLU)
    model = linear(lambda m, x: activations["used"](m.layer(x)).sum())
    with caplog.at_level("INFO", "ort_trainer"):
        trainer = assert_follows_pytorch(model, rows())
    assert caplog.text.count("Building") == 1
    activations["used"] = nn.Sigmoid
    x = torch.randn(3, 4)
    expected = model(x)
    torch.testing.assert_close(trainer.train_step(x), expected)


def test_draws_after_a_fixed_seed_are_constants():
    def forward(m, x):
        np.random.seed(3)
        random.seed(4)
        return (m.layer(x)[:, torch.tensor(np.random.permutation(4))] * x).sum() * random.random()

    assert_follows_pytorch(linear(forward), rows())


def test_loops_over_a_list_of_grids():
    def forward(m, x, grids):
        parts = x.split([height * width for height, width in grids.tolist()])
        peaks = torch.tensor([part.detach().max() for part in parts])
        return sum(m.layer(part).square().mean() for part in parts if len(part) > 1) * peaks.sum()

    grids = [torch.tensor([[2, 2], [1, 1]]), torch.tensor([[1, 3], [2, 1]])]
    assert_follows_pytorch(linear(forward), [(torch.randn(5, 4), grid) for grid in grids])


def test_masks_beside_other_indices():
    def forward(m, x):
        y = m.layer(x)
        rows, columns = x[:, 0] > 0, x[0] > 0
        first, second, third, fourth = (torch.stack([y, y * x]) for _ in range(4))
        first[:, rows] = y[rows].sin()
        second[:, x > 0] = y[0, 0]
        third[:, 1, columns] = first[:, 0, columns]
        fourth[torch.tensor([[1], [0]]), :, columns] = 2.0
        fourth[torch.tensor([[0]]), 0, (x[-1] > 0).nonzero()[:, 0]] = 3.0
        return torch.stack([first, second, third, fourth]).square().mean()

    assert_follows_pytorch(linear(forward), [*rows(), (-torch.ones(2, 4),)])


def test_a_convolution_of_volumes_without_a_bias():
    model = Lambda(lambda m, x: m.layer(x).square().mean(), layer=nn.Conv3d(2, 3, 2, 2, bias=False))
    assert_follows_pytorch(model, [(torch.randn(count, 2, 2, 4, 4),) for count in (3, 2)])


def test_a_flattened_grid_of_constants():
    def forward(m, x):
        grid, _ = torch.meshgrid(torch.arange(2.0), torch.arange(2.0), indexing="ij")
        return (m.layer(x) * grid.flatten()).square().mean()

    assert_follows_pytorch(linear(forward), rows())


def test_a_branch_on_a_length_that_a_tensor_has_padded():
    def forward(m, x):
        y = nn.functional.pad(m.layer(x).T, (1, -x.shape[0] % m.stride))
        return y.square().mean() if y.shape[1] > 5 else y.sum()

    model = linear(forward)
    model.register_buffer("stride", torch.tensor(4))
    assert_follows_pytorch(model, rows())


def test_rounding_to_digits_is_pythons():
    def forward(m, x, numbers):
        rounded = [round(number, 2) for number in numbers.tolist()]
        return m.layer(x).sum(), torch.tensor(rounded, dtype=torch.float64)

    numbers = [2.675, 0.125, 0.375, -1.005, 0.285, 8.345, 1 / 3]
    trainer = ORTTrainer(linear(forward), optim_config=optim.SGDConfig())
    _, rounded = trainer.train_step(*rows()[0], torch.tensor(numbers, dtype=torch.float64))
    assert rounded.tolist() == [round(number, 2) for number in numbers]


def test_a_write_after_reshapes_of_sizes_that_depend_on_data():
    def forward(m, x):
        count = (x > 0).sum()
        if not count:
            raise ValueError
        both = torch.cat([x.new_ones(count, 4), m.layer(x)])
        rest = both.narrow(0, count, both.shape[0] - count.item()).T.reshape(2 * x.shape[0], 2)
        both[0] = 0
        return rest.square().mean() + both.sum()

    assert_follows_pytorch(linear(forward), rows())


UNREPEATABLE = {
    "a draw before the seed": (lambda: (np.random.rand(), np.random.seed(0))[0], "numpy.random"),
    "no seed": (lambda: (np.random.seed(0), np.random.seed(), np.random.rand())[2], "numpy.random"),
    "the clock": (lambda: (random.seed(int(time.time())), random.random())[1], "Python's random"),
    "PyTorch's seed": (lambda: (torch.manual_seed(0), torch.rand(()))[1], "after torch.manual_seed"),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_other_seeded_draws_are_refused(name):
    draw, reason = UNREPEATABLE[name]
    np.random.seed(0)  # so that the first of them ends where it began
    trainer = ORTTrainer(linear(lambda m, x: m.layer(x).sum() * draw()), optim_config=optim.SGDConfig())
    with pytest.raises(UnsupportedModelError, match=f"(?s){reason}.*onnxrt"):
        trainer.train_step(*rows()[0])
