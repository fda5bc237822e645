"""A resume restores what the run changed, and leaves what the script sets."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

from ort_trainer import CheckpointError, ORTTrainer, optim
from tests.fit.fitting import BATCHES, interrupt_after, trained_state
from tests.support import assert_identical

QUICK = {"debug": {"check_model_export": False}}


class DecaySchedule(LRScheduler):
    def get_lr(self):
        for group in self.optimizer.param_groups:
            group["weight_decay"] *= 1.5
        return [group["lr"] for group in self.optimizer.param_groups]


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


def restless_run(folder, stop=None, steps=5, eps=1e-8, weight_decay=0.1):
    model = new_model()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[3].parameters(), 0.05, eps=eps, weight_decay=weight_decay)
    options = QUICK | {"lr_scheduler": DecaySchedule(optimizer), "utils": {"frozen_weights": ["3.bias"]}}
    trainer = ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy", options=options)

    def change(info, loss):
        if info.step == 2:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01, "amsgrad": True})
            optimizer.param_groups[0]["betas"] = 0.5, 0.9
            model[1].eval()
            model[2].p = 0.1
            options = trainer.options
            options.utils.frozen_weights.clear()
            options.utils.max_grad_norm = 0.1
            options.batch.gradient_accumulation_steps, options.batch.reduction = 2, "sum"

    with contextlib.suppress(KeyboardInterrupt):
        trainer.fit(BATCHES, max_steps=steps, checkpoint_dir=folder, on_step=interrupt_after(stop, change))
    return trainer


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    restless_run(folder, stop=2)
    restless_run(folder, stop=5)
    return folder, restless_run(folder)


def test_all_that_on_step_and_a_scheduler_change_is_resumed(resumed):
    assert_identical(trained_state(resumed[1]), trained_state(restless_run(None)))


def test_an_edit_to_the_script_wins(resumed):
    first, added = restless_run(resumed[0], eps=1e-3, weight_decay=0.2).optim_config.param_groups
    assert (first["eps"], first["weight_decay"], first["betas"]) == (1e-3, 0.2 * 1.5, (0.5, 0.9))
    assert added["amsgrad"]


def test_a_refused_resume_changes_no_setting(resumed):
    model = new_model()
    optimizer = torch.optim.SGD(model[3].parameters())
    trainer = ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy")
    with pytest.raises(CheckpointError, match=r"Cannot resume .* the trainer has \w+\. Make the trainer as it was"):
        trainer.fit(BATCHES, max_steps=9, checkpoint_dir=resumed[0])
    assert (len(optimizer.param_groups), model[1].training, model[2].p) == (1, True, 0.3)
    assert trainer.options.utils.max_grad_norm is None


def test_a_script_that_adds_a_group_and_a_scheduler_between_calls(tmp_path):
    def script(folder, stop=None):
        model = new_model()
        optimizer = torch.optim.AdamW(model[3].parameters(), 0.05)
        trainer = ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy", options=QUICK)

        def change(info, loss):
            if info.step in (1, 3):
                optimizer.param_groups[0]["weight_decay"] += 0.5

        settings = {"checkpoint_dir": folder, "on_step": interrupt_after(stop, change)}
        trainer.fit(BATCHES, max_steps=2, **settings)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})
        optimizer.param_groups[0]["weight_decay"] *= 2
        trainer.options.lr_scheduler = ExponentialLR(optimizer, 0.5)
        trainer.fit(BATCHES, max_steps=6, **settings)
        return trained_state(trainer)

    with pytest.raises(KeyboardInterrupt):
        script(tmp_path, stop=4)
    assert_identical(script(tmp_path), script(None))


def test_a_config_is_resumed_and_a_trainer_that_goes_back_forgets_later_changes(tmp_path):
    class Killed(BaseException):
        pass

    def new_trainer():
        return ORTTrainer(new_model(), optim_config=optim.AdamConfig(lr=0.1), loss_fn="cross_entropy", options=QUICK)

    def change(info, loss):
        info.optimizer_config.lr /= 2
        info.optimizer_config.params = [{"params": ["0.bias"], "lambda_coef": info.step}]
        if info.step == 3:
            raise Killed

    with pytest.raises(Killed):
        (killed := new_trainer()).fit(BATCHES, epochs=1, checkpoint_dir=tmp_path, checkpoint_every=2, on_step=change)
    with pytest.warns(UserWarning, match="goes back"):
        killed.fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path)
    (restarted := new_trainer()).fit(BATCHES, max_steps=2, checkpoint_dir=tmp_path)
    for config in killed.optim_config, restarted.optim_config:
        assert (config.lr, config.params) == (0.025, [{"params": ["0.bias"], "lambda_coef": 2}])
