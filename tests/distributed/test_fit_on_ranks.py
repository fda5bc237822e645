"""`fit` on several ranks: their shared folder, stops and failures, and a launch by torchrun."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ort_trainer import ORTTrainerError, checkpoint
from tests.distributed.ranks import DIED, LOOPBACK, joined_batches, noisy_model, run_ranks, trainer_for
from tests.support import ROOT, assert_identical


def fit(trainer, folder, rank, size, on_step=None, progress=False):
    """Three epochs of four batches a rank, on two ranks, with windows that span the epochs."""
    data = TensorDataset(*joined_batches(1, 32)[0])
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, size, rank))
    return trainer.fit(loader, epochs=3, checkpoint_dir=folder, checkpoint_every=1, on_step=on_step, progress=progress)


def at_step(step, action):
    return lambda info, loss: action() if info.step == step else None


def logged(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"]) for row in rows]


def until_killed(rank, size, stage, folder):
    trainer, losses = trainer_for(noisy_model(), stage=stage, window=3), []
    start = trainer.state_dict()
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        history = fit(trainer, folder / "unbroken", rank, size, lambda info, loss: losses.append(loss), progress=True)
    assert bool(shown.getvalue()) == (rank == 0)
    means = torch.tensor(losses).view(4, 3).mean(1) / size
    dist.all_reduce(means)
    assert [row["loss"] for row in history] == pytest.approx(means.tolist())

    def broken(step, action):
        fit(trainer, folder / "broken", rank, size, at_step(step, action) if rank == 1 else None)

    trainer.load_state_dict(start)
    with pytest.raises(SystemExit, match="143"):
        broken(2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert trainer.train_step_info.step == 2
    with pytest.raises(ZeroDivisionError if rank else ORTTrainerError, match="division"):
        broken(5, lambda: 1 / 0)
    with pytest.raises(ORTTrainerError, match="lost contact"):
        broken(10, lambda: os.kill(os.getpid(), signal.SIGKILL))


def to_the_end(rank, size, stage, folder, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.manual_seed(10 + rank)
    trainer = trainer_for(noisy_model(), stage=stage, window=3)  # which starts the group
    with pytest.warns(match="goes on from step-00000002") if rank == 0 else contextlib.nullcontext():
        fit(trainer, folder / "broken", rank, size)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("stage", [0, 1])
def test_a_run_that_is_stopped_fails_and_loses_a_rank_ends_as_an_unbroken_one(tmp_path, stage):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    assert run_ranks(2, until_killed, stage, tmp_path) == [None, DIED]
    shutil.copytree(broken, tmp_path / "alone")
    (newest,) = broken.glob("step-00000003*.rank1-*")
    newest.write_bytes(newest.read_bytes()[:-4])
    assert run_ranks(2, to_the_end, stage, tmp_path, free_port(), join=False) == [None, None]
    assert logged(broken) == logged(unbroken) and len(logged(broken)) == 4
    for rank in range(2):
        expected, actual = (checkpoint.load(*run.glob(f"step-00000004*.rank{rank}-*")) for run in (unbroken, broken))
        for part in "model", "optimizer", "train_step_info":
            assert_identical(actual[part], expected[part])

    alone = trainer_for(noisy_model(), window=3)
    with pytest.warns(match="saved by rank 0 of 2"):
        fit(alone, tmp_path / "alone", 0, 1)
    assert alone.train_step_info.step == 9 + 6  # a quarter of the last epoch was done


@pytest.mark.slow  # three new interpreters
def test_the_manuals_example_runs_under_torchrun(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/distributed.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    steps, losses = zip(*logged(tmp_path / "run"), strict=True)
    assert steps == tuple(range(1, 41)) and losses[-1] < losses[0] / 3
    first, second = map(checkpoint.load, sorted((tmp_path / "run").glob("*.ckpt")))
    assert second["trainer_options"]["world_rank"] == 1
    assert_identical(first["model"], second["model"])


class Median:
    """No mean of the ranks' results gives this."""

    def reset(self):
        self.values = []

    def update(self, output, label):
        self.values.append(output[:, 0])

    def compute(self):
        return torch.cat(self.values).median()


def with_metrics(rank, size, folder):
    import torchmetrics

    model = torch.nn.Linear(6, 3)
    trainer = trainer_for(model, torch.optim.AdamW(model.parameters(), 1.0), stage=1)
    batches = joined_batches(3)
    metrics = {
        "hits": lambda output, label: output.argmax(1) == label,
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "median": Median(),
    }
    settings = {"metrics": metrics, "patience": 2, "restore_best": True, "checkpoint_dir": folder, "progress": False}
    history = trainer.fit(batches[rank : rank + 1], epochs=50, eval_loader=batches[rank::size], **settings)
    best = min(history, key=lambda row: row["eval_loss"])
    assert len(history) == best["step"] + 2
    logits = torch.cat([trainer.eval_step(x) for x, _ in batches])
    y = torch.cat([y for _, y in batches])
    expected = {
        "eval_hits": (logits.argmax(1) == y).float().mean(),
        "eval_f1": torchmetrics.functional.f1_score(logits, y, "multiclass", num_classes=3, average="macro"),
        "eval_median": logits[:, 0].median(),
    }
    assert [best[key] for key in expected] == pytest.approx(list(map(float, expected.values())))


def test_metrics_cover_the_batches_of_all_ranks_and_all_stop_with_the_best_weights(tmp_path):
    assert run_ranks(2, with_metrics, tmp_path) == [None, None]
