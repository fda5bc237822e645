"""Threads that share a trainer or a module, and copies of a trainer."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import ORTTrainer, ORTTrainerError, checkpoint
from tests.support import assert_identical

_DATA = torch.Generator().manual_seed(0)
BATCHES = [(torch.randn(32, 16, generator=_DATA), torch.randint(3, (32,), generator=_DATA)) for _ in range(2)]


def trainer_of(model, lr, weights=None):
    optimizer = torch.optim.SGD(weights or model.parameters(), lr)
    return ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy")


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 3))


def at_once(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in list(map(pool.submit, jobs))]


def test_trainers_that_share_a_module_are_made_built_and_run_at_once():
    model = new_model()
    weights = list(model.parameters())  # taken now: during a build, the module holds stand-ins
    shared = trainer_of(model, 0)
    expected = [F.cross_entropy(model(x), y).item() for x, y in BATCHES]

    def losses(step, index):
        return [step(*BATCHES[index])[0].item() for _ in range(100)]

    results = at_once(
        lambda: losses(shared.eval_step, 0),
        lambda: losses(shared.eval_step, 1),
        lambda: losses(trainer_of(model, 0, weights).train_step, 0),
    )
    assert results == [pytest.approx([expected[index]] * 100) for index in (0, 1, 0)]
    assert all(now is old for now, old in zip(model.parameters(), weights, strict=True))


def test_steps_from_two_threads_all_count_and_saves_are_of_whole_steps(tmp_path):
    trainer = trainer_of(new_model(), 0.1)
    states = [trainer.state_dict()] + [(trainer.train_step(*BATCHES[0]), trainer.state_dict())[1] for _ in range(200)]
    trainer.load_state_dict(states[0])

    def train():
        for _ in range(100):
            trainer.train_step(*BATCHES[0])

    def save():
        for _ in range(10):
            trainer.save_checkpoint(tmp_path / "now.ckpt", overwrite=True)
            for state in checkpoint.load(tmp_path / "now.ckpt"), trainer.state_dict():
                assert_identical(state, states[state["train_step_info"]["step"]])

    at_once(train, train, save)
    assert_identical(trainer.state_dict(), states[200])


def test_another_thread_gets_its_turns_during_fit():
    trainer, started, seen = trainer_of(new_model(), 0.1), threading.Event(), []

    def on_step(info, loss):
        started.set()
        if len(seen) == 20:
            raise StopIteration

    def train():
        with pytest.raises(StopIteration):
            trainer.fit(BATCHES * 10_000, epochs=1, on_step=on_step, progress=False)

    def watch():
        started.wait(120)
        seen.extend(trainer.state_dict() for _ in range(20))

    at_once(train, watch)
    assert all(state["resume"]["loop"]["place"]["batch"] == state["train_step_info"]["step"] for state in seen)


def test_a_deep_copy_is_refused_with_a_way_out():
    trainer = trainer_of(new_model(), 0.1)
    for copier in copy.deepcopy, pickle.dumps:
        with pytest.raises(ORTTrainerError, match="state_dict"):
            copier(trainer)
    assert copy.copy(trainer).train_step_info is trainer.train_step_info
