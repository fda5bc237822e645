"""An optimizer that makes its own update, on several ranks."""

import pytest
import torch
import torch.nn.functional as F

from ort_trainer import ConfigError
from tests.distributed.ranks import joined_batches, run_ranks, share, trainer_for
from tests.eager_optimizers import Optimistic
from tests.support import assert_identical, mlp


class Noisy(Optimistic):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn_like(weight)


def beside_one_process(rank, size):
    model = mlp()
    with pytest.raises(ConfigError, match="cannot be sharded"):
        trainer_for(model, Optimistic(model.parameters()), stage=1)
    torch.manual_seed(0)
    twin = mlp()
    trainer, optimizer = trainer_for(model, Optimistic(model.parameters()), window=2), Optimistic(twin.parameters())
    for index, (x, y) in enumerate(joined_batches(6)):
        trainer.train_step(share((x, y), rank, size))
        (F.cross_entropy(twin(x), y) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())

    torch.manual_seed(rank)
    trainer = trainer_for(model, Noisy(model.parameters()))
    for batch in joined_batches(2):
        trainer.train_step(share(batch, rank, size))
    return model.state_dict()


def test_ranks_equal_one_process_and_one_another_even_if_the_step_draws():
    assert_identical(*run_ranks(2, beside_one_process))
