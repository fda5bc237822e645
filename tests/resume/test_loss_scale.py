"""How the trainer drives a loss scaler, and what checkpoints keep of it."""

import shutil

import h5py
import pytest
import torch
from torch import nn

from ort_trainer import CheckpointError, ConfigError, ORTTrainer, ORTTrainerOptions, amp, checkpoint, optim
from tests.original import recorded
from tests.support import assert_identical

GOOD = torch.full((2, 3), 0.25), torch.zeros(2, 1)
BAD = torch.full((2, 3), torch.inf), torch.zeros(2, 1)


def make_trainer(window=1, **mixed):
    options = {
        "mixed_precision": {"enabled": True, **mixed},
        "batch": {"gradient_accumulation_steps": window},
        "debug": {"check_model_export": False},
    }
    return ORTTrainer(nn.Linear(3, 1), None, optim.AdamConfig(), "mse", options)


def scale_of(trainer):
    return trainer.options.mixed_precision.loss_scaler.loss_scale


def overflow(trainer):
    with pytest.warns(RuntimeWarning, match="non-finite gradient at loss scale"):
        trainer.train_step(BAD)


class Recording(amp.LossScaler):
    def __init__(self):
        super().__init__(8.0)
        self.seen, self.fails, self.unsavable = [], False, print

    def update(self, train_step_info):
        self.loss_scale += 1
        if self.fails:
            raise ZeroDivisionError
        self.seen.append((train_step_info.step, train_step_info.optimization_step, train_step_info.all_finite))
        return self.loss_scale


def test_only_float16_has_a_default_scaler_and_each_trainer_has_its_own():
    assert make_trainer(dtype="bfloat16").options.mixed_precision.loss_scaler is None
    options, scalers = ORTTrainerOptions({"mixed_precision": {"enabled": True}}), []
    for _ in range(2):
        trainer = ORTTrainer(nn.Linear(3, 1), None, optim.SGDConfig(), "mse", options)
        scalers.append(trainer.options.mixed_precision.loss_scaler)
    assert type(scalers[0]) is amp.DynamicLossScaler and scalers[0] is not scalers[1]
    assert trainer.state_dict()["trainer_options"]["mixed_precision"] is True


def test_a_scaler_without_mixed_precision_is_refused():
    with pytest.raises(ConfigError, match=r"mixed_precision\.enabled"):
        make_trainer(enabled=False, loss_scaler=amp.DynamicLossScaler())


@pytest.mark.parametrize("scale", [0, -1.0, float("inf"), float("nan"), "8"])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(ConfigError, match="loss_scale"):
        amp.DynamicLossScaler().loss_scale = scale


def test_an_overflow_skips_its_window_and_the_scaler_resumes(tmp_path):
    def make():
        return make_trainer(2, loss_scaler=amp.DynamicLossScaler(loss_scale=64.0, up_scale_window=2))

    trainer = make()
    before = trainer.state_dict()
    overflow(trainer)
    assert scale_of(trainer) == 64  # until the window ends
    trainer.train_step(GOOD)
    info = trainer.train_step_info
    assert (info.step, info.optimization_step, info.all_finite, scale_of(trainer)) == (2, 0, False, 32)
    assert_identical(*([state["model"], state["optimizer"]] for state in (before, trainer.state_dict())))
    trainer.train_step(GOOD)
    trainer.flush()
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    resumed = make()
    resumed.load_checkpoint(tmp_path / "run.ckpt")
    for each in (trainer, resumed):
        assert scale_of(each) == 32
        each.train_step(GOOD)
        each.train_step(GOOD)
        assert scale_of(each) == 64  # the second stable update
    assert_identical(resumed.state_dict(), trainer.state_dict())
    overflow(resumed)
    resumed.flush()
    resumed.load_checkpoint(tmp_path / "run.ckpt", restore_optimizer=False)
    assert scale_of(resumed) == 64


def test_a_custom_scaler_is_called_as_the_original_did_and_keeps_its_attributes(tmp_path):
    trainer = make_trainer(loss_scaler=(scaler := Recording()))
    trainer.train_step(GOOD)
    overflow(trainer)
    trainer.train_step(GOOD)
    assert scaler.seen == [(1, 0, True), (2, 1, False), (3, 1, True)]
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    scaler.fails = True
    before = trainer.state_dict()
    with pytest.raises(ZeroDivisionError):
        trainer.train_step(GOOD)
    assert_identical(trainer.state_dict(), before)
    for other in (Recording(), amp.DynamicLossScaler()):
        make_trainer(loss_scaler=other).load_checkpoint(tmp_path / "run.ckpt")
        assert other.loss_scale == 11
        assert getattr(other, "seen", None) == (scaler.seen if isinstance(other, Recording) else None)


def test_a_damaged_scale_is_refused():
    trainer = make_trainer()
    state = trainer.state_dict()
    state["resume"]["loss_scaler"]["loss_scale"] = 0.0
    with pytest.raises(CheckpointError, match="loss scale"):
        trainer.load_state_dict(state)


def test_a_mixed_precision_file_of_the_original_loads_without_a_scale(tmp_path):
    path = shutil.copyfile(recorded.DATA / "adam.ortcp", tmp_path / "mixed.ortcp")
    with h5py.File(path, "r+") as file:
        file["trainer_options/mixed_precision"][()] = True
    trainer = ORTTrainer(
        recorded.MLP(), None, optim.AdamConfig(), "cross_entropy", {"mixed_precision": {"enabled": True}}
    )
    with pytest.warns(UserWarning, match="lacks the loss scale"):
        trainer.load_checkpoint(path)
    assert scale_of(trainer) == 65536
    assert_identical(trainer.state_dict()["optimizer"], checkpoint.load(path)["optimizer"])
