"""Several ranks give the results of PyTorch in one process, or under its DistributedDataParallel."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from ort_trainer import amp
from ort_trainer._engine import buckets
from tests.distributed.ranks import joined_batches, run_ranks, share, trainer_for
from tests.support import Lambda, assert_identical, mlp


def beside_one_process(rank, size, stage):
    def optimize(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)  # so that the gradients' scale counts
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)

    model = mlp()
    torch.manual_seed(0)
    twin = mlp()
    (optimizer, scheduler), (twin_optimizer, twin_scheduler) = optimize(model), optimize(twin)
    # The optimizer brings whole moments from earlier training.
    twin(joined_batches(1)[0][0]).sum().backward()
    twin_optimizer.step()
    twin_optimizer.zero_grad()
    optimizer.load_state_dict(copy.deepcopy(twin_optimizer.state_dict()))
    if rank == 0:
        model.load_state_dict(twin.state_dict())
    buckets._BUCKET = 50  # there are 116 elements, with padding and flags
    trainer = trainer_for(model, optimizer, stage=stage, lr_scheduler=scheduler, utils={"max_grad_norm": 0.4})
    layout = trainer.options.distributed
    assert (layout.world_rank, layout.world_size, layout.data_parallel_size) == (rank, size, size)
    batches, norms = iter(joined_batches(10)), []
    for length, count in (1, 1), (1, 1), (3, 3), (3, 2), (2, 2), (1, 1):
        trainer.options.batch.gradient_accumulation_steps = length
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            for _ in range(count):
                x, y = next(batches)
                trainer.train_step(share((x, y), rank, size))
                (F.cross_entropy(twin(x), y) / count).backward()
            trainer.flush()
        assert all_reduce.call_count == 3
        norms.append(nn.utils.clip_grad_norm_(twin.parameters(), 0.4).item())
        twin_optimizer.step()
        twin_optimizer.zero_grad()
        twin_scheduler.step()
        assert trainer.train_step_info.grad_norm == pytest.approx(norms[-1], rel=1e-5)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-5, atol=1e-6)
    assert min(norms) < 0.4 < max(norms)
    return model.state_dict()


@pytest.mark.parametrize(("size", "stage"), [(2, 1), (3, 0)])
def test_ranks_equal_one_process_on_the_joined_batch(size, stage):
    first, *others = run_ranks(size, beside_one_process, stage)
    assert_identical(others, [first] * (size - 1))


def beside_ddp(rank, size):
    model = Lambda(lambda m, x: m.body(x) * m.gain, body=nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), mlp()))
    model.register_buffer("gain", torch.rand(3), persistent=False)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (model, twin))
    trainer, ddp = trainer_for(model, optimizer), nn.parallel.DistributedDataParallel(twin)
    for batch in joined_batches(3):
        x, y = share(batch, rank, size)
        loss, _ = trainer.train_step(x, y)
        expected = F.cross_entropy(ddp(x), y)
        expected.backward()
        twin_optimizer.step()
        twin_optimizer.zero_grad()
        torch.testing.assert_close(loss, expected.detach())
    if rank == 0:  # under DDP, the others get its statistics only as their next step starts
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    model.gain.fill_(rank + 2)
    trainer.train_step(x, y)
    assert model.gain.tolist() == [2, 2, 2]
    return model.state_dict()


def test_buffers_follow_rank_0():
    assert_identical(*run_ranks(2, beside_ddp))


def branches(rank, size):
    model = Lambda(
        lambda m, x, side: m.sides[side](m.stem(x)), stem=mlp(6, 6), sides=nn.ModuleList([mlp(), mlp(), mlp()])
    )
    trainer = trainer_for(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1), stage=1, window=2)
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=0.1)
    for step, batch in enumerate(joined_batches(4), 1):
        x, y = share(batch, rank, size)
        trainer.train_step(x, rank, y)
        for side in range(size):
            x, y = share(batch, side, size)
            (F.cross_entropy(twin(x, side), y) / 4).backward()
        if step == 1:  # inside the window, whose gradient for them still counts
            for module in model, twin:
                module.stem[0].requires_grad_(False)
                module.sides[1][2].requires_grad_(False)
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_weights_that_one_rank_or_none_uses_and_freezing_in_a_window():
    assert run_ranks(2, branches) == [None, None]


def dropped_layers(rank, size):
    def forward(m, x):
        ran = x.new_zeros(3)
        for index, layer in enumerate(m.layers):
            if torch.rand([]) > 0.6:
                x = x + layer(x)
                ran[index] = 1
        return m.head(x), ran

    def first_weights():
        return torch.stack([layer[0].weight.detach() for layer in model.layers])

    model = Lambda(forward, layers=nn.ModuleList(mlp(6, 6) for _ in range(3)), head=mlp())
    trainer = trainer_for(model, loss_fn=lambda outputs, y: F.cross_entropy(outputs[0], y), utils={"seed": 1})
    seen = []
    for batch in joined_batches(6):
        before = first_weights()
        ran = trainer.train_step(*share(batch, rank, size))[2]
        seen.append((ran.bool(), (first_weights() != before).any((1, 2))))
    return seen, model.state_dict()


def test_a_layer_moves_if_any_rank_runs_it():
    (first, weights), (second, other_weights) = run_ranks(2, dropped_layers)
    assert_identical(weights, other_weights)
    assert_identical([a | b for (a, _), (b, _) in zip(first, second, strict=True)], [moved for _, moved in first])
    assert not all(moved.all() for _, moved in first)


def masks(rank, size):
    model = Lambda(lambda m, x: F.dropout(x * m.weight), weight=torch.ones(256))
    trainer = trainer_for(model, loss_fn="mse", utils={"seed": 5})
    return [tuple((trainer.train_step(torch.ones(256), torch.ones(256))[1] != 0).tolist()) for _ in range(2)]


def test_ranks_draw_different_masks():
    assert len({mask for own in run_ranks(3, masks) for mask in own}) == 6


def overflows(rank, size):
    model, scaler = mlp(), amp.DynamicLossScaler(loss_scale=1024.0)
    trainer = trainer_for(model, stage=1, window=2, mixed_precision={"enabled": True, "loss_scaler": scaler})
    info, before = trainer.train_step_info, copy.deepcopy(model.state_dict())
    x, y = share(joined_batches(1)[0], rank, size)
    with pytest.warns(RuntimeWarning, match="Step 1 gave a non-finite gradient at loss scale 1024"):
        trainer.train_step(x * torch.nan if rank == 1 else x, y)
    trainer.train_step(x, y)
    assert (info.step, info.optimization_step, info.all_finite, scaler.loss_scale) == (2, 0, False, 512)
    assert_identical(model.state_dict(), before)
    trainer.train_step(x, y)
    trainer.train_step(x, y)
    assert (info.step, info.optimization_step, info.all_finite, scaler.loss_scale) == (4, 1, True, 512)
    return model.state_dict()


def test_ranks_agree_on_a_skipped_update_and_the_loss_scale():
    assert_identical(*run_ranks(2, overflows))


def huge_sum(rank, size):
    model = Lambda(lambda m, x: (m.weight * x).sum(), weight=torch.zeros(1))
    trainer = trainer_for(model, loss_fn=None)
    with pytest.warns(RuntimeWarning, match="sum .* is non-finite"):
        trainer.train_step(torch.full((1,), 3e38))
    return model.weight.item(), trainer.train_step_info.optimization_step


def test_finite_gradients_whose_sum_is_not_are_skipped():
    assert run_ranks(2, huge_sum) == [(0, 0)] * 2
