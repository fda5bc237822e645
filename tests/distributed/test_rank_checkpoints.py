"""ZeRO's shards, and each rank's checkpoint with and without it."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from ort_trainer import CheckpointError, checkpoint, optim
from tests.distributed.ranks import joined_batches, noisy_model, run_ranks, share, trainer_for
from tests.support import assert_identical

OPTIMIZERS = {
    "lamb": lambda model: optim.LambConfig(lr=0.01),
    "amsgrad": lambda model: torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1, amsgrad=True),
}


def train(trainer, rank, size, batches):
    return [trainer.train_step(share(batch, rank, size))[0].item() for batch in batches]


def plain_trainer(kind, stage):
    model = nn.Sequential(nn.Linear(6, 7), nn.PReLU(), nn.Linear(7, 3))
    optimizer = OPTIMIZERS[kind](model)
    return trainer_for(model, optimizer, stage=stage), optimizer


def go_on(rank, size, kind, sources, batches, folder):
    trainer, optimizer = plain_trainer(kind, stage=1)
    trainer.load_checkpoint(*sources)
    train(trainer, rank, size, batches)
    trainer.save_checkpoint(folder / f"{rank}.ckpt", {"rank": rank})
    if kind != "lamb":
        assert all(slot.numel() <= -(-w.numel() // size) for w, s in optimizer.state.items() for slot in s.values())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_run_goes_from_one_rank_to_three_to_two_and_back(tmp_path, kind):
    batches, (reference, _) = joined_batches(6), plain_trainer(kind, stage=0)
    train(reference, 0, 1, batches[:2])
    reference.save_checkpoint(tmp_path / "1.ckpt")
    run_ranks(3, go_on, kind, [tmp_path / "1.ckpt"], batches[2:4], tmp_path / "3")
    run_ranks(2, go_on, kind, list((tmp_path / "3").iterdir()), batches[4:], tmp_path / "2")
    train(reference, 0, 1, batches[2:])
    expected, shards = reference.state_dict(), sorted((tmp_path / "2").iterdir(), reverse=True)

    held = [
        sum(a.size for e in checkpoint.load(s)["optimizer"].values() for a in e.values() if a.dtype == "f")
        for s in shards
    ]
    assert sum(held) == 74 * {"lamb": 2, "amsgrad": 3}[kind] and max(held) < 0.6 * sum(held)
    merged = checkpoint.aggregate_checkpoints(shards, pytorch_format=False)
    assert merged["train_step_info"] == {"step": 6, "optimization_step": 6}
    assert merged["trainer_options"] == expected["trainer_options"]
    alone, _ = plain_trainer(kind, stage=1)
    assert alone.load_checkpoint(*shards) == {"rank": 0}
    for state in merged, alone.state_dict():
        for part in "model", "optimizer":
            torch.testing.assert_close(state[part], expected[part], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(checkpoint.aggregate_checkpoints(shards), reference.state_dict(pytorch_format=True))


def save_to_one_path(rank, size, path):
    trainer, _ = plain_trainer("amsgrad", stage=1)
    for count, batch in enumerate(joined_batches(3)):
        train(trainer, rank, size, [batch])
        time.sleep(0.2 * ((rank + count) % size))  # each time, another rank comes first
        trainer.save_checkpoint(path, overwrite=count > 0)
        dist.barrier()
        state = trainer.state_dict()
        train(trainer, rank, size, [batch])
        trainer.load_checkpoint(path)
        assert_identical(trainer.state_dict(), state)
        dist.barrier()


def test_ranks_that_save_to_one_path_lose_no_shard(tmp_path):
    run_ranks(3, save_to_one_path, tmp_path / "run.ckpt")
    assert len(list(tmp_path.iterdir())) == 3
    (reference, _), (alone, _) = (plain_trainer("amsgrad", stage=0) for _ in range(2))
    reference.load_checkpoint(*tmp_path.iterdir())
    alone.load_checkpoint(tmp_path / "run.ckpt")
    assert alone.train_step_info.step == 3
    assert_identical(alone.state_dict()["optimizer"], reference.state_dict()["optimizer"])
    merged = checkpoint.aggregate_checkpoints([tmp_path / "run.ckpt"], pytorch_format=False)
    assert_identical(merged["optimizer"], reference.state_dict()["optimizer"])


def files(folder, step, ranks=range(3)):
    return [folder / f"{step}.{rank}.ckpt" for rank in ranks]


def unbroken(rank, size, stage, folder):
    trainer, losses = trainer_for(noisy_model(), stage=stage, window=2), []
    for step, batch in enumerate(joined_batches(6)):
        trainer.save_checkpoint(*files(folder, step, [rank]))
        losses += train(trainer, rank, size, [batch])
    return losses, trainer.state_dict()


@pytest.fixture(scope="module", params=[0, 1], ids=["replicated", "zero"])
def saved_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return request.param, folder, run_ranks(3, unbroken, request.param, folder)


def resumed(rank, size, stage, folder, outcomes):
    torch.manual_seed(10 + rank)
    trainer, (losses, final) = trainer_for(noisy_model(), stage=stage, window=2), outcomes[rank]
    for step in 3, 0, 1, 4:
        trainer.load_checkpoint(*files(folder, step, range(size) if stage else [rank]))
        trainer.load_state_dict(trainer.state_dict())
        assert train(trainer, rank, size, joined_batches(6)[step:]) == losses[step:]
        assert_identical(trainer.state_dict(), final)
    with pytest.raises(CheckpointError, match="is the shard of rank" if stage else "open accumulation window of rank"):
        trainer.load_state_dict(checkpoint.load(*files(folder, 3, [(rank + 1) % size])))
    assert_identical(trainer.state_dict(), final)


def test_resume_is_exact_after_any_micro_batch(saved_run):
    assert run_ranks(3, resumed, *saved_run) == [None] * 3


def test_an_open_window_does_not_move_to_another_world_size(saved_run):
    stage, folder, _ = saved_run
    trainer, ranks = trainer_for(noisy_model(), window=2), range(3) if stage else [0]
    refusal = "inside an accumulation window at world size 3, and this run's is 1"
    with pytest.raises(CheckpointError, match=refusal):
        trainer.load_checkpoint(*files(folder, 3, ranks))
    if stage:
        with pytest.raises(CheckpointError, match=refusal):
            trainer.load_state_dict(checkpoint.aggregate_checkpoints(files(folder, 3), pytorch_format=False))
    trainer.load_checkpoint(*files(folder, 3, ranks), restore_steps=False)
    np.testing.assert_equal(trainer.state_dict()["model"], checkpoint.load(*files(folder, 3, [2]))["model"])
    trainer.load_checkpoint(*files(folder, 4, ranks))
    assert (trainer.train_step_info.step, trainer.train_step_info.optimization_step) == (4, 2)


@pytest.mark.parametrize("saved_run", [1], indirect=True, ids=["zero"])
def test_shards_count_only_if_all_are_whole_and_of_one_save(saved_run, tmp_path):
    folder, trainer = saved_run[1], trainer_for(noisy_model())
    first, second, third = files(folder, 2)
    (tmp_path / "cut").write_bytes(third.read_bytes()[:-1])
    before = trainer.state_dict()
    for paths, message in [
        ([first], "rank 1, 2 is missing"),
        ([first, third], "rank 1 is missing"),
        ([first, second, second], "rank 1 is repeated"),
        ([first, second, *files(folder, 4, [2])], "different steps"),
        ([first, second, tmp_path / "cut"], "truncated"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            trainer.load_checkpoint(*paths)
        with pytest.raises(CheckpointError, match=message):
            checkpoint.aggregate_checkpoints(paths)
    with pytest.raises(CheckpointError, match="shard of rank 0 of 3"):
        trainer.load_state_dict(checkpoint.load(first))
    assert_identical(trainer.state_dict(), before)
