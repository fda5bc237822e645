"""`batch.reduction`: the mean or the sum of a window's gradients, beside PyTorch's own accumulation."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F

from ort_trainer import ORTTrainer
from tests.bundle.bundles import Runner
from tests.distributed.ranks import joined_batches, run_ranks, share
from tests.support import Lambda, classification_batches, mlp

LIMIT = 1.0


def trainer_for(model, reduction="sum", loss_fn="cross_entropy", **options):
    options |= {"batch": {"gradient_accumulation_steps": 3, "reduction": reduction}, "utils": {"max_grad_norm": LIMIT}}
    return ORTTrainer(model, None, torch.optim.SGD(model.parameters(), 0.1), loss_fn, options)


def summed_update(twin, window):
    """Returns the summed loss, and the norm before clipping."""
    loss = sum(F.cross_entropy(twin(x), y) for x, y in window)
    twin.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), LIMIT)
    torch.optim.SGD(twin.parameters(), 0.1).step()
    return loss.item(), norm.item()


def test_a_sum_is_clipped_logged_and_flushed_as_in_pytorch():
    model, batches = mlp(), classification_batches(8)
    twin, trainer = copy.deepcopy(model), trainer_for(model)
    history = trainer.fit(batches, epochs=1, progress=False)
    for row, window in zip(history, (batches[:3], batches[3:6]), strict=True):
        assert (row["loss"], row["grad_norm"]) == pytest.approx(summed_update(twin, window), rel=1e-5)
    assert max(row["grad_norm"] for row in history) > LIMIT
    trainer.flush()
    assert trainer.train_step_info.grad_norm == pytest.approx(summed_update(twin, batches[6:])[1], rel=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_bundle_sums_too(tmp_path):
    model, batches = mlp(), classification_batches(3)
    twin, trainer = copy.deepcopy(model), trainer_for(model)
    trainer.train_step(batches[0])
    trainer.export_training_bundle(tmp_path / "bundle")
    runner = Runner(tmp_path / "bundle")
    for batch in batches[1:]:
        runner.step(*batch)
    runner.save()
    trainer.load_checkpoint(tmp_path / "bundle")
    summed_update(twin, batches)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def sum_on_ranks(rank, size, stage):
    model, batches = mlp(), joined_batches(3)
    trainer = trainer_for(model, distributed={"deepspeed_zero_optimization": {"stage": stage}})
    twin = copy.deepcopy(model)
    (row,) = trainer.fit([share(batch, rank, size) for batch in batches], epochs=1, progress=False)
    assert (row["loss"], row["grad_norm"]) == pytest.approx(summed_update(twin, batches), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("stage", [0, 1])
def test_ranks_are_still_averaged(stage):
    assert run_ranks(2, sum_on_ranks, stage) == [None] * 2


@pytest.mark.parametrize("count", [15, torch.tensor(15)], ids=["number", "tensor"])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", 1), ("sum", 0)])
def test_a_batch_that_counts_the_windows_items_warns_once_of_a_mean(reduction, expected, count):
    def forward(m, x, y, num_items_in_batch):
        return F.cross_entropy(m.net(x), y, reduction="sum") / num_items_in_batch

    trainer = trainer_for(Lambda(forward, net=mlp()), reduction, loss_fn=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x, y in classification_batches(3):
            trainer.train_step({"x": x, "y": y, "num_items_in_batch": count})
    assert sum("batch.reduction" in str(warning.message) for warning in caught) == expected
