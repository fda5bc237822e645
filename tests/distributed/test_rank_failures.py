"""When ranks fail, die or part ways, all of them say so, and none hangs."""

import datetime
import os
import signal
import time

import pytest
import torch.distributed as dist

from ort_trainer import CheckpointError, ConfigError, InputError, ORTTrainerError, optim
from tests.distributed.ranks import DIED, joined_batches, run_ranks, share, trainer_for
from tests.support import assert_identical, mlp


def mistakes(rank, size, folder):
    with pytest.raises(ConfigError, match=r"'2.bias' is .* \[3\] on rank 0, but .* \[4\] on rank 1"):
        trainer_for(mlp(classes=3 + rank))
    with pytest.raises(ConfigError, match="stage' is 0 on rank 0, but 1 on rank 1"):
        trainer_for(mlp(), stage=rank)
    with pytest.raises(ConfigError, match=f"'distributed.world_size' is 4, but this process is rank {rank} of 2"):
        trainer_for(mlp(), distributed={"world_size": 4})

    model, config = mlp(), optim.AdamConfig(lr=0.01)
    trainer = trainer_for(model, config, window=2)
    x, y = share(joined_batches(1)[0], rank, size)
    trainer.save_checkpoint(folder / f"early.{rank}")
    trainer.train_step(x, y)
    trainer.save_checkpoint(folder / f"late.{rank}")
    before = trainer.state_dict()

    with pytest.raises(InputError, match="Rank 1 failed" if rank == 0 else "label"):
        trainer.train_step(x, y + 100 * rank)
    with pytest.raises(ConfigError, match="Rank 0 is in train_step, but rank 1 is in flush"):
        trainer.flush() if rank else trainer.train_step(x, y)
    config.lr = 0.01 * (1 + rank)
    with pytest.raises(ConfigError, match=r"differ in the learning rate \(0.01 and 0.02\)"):
        trainer.train_step(x, y)
    config.lr = 0.01
    assert_identical(trainer.state_dict(), before)

    trainer.load_checkpoint(folder / f"{'late' if rank else 'early'}.{rank}")
    with pytest.raises(CheckpointError, match=r"differ in step \(0 and 1\). Every rank must load from the same save"):
        trainer.train_step(x, y)
    trainer.load_checkpoint(folder / f"late.{rank}")
    trainer.train_step(x, y)
    assert trainer.train_step_info.optimization_step == 1

    model[0].weight.data.add_(rank)
    with pytest.raises(ConfigError, match=r"differ in the values of '0\.weight'"):
        for _ in range(100):
            trainer.train_step(x, y)


def test_a_mistake_on_one_rank_raises_on_all_and_changes_nothing(tmp_path):
    assert run_ranks(2, mistakes, tmp_path) == [None, None]


def one_leaves(rank, size, folder, how):
    trainer = trainer_for(mlp(), stage=1)
    batch = share(joined_batches(1)[0], rank, size)
    trainer.train_step(batch)
    trainer.save_checkpoint(folder / f"{rank}.ckpt")
    before = trainer.state_dict()
    dist.barrier()
    if how == "stalls":
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))  # only now that the model is built
    if rank == size - 1:
        while how == "stalls" and not (folder / "noticed").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(ORTTrainerError, match="lost contact with another rank"):
            trainer.train_step(batch)
    (folder / "noticed").touch()
    assert_identical(trainer.state_dict(), before)
    return before["model"]


@pytest.mark.parametrize(("size", "how"), [(3, "dies"), (2, "stalls")])
def test_when_a_rank_is_lost_the_others_fail_and_the_checkpoint_stands(tmp_path, size, how):
    *survivors, last = run_ranks(size, one_leaves, tmp_path, how)
    assert last == DIED and DIED not in survivors
    trainer = trainer_for(mlp())
    trainer.load_checkpoint(*tmp_path.glob("*.ckpt"))
    assert_identical(trainer.state_dict()["model"], survivors[0])


@pytest.mark.parametrize(
    ("variables", "layout", "message"),
    [
        ({}, {"world_size": 2}, "Launch it with torchrun"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, {}, "Launch it with torchrun"),
        ({}, {"world_rank": 1}, "'distributed.world_rank' is 1, but this process is rank 0 of 1"),
        ({}, {"world_rank": 2, "world_size": 2}, "no rank 2 among 2"),
        ({"WORLD_SIZE": "two"}, {}, "WORLD_SIZE must be a whole number"),
    ],
)
def test_a_layout_without_a_launcher_is_refused(monkeypatch, variables, layout, message):
    for name in "MASTER_ADDR", "MASTER_PORT":
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        trainer_for(mlp(), distributed=layout)
