"""A run that is saved and loaded goes on bit for bit."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from ort_trainer import CheckpointError, ORTTrainer, _native, checkpoint, optim
from tests.resume.runs import STEPS, batches, make_trainer, train
from tests.support import ROOT, Lambda, assert_identical, classification_batches, mlp, unavailable


def test_in_a_new_process_after_every_micro_batch(tmp_path):
    expected = {}
    for kind in ("torch", "config"):
        trainer, losses = make_trainer(kind, seed=0), []
        for step in range(STEPS):
            trainer.save_checkpoint(tmp_path / f"{kind}-{step}.ckpt")
            losses += train(trainer, until=step + 1)
            if step == 3:  # which the resumed runs do not repeat
                trainer.eval_step(batches()[0])
        expected[kind] = trainer.state_dict(), losses
    subprocess.run([sys.executable, "-m", "tests.resume.runs", tmp_path], cwd=ROOT, check=True)
    for kind, (state, losses) in expected.items():
        for step in range(STEPS):
            end = checkpoint.load(tmp_path / f"{kind}-{step}.end")
            assert_identical(end, state | {"user_dict": {"losses": losses[step:]}})


def test_a_run_saved_after_step_300_goes_on_with_step_301(tmp_path):
    options = {"lr_scheduler": optim.LinearWarmupLRScheduler(400, warmup=0.0)}
    first, second = (ORTTrainer(mlp(), None, optim.AdamConfig(lr=0.1), "cross_entropy", options) for _ in "ab")
    *earlier, last = classification_batches(301)
    for batch in earlier:
        first.train_step(batch)
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    assert_identical(second.train_step(last), first.train_step(last))
    info = second.train_step_info
    assert (info.step, info.optimization_step, info.lr) == (301, 301, pytest.approx(0.025))
    assert_identical(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("kind", ["torch", "config"])
def test_a_load_can_be_saved_at_once_and_rewinds_a_used_trainer(kind, tmp_path):
    first, second = make_trainer(kind, seed=0), make_trainer(kind, seed=1)
    train(first, until=4)
    first.save_checkpoint(tmp_path / "first.ckpt")
    second.load_checkpoint(tmp_path / "first.ckpt")
    second.save_checkpoint(tmp_path / "second.ckpt")
    assert_identical(checkpoint.load(tmp_path / "second.ckpt"), checkpoint.load(tmp_path / "first.ckpt"))
    expected = train(first), first.state_dict()
    first.load_checkpoint(tmp_path / "second.ckpt")
    assert_identical((train(first), first.state_dict()), expected)


def test_checkpoints_move_between_native_and_standard_kernels(tmp_path):
    if _native.library_path() is None:
        unavailable("the native kernels were not compiled")
    trainers = [make_trainer("torch", seed, native_kernels=native) for seed, native in enumerate([True, False])]
    for until, (source, target) in ((2, trainers), (5, trainers[::-1])):
        train(source, until)
        source.save_checkpoint(tmp_path / f"{until}.ckpt")
        target.load_checkpoint(tmp_path / f"{until}.ckpt")
        assert_identical(target.state_dict(), source.state_dict())
    torch.testing.assert_close(*map(train, trainers), rtol=0, atol=1e-5)
    torch.testing.assert_close(*(trainer.state_dict(pytorch_format=True) for trainer in trainers))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.rand(()) + 1)

    def forward(self, output, label):
        return nn.functional.cross_entropy(output / self.temperature, label)


def odd_model():
    def forward(module, x):
        hidden = module.second(module.first(module.frozen(x - module.mean)).tanh())
        if module.training:
            module.mean.lerp_(x.mean(0), 0.5)
        return hidden

    model = Lambda(forward, **{name: nn.Linear(6, 6) for name in ("first", "second", "frozen", "unused")})
    model.second.weight = model.first.weight
    model.frozen.requires_grad_(False)
    model.register_buffer("mean", torch.zeros(6), persistent=False)
    return model


OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, dampening=0.5),
    "amsgrad": lambda weights: torch.optim.Adam(weights, 0.1, amsgrad=True),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, momentum=0.5, centered=True),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, 0.1, lr_decay=0.1, initial_accumulator_value=0.5),
    "Adadelta": torch.optim.Adadelta,
    "Lamb": lambda _: optim.LambConfig(lr=0.1, do_bias_correction=True),
}


def odd_trainer(name):
    model, loss_fn = odd_model(), Tempered()
    optimizer = OPTIMIZERS[name]([*model.parameters(), *loss_fn.parameters()])
    options = {"batch": {"gradient_accumulation_steps": 2}, "debug": {"check_model_export": False}}
    return ORTTrainer(model, None, optimizer, loss_fn, options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_tied_frozen_unused_and_loss_weights_and_transient_buffers(name, tmp_path):
    first, second = odd_trainer(name), odd_trainer(name)
    for until in (0, 3):  # the second load is into a trainer that has run ahead
        train(first, until)
        first.save_checkpoint(tmp_path / f"{until}.ckpt")
    expected = train(first), first.state_dict()
    second.load_checkpoint(tmp_path / "3.ckpt")
    assert_identical((train(second), second.state_dict()), expected)
    second.load_checkpoint(tmp_path / "0.ckpt")
    train(second, until=3)
    assert_identical((train(second), second.state_dict()), expected)
    assert second.loss_fn.temperature == first.loss_fn.temperature
    odd_model().load_state_dict(second.state_dict(pytorch_format=True))


def test_a_trained_weight_of_the_loss_may_not_go_missing():
    model = odd_model()
    without = ORTTrainer(model, None, OPTIMIZERS["SGD"](model.parameters()), "cross_entropy")
    with pytest.raises(CheckpointError, match=r"Missing.*temperature"):
        odd_trainer("SGD").load_state_dict(without.state_dict())


def test_saving_warns_of_a_changing_tensor_that_is_not_a_buffer():
    calls = torch.zeros(())
    trainer = ORTTrainer(odd_model(), None, optim.SGDConfig(), lambda output, _: output.sum() / calls.add_(1))
    train(trainer, until=1)
    with pytest.warns(UserWarning, match="register_buffer"):
        trainer.state_dict()


def test_a_spoiled_window_stays_spoiled(tmp_path):
    first, second = make_trainer("torch", seed=0), make_trainer("torch", seed=1)
    x, y = batches()[0]
    train(first, until=1)
    with pytest.warns(RuntimeWarning, match="non-finite gradient"):
        first.train_step(x * torch.nan, y)
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    assert not second.train_step_info.all_finite
    assert_identical((train(second), second.state_dict()), (train(first), first.state_dict()))
    assert second.train_step_info.optimization_step == 1
