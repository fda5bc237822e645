"""Twenty steps beside PyTorch, for each optimizer and each thing that users do around one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop

from ort_trainer import ConfigError, ORTTrainer, optim
from tests.support import Lambda, assert_identical, classification_batches, mlp


class Pair:
    """A trainer and a PyTorch loop, on equal models."""

    def __init__(self, model, make_optimizer, config=None, accumulate=1, **utils):
        self.model, self.twin = model, copy.deepcopy(model)
        self.optimizer, self.twin_optimizer = config or make_optimizer(model), make_optimizer(self.twin)
        self.accumulate, self.max_norm = accumulate, utils.get("max_grad_norm")
        options = {"batch": {"gradient_accumulation_steps": accumulate}, "utils": utils}
        self.trainer = ORTTrainer(model, optim_config=self.optimizer, loss_fn=F.cross_entropy, options=options)

    def both(self, change):
        change(self.model, self.optimizer)
        change(self.twin, self.twin_optimizer)

    def train(self, steps):
        for x, y in classification_batches(steps):
            loss, _ = self.trainer.train_step(x, y)
            expected = F.cross_entropy(self.twin(x), y)
            (expected / self.accumulate).backward()
            if self.trainer.train_step_info.step % self.accumulate == 0:
                weights = [weight for group in self.twin_optimizer.param_groups for weight in group["params"]]
                norm = nn.utils.clip_grad_norm_(weights, self.max_norm or torch.inf)
                assert self.trainer.train_step_info.grad_norm == pytest.approx(norm.item(), rel=1e-4)
                self.twin_optimizer.step()
                self.twin.zero_grad()
            torch.testing.assert_close(loss, expected.detach())
        torch.testing.assert_close(self.model.state_dict(), self.twin.state_dict(), rtol=1e-5, atol=1e-5)
        if isinstance(self.optimizer, torch.optim.Optimizer):
            states = [optimizer.state_dict()["state"] for optimizer in (self.optimizer, self.twin_optimizer)]
            torch.testing.assert_close(*states, rtol=1e-4, atol=1e-6)


def of(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


OPTIMIZERS = {
    "sgd": of(SGD, lr=0.1),
    "sgd decay": of(SGD, lr=0.1, weight_decay=0.1, maximize=True),
    "momentum": of(SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "nesterov": of(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": of(Adam, lr=0.01),
    "adam decay": of(Adam, lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1, maximize=True),
    "adamw": of(AdamW, lr=torch.tensor(0.01), weight_decay=0.5, fused=True),
    "amsgrad": of(AdamW, lr=0.01, betas=(0.9, 0.5), amsgrad=True),
    "rmsprop": of(RMSprop, lr=0.01, eps=1e-4),
    "rmsprop centered": of(RMSprop, lr=0.003, eps=1e-4, centered=True, momentum=0.5, weight_decay=0.1),
    "adagrad": of(Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1, weight_decay=0.1),
    "adadelta": of(Adadelta, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torch_optimizer(name, native):
    Pair(mlp(), OPTIMIZERS[name], native_kernels=native).train(20)


@pytest.mark.parametrize(
    ("config", "twin"),
    [
        (optim.SGDConfig(lr=0.1), of(SGD, lr=0.1)),
        (optim.AdamConfig(lr=0.01, lambda_coef=0.2), of(AdamW, lr=0.01, weight_decay=0.2)),
    ],
)
def test_config(config, twin):
    Pair(mlp(), twin, config, grad_norm_clip=False).train(20)


def test_tensors_of_many_blocks(native):
    model = nn.Sequential(nn.Linear(6, 701), nn.Tanh(), nn.Linear(701, 499), nn.Tanh(), nn.Linear(499, 3))
    Pair(model, of(AdamW, lr=1e-3, eps=1e-4), accumulate=2, native_kernels=native).train(6)


@pytest.mark.parametrize("name", ["nesterov", "adam decay", "rmsprop"])
def test_clipping_with_accumulation(name, native):
    Pair(mlp(), OPTIMIZERS[name], accumulate=3, max_grad_norm=0.3, native_kernels=native).train(21)


def test_groups_are_read_at_every_update_and_only_they_train():
    def make(model):
        return AdamW([{"params": [model[0].weight], "lr": 0.1}, {"params": model[2].parameters(), "weight_decay": 0}])

    pair = Pair(mlp(), make)
    bias = pair.model[0].bias.clone()
    pair.train(5)
    pair.both(lambda _, optimizer: optimizer.param_groups[1].update(lr=0.05, betas=(0.5, 0.9), weight_decay=0.3))
    pair.train(5)
    assert torch.equal(pair.model[0].bias, bias)
    pair.both(lambda model, optimizer: optimizer.add_param_group({"params": [model[0].bias], "lr": 0.02}))
    pair.train(10)


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_freezing_and_unfreezing_in_mid_run(name):
    model = mlp()
    model[0].requires_grad_(False)
    pair = Pair(model, OPTIMIZERS[name], accumulate=2)
    pair.train(5)
    pair.both(lambda model, _: model[0].requires_grad_(True))  # inside a window
    pair.train(5)
    pair.trainer.options.utils.frozen_weights = ["0.weight", "0.bias"]
    pair.twin[0].requires_grad_(False)
    pair.train(10)


def test_tied_and_unused_weights():
    model = Lambda(
        lambda m, x: m.second(m.first(x).tanh())[:, :3], **{n: nn.Linear(6, 6) for n in ("first", "second", "unused")}
    )
    model.second.weight = model.first.weight
    unused = copy.deepcopy(model.unused.state_dict())
    pair = Pair(model, OPTIMIZERS["adamw"])
    pair.train(20)
    assert_identical(model.unused.state_dict(), unused)
    assert len(pair.optimizer.state) == 3


def test_edits_to_the_module_are_seen():
    pair = Pair(mlp(), OPTIMIZERS["adam"])
    replacement, fresh = mlp().state_dict(), nn.Linear(8, 3)
    for change in [
        lambda model, _: model.load_state_dict(replacement),
        lambda model, _: setattr(model[0].weight, "data", model[0].weight.data * 2),
        lambda model, _: setattr(model[0].weight, "data", model[0].weight.data.T.contiguous().T),
        lambda model, _: model.share_memory(),
        lambda model, _: model.__setitem__(1, nn.Sigmoid()),
        lambda model, _: model[1].register_forward_hook(lambda module, inputs, output: output * 2),
        lambda model, _: model.__setitem__(2, copy.deepcopy(fresh)),
    ]:
        pair.train(2)
        pair.both(change)
    pair.train(2)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_non_finite_gradient_drops_its_window(accumulate, native):
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    options = {"batch": {"gradient_accumulation_steps": accumulate}, "utils": {"native_kernels": native}}
    trainer = ORTTrainer(model, optim_config=AdamW(model.parameters()), loss_fn="cross_entropy", options=options)
    (x, y), info = classification_batches(1)[0], trainer.train_step_info
    for _ in range(accumulate):
        trainer.train_step(x, y)
    before = trainer.state_dict()
    with pytest.warns(RuntimeWarning, match="non-finite"):
        trainer.train_step(x * torch.inf, y)
    assert_identical(trainer.state_dict()["model"], before["model"])
    for _ in range(accumulate - 1):
        trainer.train_step(x, y)
    assert_identical(trainer.state_dict()["optimizer"], before["optimizer"])
    assert (info.step, info.optimization_step, info.all_finite) == (2 * accumulate, 1, False)
    for _ in range(accumulate):
        trainer.train_step(x, y)
    assert (info.optimization_step, info.all_finite) == (2, True)


def test_a_huge_finite_gradient_is_clipped_not_skipped(native):
    model = Lambda(lambda m, x: (m.weight * x).sum(), weight=torch.zeros(4))
    options = {"utils": {"max_grad_norm": 2.0, "native_kernels": native}}
    trainer = ORTTrainer(model, optim_config=SGD(model.parameters(), lr=1.0), options=options)
    trainer.train_step(torch.full((4,), 1e25))
    torch.testing.assert_close(model.weight.data, -torch.ones(4))
    assert trainer.train_step_info.grad_norm == pytest.approx(2e25)


def test_a_differentiable_optimizer_is_refused():
    model = mlp()
    with pytest.raises(ConfigError, match="differentiable"):
        ORTTrainer(model, optim_config=Adam(model.parameters(), differentiable=True))


def test_an_optimizer_for_another_model_is_refused():
    trainer = ORTTrainer(mlp(), optim_config=SGD(mlp().parameters()), loss_fn="cross_entropy")
    with pytest.raises(ConfigError, match="no parameter of this model"):
        trainer.train_step(*classification_batches(1)[0])
