"""What `fit` computes, reports and refuses."""

import copy
import os
import pty
import re
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ort_trainer import ConfigError, ORTTrainer, ORTTrainerError
from tests.fit.fitting import BATCHES, INPUTS, LABELS, logged, restart, saved_steps, shuffled, trained_state
from tests.support import Lambda, assert_identical, mlp

UNCHECKED = {"debug": {"check_model_export": False}}


def test_it_equals_a_pytorch_loop_with_a_schedule_by_epoch():
    model = mlp()
    twin, data = copy.deepcopy(model), TensorDataset(INPUTS, LABELS)
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.5, momentum=0.5) for m in (model, twin))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, theirs)]
    options = {"lr_scheduler": schedulers[0], "lr_scheduler_interval": "epoch", **UNCHECKED}
    trainer = ORTTrainer(model, optim_config=ours, loss_fn=F.cross_entropy, options=options)
    loader = DataLoader(data, 4, shuffle=True)
    torch.manual_seed(3)
    trainer.fit(loader, max_steps=7, progress=False)  # which stops inside the second epoch
    history = trainer.fit(loader, epochs=3, eval_loader=DataLoader(data, 7))

    torch.manual_seed(3)
    expected = []
    for epoch in range(3):
        for x, y in loader:
            theirs.zero_grad()
            (loss := F.cross_entropy(twin(x), y)).backward()
            theirs.step()
            expected.append({"loss": loss.item(), "lr": 0.5 * 0.5**epoch, "epoch": epoch, "step": len(expected) + 1})
        schedulers[1].step()
        expected[-1]["eval_loss"] = F.cross_entropy(twin(INPUTS), LABELS).item()
    for row, wanted in zip(history, expected[7:], strict=True):
        assert {key: row[key] for key in row.keys() - {"grad_norm", "samples_per_second"}} == pytest.approx(
            wanted, rel=1e-4
        )
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert schedulers[0].last_epoch == 3


def test_a_model_that_returns_its_loss_among_other_outputs():
    def forward(self, x, y):
        return {"mean": self.layers(x).mean(), "loss": F.cross_entropy(self.layers(x), y)}

    model = Lambda(forward, layers=mlp())
    expected = model(*BATCHES[0])["loss"].item()
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters()), options=UNCHECKED)
    (row,) = trainer.fit([{"x": x, "y": y} for x, y in BATCHES], max_steps=1)
    assert row["loss"] == pytest.approx(expected)


def test_windows_span_epochs_and_the_last_stays_open():
    trainer, losses = restart(accumulation=2), []
    history = trainer.fit(BATCHES, epochs=3, on_step=lambda info, loss: losses.append(loss))
    assert [row["loss"] for row in history] == [(a + b) / 2 for a, b in zip(losses[::2], losses[1::2], strict=False)]
    assert (len(losses), len(history), trainer.state_dict()["resume"]["accumulated"]) == (9, 4, 1)
    fitted, trainer = trained_state(trainer), restart(accumulation=2)
    for batch in BATCHES * 3:
        trainer.train_step(batch)
    assert_identical(fitted, trained_state(trainer))


@pytest.mark.parametrize(("limits", "steps"), [((2, 100), 6), ((100, 4), 4), ((0, None), 0), ((None, 0), 0)])
def test_the_first_limit_ends_the_run(limits, steps):
    assert len(restart().fit(BATCHES, epochs=limits[0], max_steps=limits[1])) == steps


def test_evaluation_changes_nothing_and_also_comes_at_the_end():
    plain = restart().fit(shuffled(), max_steps=8)
    history = restart().fit(shuffled(), max_steps=8, eval_loader=shuffled(), eval_every=3)
    assert [row["step"] for row in history if "eval_loss" in row] == [3, 6, 8]
    assert [row["loss"] for row in history] == [row["loss"] for row in plain]


def test_a_sampler_is_told_the_epoch():
    sampler, epochs = DistributedSampler(INPUTS, num_replicas=2, rank=0), []
    restart().fit(shuffled(sampler=sampler), epochs=2, on_step=lambda *_: epochs.append(sampler.epoch))
    assert epochs == [0, 0, 0, 1, 1, 1]


def test_a_generator_serves_several_calls_and_its_end_is_an_error():
    trainer, stream = restart(), iter(BATCHES)
    rows = trainer.fit(stream, max_steps=1) + trainer.fit(stream, max_steps=3)
    with pytest.raises(ConfigError, match="no batches in epoch 2"):
        trainer.fit(stream, max_steps=4)
    assert [row["loss"] for row in rows] == [row["loss"] for row in restart().fit(BATCHES, epochs=1)]


def test_it_runs_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=restart().fit, args=[BATCHES], kwargs={"epochs": 1, "checkpoint_dir": tmp_path})
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == [3]


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_non_finite_batches_make_no_rows_and_no_endless_loop(tmp_path):
    bad = (BATCHES[0][0] * torch.nan, BATCHES[0][1])
    restart().fit([BATCHES[0], bad, BATCHES[1]], epochs=1, eval_loader=[bad], checkpoint_dir=tmp_path)
    assert [(row["step"], row.get("eval_loss", 0)) for row in logged(tmp_path)] == [(1, 0), (2, None)]
    with pytest.raises(ORTTrainerError, match="100 updates in a row"):
        restart().fit([bad], max_steps=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": None}, "when to stop"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"max_steps": -1}, "max_steps must be"),
        ({"keep": 0}, "keep must be"),
        ({"eval_every": 2}, "without eval_loader"),
        ({"checkpoint_every": 2}, "without checkpoint_dir"),
        ({"checkpoint_dir": ""}, "path of a folder"),
        ({"resume": "run.ckpt"}, "use load_checkpoint"),
        ({"tensorboard": True}, "writes into checkpoint_dir"),
        ({"on_step": 3}, "must be a function"),
        ({"loader": TensorDataset(INPUTS, LABELS)}, "Wrap it"),
        ({"loader": INPUTS}, "iterable of batches, not Tensor"),
        ({"loader": iter(BATCHES), "epochs": 2}, "only once"),
        ({"eval_loader": (batch for batch in BATCHES)}, "only once"),
        ({"loader": []}, "no batches"),
        ({"eval_loader": []}, "no batches"),
        ({"eval_loader": [INPUTS]}, "need labels"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        restart().fit(**{"loader": BATCHES, "epochs": 1, **arguments})


LAST_LINE = r"step 6/6  loss [\d.]+  lr 0.0425  [\d,.]+ samples/s  00:00 left"


def test_progress_without_a_terminal_is_a_few_plain_lines(capsys):
    restart().fit(BATCHES, epochs=2)
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(rf"step 1/6 [^\r\x1b]*\n{LAST_LINE}\n", err)
    restart().fit(BATCHES, epochs=2, progress=False)
    assert capsys.readouterr() == ("", "")


def test_progress_on_a_terminal_is_a_bar(monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        restart().fit(BATCHES, epochs=2)
        print("end", file=stderr, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert re.search(rf"\r{LAST_LINE} \|█+\|", shown.decode())
