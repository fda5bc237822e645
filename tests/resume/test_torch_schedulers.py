"""Schedulers of torch.optim follow PyTorch, and survive a checkpoint."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

from ort_trainer import CheckpointError, ConfigError, ORTTrainer, optim
from tests.support import Lambda, assert_identical


class Shaped(schedulers.LRScheduler):
    """Its state_dict() holds a function."""

    def __init__(self, optimizer, shape):
        self.shape = shape
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]


SCHEDULERS = {
    "custom": lambda o: Shaped(o, lambda n: 1 / (n + 1)),
    "LambdaLR": lambda o: schedulers.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: 0.5**n]),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda n: 1 - 0.1 * n),
    "StepLR": lambda o: schedulers.StepLR(o, 2, 0.5),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 5], 0.5),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=5),
    "LinearLR": lambda o: schedulers.LinearLR(o, total_iters=5),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 8, 2.0),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, [0.1, 0.2], total_steps=8),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=1),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=4), schedulers.CosineAnnealingLR(o, 4)], [4]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, total_iters=4), schedulers.ExponentialLR(o, 0.9)]
    ),
    "SWALR": lambda o: SWALR(o, 0.01, anneal_epochs=5),
}
INPUTS = torch.linspace(-1, 2, 21).reshape(7, 3)


def make_parts(name, kind=torch.optim.Adam, lr=0.1):
    model = Lambda(lambda m, x: ((m.a * x + m.b) ** 2).sum(), a=torch.ones(3), b=torch.ones(3))
    optimizer = kind([{"params": [model.a]}, {"params": [model.b], "lr": 0.05}], lr=lr)
    return model, optimizer, SCHEDULERS[name](optimizer)


def make_trainer(model, optimizer, scheduler, **options):
    options |= {"lr_scheduler": scheduler, "debug": {"check_model_export": False}}
    return ORTTrainer(model, None, optimizer, options=options)


def train(trainer, inputs):
    for x in inputs:
        trainer.train_step(x)
        if isinstance(trainer.options.lr_scheduler, schedulers.ReduceLROnPlateau):
            trainer.options.lr_scheduler.step(1.0)


def test_every_scheduler_of_pytorch_is_covered():
    assert set(schedulers.__all__) - set(SCHEDULERS) == {"LRScheduler"}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in SCHEDULERS],
        ("OneCycleLR", {"kind": torch.optim.SGD}),
        ("StepLR", {"lr": torch.tensor(0.1)}),
    ],
    ids=str,
)
def test_a_scheduler_follows_pytorch_across_a_checkpoint(name, settings, tmp_path):
    twin, optimizer, scheduler = make_parts(name, **copy.deepcopy(settings))
    for x in INPUTS:
        optimizer.zero_grad()
        twin(x).backward()
        optimizer.step()
        scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    first, second = (make_trainer(*make_parts(name, **copy.deepcopy(settings))) for _ in "ab")
    train(first, INPUTS[:3])
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    for trainer in (first, second):
        train(trainer, INPUTS[3:])
    assert_identical(second.state_dict(), first.state_dict())
    assert second.optim_config.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(second.state_dict(pytorch_format=True), dict(twin.state_dict()))


@pytest.mark.parametrize(("interval", "stepped"), [("update", 2), ("epoch", 0), ("manual", 0)])
def test_the_interval_decides_who_steps(interval, stepped):
    model, optimizer, scheduler = make_parts("ExponentialLR")
    options = {"lr_scheduler_interval": interval, "batch": {"gradient_accumulation_steps": 2}}
    trainer = make_trainer(model, optimizer, scheduler, **options)
    train(trainer, INPUTS[:5])
    assert scheduler.last_epoch == stepped
    scheduler.step()
    trainer.flush()
    assert trainer.train_step_info.lr == pytest.approx(0.1 * 0.8 ** (stepped + 1))


@pytest.mark.parametrize("window", [1, 2])
def test_a_scheduler_that_raises_leaves_the_step_undone(window):
    trainer = make_trainer(*make_parts("OneCycleLR"), batch={"gradient_accumulation_steps": window})
    train(trainer, [INPUTS[0]] * (9 * window - 1))
    before = trainer.state_dict()
    for action in [lambda: trainer.train_step(INPUTS[0]), trainer.flush][:window]:
        with pytest.raises(ValueError, match="Tried to step"):
            action()
        assert_identical(trainer.state_dict(), before)


def test_a_skipped_update_does_not_advance_the_schedule():
    model = Lambda(lambda m, x: (m.a * x).sum(), a=torch.zeros(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.5))
    scheduler = schedulers.ExponentialLR(optimizer, 0.5)
    trainer = make_trainer(model, optimizer, scheduler, batch={"gradient_accumulation_steps": 2})
    for value in (torch.nan, 3e38):  # the second is finite until two are added
        with pytest.warns(RuntimeWarning, match="non-finite"):
            train(trainer, torch.full((2, 1), value))
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"], model.a.item()) == (0, 0.5, 0)


def test_a_scheduler_that_fails_halfway_through_a_load_is_put_back():
    trainer = make_trainer(*make_parts("SequentialLR"))
    before, state = trainer.state_dict(), trainer.state_dict()
    state["resume"]["schedule"]["scheduler"] |= {"last_epoch": 5, "_schedulers": [{"last_epoch": 5}, None]}
    with pytest.raises(CheckpointError, match="cannot load"):
        trainer.load_state_dict(state)
    assert_identical(trainer.state_dict(), before)


def test_a_sequence_of_other_schedulers_is_refused():
    state = make_trainer(*make_parts("SequentialLR")).state_dict()
    model, optimizer, first = make_parts("StepLR")
    trainer = make_trainer(
        model, optimizer, schedulers.SequentialLR(optimizer, [first, SCHEDULERS["StepLR"](optimizer)], [4])
    )
    with pytest.raises(CheckpointError, match="CosineAnnealingLR"):
        trainer.load_state_dict(state)


def test_a_scheduler_of_another_optimizer_is_refused():
    model, optimizer, _ = make_parts("StepLR")
    with pytest.raises(ConfigError, match="very optimizer"):
        make_trainer(model, optimizer, make_parts("StepLR")[2])


def test_an_optim_scheduler_scales_each_group_of_a_torch_optimizer():
    model = Lambda(lambda m, x: (m.a * x + m.b).sum(), a=torch.zeros(1), b=nn.Parameter(torch.zeros(1)))
    optimizer = torch.optim.SGD([{"params": [model.a]}, {"params": [model.b], "lr": 2.0}], lr=1.0)
    train(make_trainer(model, optimizer, optim.LinearWarmupLRScheduler(4, warmup=0.0)), torch.ones(3, 1))
    assert (model.a.item(), model.b.item()) == (-2.25, -4.5)
