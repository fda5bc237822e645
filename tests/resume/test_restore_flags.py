"""restore_optimizer, restore_steps and restore_lr, in all combinations."""

import itertools
import logging

import pytest

from tests.resume.runs import WINDOW, batches, make_trainer, train
from tests.support import assert_identical

FLAGS = ("restore_optimizer", "restore_steps", "restore_lr")
COMBINATIONS = list(itertools.product([True, False], repeat=3))


def parts(trainer):
    """The weights, then what each flag stands for."""
    state = trainer.state_dict()
    schedule = state["resume"].pop("schedule")
    return state["model"], state["optimizer"], (state["train_step_info"], state["resume"]), schedule


@pytest.fixture(scope="module", params=["torch", "config"])
def saved(request, tmp_path_factory):
    """A checkpoint inside the second window, its parts, each update's rate, and a trainer to be used repeatedly."""
    path, source = tmp_path_factory.mktemp("flags") / "run.ckpt", make_trainer(request.param, seed=0)
    train(source, until=WINDOW + 1)
    source.save_checkpoint(path)
    saved_parts, first_rate = parts(source), source.train_step_info.lr
    train(source, until=2 * WINDOW)
    return (
        request.param,
        path,
        saved_parts,
        (first_rate, source.train_step_info.lr),
        make_trainer(request.param, seed=1),
    )


@pytest.mark.parametrize("flags", COMBINATIONS, ids=str)
def test_each_part_is_restored_or_reset(saved, flags, caplog):
    kind, path, (weights, *restored), rates, used = saved
    new = make_trainer(kind, seed=1)
    expected = [weights, *(a if flag else b for flag, a, b in zip(flags, restored, parts(new)[1:], strict=True))]
    for batch in batches()[:7]:
        used.train_step(batch)
    for trainer in (new, used):
        with caplog.at_level(logging.INFO, "ort_trainer"):
            trainer.load_checkpoint(path, **dict(zip(FLAGS, flags, strict=True)))
        assert_identical(parts(trainer), expected)
        logged_restored, logged_reset = caplog.messages[-1].split("Reset")
        for flag, word in zip(flags, ("ptimizer", "step", "schedule"), strict=True):
            assert (word in logged_restored, word in logged_reset) == (flag, not flag)

    optimizer, steps, lr = flags
    for batch in batches()[: WINDOW - steps]:
        used.train_step(batch)
    info = used.train_step_info
    assert (info.step, info.optimization_step, info.lr) == (WINDOW * (1 + steps), 1 + steps, rates[lr])
    assert used.state_dict()["optimizer"]["0.weight"]["Update_Count"].tolist() == [2 + optimizer]


def test_a_config_computes_the_rate_from_todays_settings():
    first, second = make_trainer("config", seed=0), make_trainer("config", seed=1)
    train(first, until=4)
    second.optim_config.lr *= 2
    second.load_state_dict(first.state_dict())
    train(first), train(second)
    assert second.train_step_info.lr == 2 * first.train_step_info.lr


def test_a_part_that_the_file_lacks_stays_with_a_warning(tmp_path):
    trainer = make_trainer("torch", seed=0)
    trainer.save_checkpoint(tmp_path / "light.ckpt", include_optimizer_states=False)
    train(trainer, until=4)
    before = parts(trainer)
    with pytest.warns(UserWarning, match="lacks the optimizer's state, the step counters, the schedule"):
        trainer.load_state_dict(trainer.state_dict(pytorch_format=True))
    assert_identical(parts(trainer), before)
    with pytest.warns(UserWarning, match="lacks the optimizer's state:"):
        trainer.load_checkpoint(tmp_path / "light.ckpt")
    assert_identical(parts(trainer)[1], before[1])
    assert trainer.train_step_info.step == 0
