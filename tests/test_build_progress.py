"""What a build shows on stderr, and the reasons that it gives."""

import contextlib
import logging
import os
import pty
import re
import sys
import threading

import pytest
from torch import nn
from tqdm import tqdm

from ort_trainer import InputError, ORTTrainer, optim
from ort_trainer._base import progress
from tests.support import Lambda, classification_batches, mlp


@pytest.fixture
def impatient(monkeypatch):
    """Every build counts as slow, and no stage ends before it has been shown."""
    has_shown = threading.Event()
    stage = progress.stage

    def ticks(report):
        while not report._has_ended.wait(0.001):
            yield
            has_shown.set()

    @contextlib.contextmanager
    def lasting_stage(name):
        with stage(name):
            for _ in range(2 if progress._current.get() else 0):  # the first tick may have begun too early
                has_shown.clear()
                assert has_shown.wait(60)
            yield

    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr(progress._Report, "_ticks", ticks)
    monkeypatch.setattr(progress, "stage", lasting_stage)


def new_trainer(model=None):
    return ORTTrainer(model or mlp(), None, optim.SGDConfig(), "cross_entropy")


def test_without_a_terminal_each_stage_gets_a_plain_line(impatient, capsys):
    trainer = new_trainer()
    for batch in classification_batches(2):
        trainer.train_step(batch)
    out, err = capsys.readouterr()
    title, *stages, end = re.sub(r"\d+ s", "N s", err).splitlines()
    assert (out, title, end) == ("", "Building for training", "Built in N s")
    expected = "capturing the model", "compiling", "checking the results", "opening the session"
    assert {f"  N s: {stage}" for stage in expected} <= set(stages)
    assert not re.search("[\r\x1b]", err)


def test_a_quick_build_shows_nothing(capsys):
    new_trainer().train_step(*classification_batches(1))
    assert capsys.readouterr() == ("", "")


def test_a_build_that_fails_ends_its_progress(impatient, capsys):
    with pytest.raises(InputError):
        new_trainer().eval_step(*classification_batches(1, inputs=2))
    err = capsys.readouterr().err
    assert err.startswith("Building for evaluation\n")
    assert "Built" not in err
    assert "ort_trainer progress" not in [thread.name for thread in threading.enumerate()]


def test_fit_the_logger_and_another_rank_turn_it_off(impatient, capsys, caplog):
    batches = classification_batches(1)
    new_trainer().fit(batches, epochs=1, progress=False)
    with caplog.at_level(logging.ERROR, "ort_trainer"):
        new_trainer().train_step(*batches)
    trainer = new_trainer()
    trainer.options.distributed.world_rank = 1  # as joining a process group sets it
    trainer.train_step(*batches)
    assert capsys.readouterr().err == ""


def test_on_a_terminal_the_stages_share_a_line_below_another_bar(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    screen, terminal = pty.openpty()
    shown = b""
    with open(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        with tqdm(desc="outer", bar_format="{desc}", **progress.bar_size(stderr)):
            with progress.showing("for training"), progress.stage("compiling"):
                while b"s: compiling" not in shown:
                    shown += os.read(screen, 1 << 16)
            print("end", file=stderr, flush=True)
        while b"end" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    text = shown.decode()
    assert re.search(r"\rBuilding for training\r\n\router", text)
    assert re.search(r"\n\r +\d+ s: compiling *\x1b\[A", text)  # one line down, and up again
    assert re.search(r"\rBuilt in \d+ s\r\n\router", text)


@pytest.mark.filterwarnings("ignore:The model has been built")
def test_each_later_build_says_why(caplog):
    def forward(self, x, extra=None):
        y = self.layers(x.float())
        return (y.tanh() if self.kind == "tanh" else y) * (2 if x.shape[0] > 8 else 1)

    model = Lambda(forward, layers=nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.1)), kind="tanh")
    trainer = new_trainer(model)
    (x, y), (many, labels) = classification_batches(1) + classification_batches(1, size=12)

    def reason(*batch, step=trainer.train_step, **keywords):
        caplog.clear()
        with caplog.at_level(logging.INFO, "ort_trainer"):
            step(*batch, **keywords)
        (line,) = [message for message in caplog.messages if message.startswith("Building for")]
        return line.partition(", because ")[2]

    assert reason(x, y) == reason(x, y, step=trainer.eval_step) == ""
    assert re.fullmatch(r"no earlier build fits \S+ \[12, 6\], label \[12\]", reason(many, labels))
    model.kind = "plain"
    assert re.fullmatch(r".*kind.* changed", reason(x, y))
    assert re.fullmatch(r"the type or the number of axes of \S+ changed", reason(x.double(), y))
    model.layers[1].eval()
    assert reason(x, y) == "the mode of module 'layers.1' changed"
    model.layers[0].bias.requires_grad_(False)
    assert reason(x, y) == "the weights that train changed"
    assert reason(x, extra=x, label=y) == "the batch has other arguments"
    trainer.rebuild()
    assert reason(x, y) == "rebuild() was called"
