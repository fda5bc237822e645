"""Changes that come after enough equal steps for the trainer to have stopped asking about each thing apart."""

import warnings
import weakref
from unittest import mock

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import InputError, ORTTrainer, UnsupportedModelError, _native, optim
from ort_trainer._engine.train_state import TrainState
from ort_trainer._torch.weights import ModuleWeights
from tests.live.twin import UNCHECKED, PyTorchLoop, net
from tests.support import assert_identical, classification_batches, mlp, unavailable

SETTLED = 4  # steps


def _step_in_pytorch(model, optimizer):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()


def _swap_layers(model, optimizer):
    model.tail.add_module("0", model.tail._modules.pop("0"))


def _move_weight_between_groups(model, optimizer):
    first, second = (group["params"] for group in optimizer.param_groups)
    second.insert(0, first.pop())


def _set_data(weight, data):
    weight.data = data


CHANGES = [
    lambda model, optimizer: optimizer.param_groups[0].update(lr=0.02),
    lambda model, optimizer: optimizer.param_groups[1].update(weight_decay=0.3, betas=(0.5, 0.9)),
    lambda model, optimizer: optimizer.param_groups[1].update(lr=torch.tensor(0.03)),
    lambda model, optimizer: optimizer.param_groups[1]["lr"].mul_(2),
    lambda model, optimizer: optimizer.param_groups[1].update(lr=0.03),
    lambda model, optimizer: model.net[0].weight.data.mul_(0.5),
    lambda model, optimizer: _set_data(model.net[0].weight, model.net[0].weight.data * 2),
    lambda model, optimizer: _set_data(model.tail[0].weight, model.tail[0].weight.data.t()),
    lambda model, optimizer: _set_data(optimizer.state[model.net[0].bias]["exp_avg"], torch.ones(8)),
    lambda model, optimizer: optimizer.state[model.net[0].bias].update(exp_avg_sq=torch.ones(8)),
    lambda model, optimizer: optimizer.state[model.net[2].bias]["step"].fill_(1),
    lambda model, optimizer: optimizer.state.clear(),
    lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    _step_in_pytorch,
    _move_weight_between_groups,
    lambda model, optimizer: setattr(model, "scale", 0.5),
    lambda model, optimizer: setattr(model, "scale", 0.25),
    lambda model, optimizer: model.net[0].requires_grad_(False),
    lambda model, optimizer: model.net[0].requires_grad_(True),
    lambda model, optimizer: model.norm.eval(),
    lambda model, optimizer: model.norm.train(),
    lambda model, optimizer: model.net.register_forward_hook(lambda module, inputs, y: -y),
    _swap_layers,
]


@pytest.mark.parametrize("has_library", [True, False])
def test_each_change_takes_effect_at_the_next_step(has_library, monkeypatch):
    if not has_library:
        monkeypatch.setattr(_native, "library_path", lambda: None)
    histories = []
    for kind in (PyTorchLoop, ORTTrainer):
        torch.manual_seed(0)
        tail = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        model = net(lambda self, y: self.tail(y + self.norm(y)) * self.scale, norm=nn.BatchNorm1d(3), tail=tail)
        model.scale = 1.0
        weights = list(model.parameters())
        groups = [{"params": weights[:3]}, {"params": weights[3:], "lr": 0.005}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
        batches = [(torch.randn(16, 6), torch.randn(16, 3)) for _ in range(SETTLED + 1)]
        trainer = kind(model, optim_config=optimizer, loss_fn=F.mse_loss, options=UNCHECKED)
        histories.append([])
        for change in [lambda *_: None, *CHANGES]:
            change(model, optimizer)
            losses = [trainer.train_step(*batch)[0] for batch in batches]
            histories[-1].append((losses, [tensor.clone() for tensor in model.state_dict().values()]))
    torch.testing.assert_close(*histories, rtol=1e-3, atol=1e-4)


@pytest.fixture(params=["torch", "config"])
def settled(request):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters()) if request.param == "torch" else optim.AdamConfig()
    trainer = ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy")
    (batch,) = classification_batches(1)
    for _ in range(SETTLED):
        trainer.train_step(*batch)
    return model, trainer, batch


def test_a_settled_step_is_one_run_and_decides_nothing(settled):
    if _native.library_path() is None:
        unavailable("the native kernels were not compiled")
    _, trainer, batch = settled
    run = onnxruntime.InferenceSession.run_with_iobinding
    with (
        mock.patch.object(onnxruntime.InferenceSession, "run_with_iobinding", autospec=True, side_effect=run) as runs,
        mock.patch.object(ModuleWeights, "refresh", side_effect=AssertionError),
        mock.patch.object(TrainState, "_decide_and_commit", side_effect=AssertionError),
    ):
        trainer.train_step(*batch)
    assert runs.call_count == 1
    assert trainer.train_step_info.optimization_step == trainer.train_step_info.step == SETTLED + 1


def test_a_settled_step_that_fails_changes_nothing(settled):
    model, trainer, (x, y) = settled
    before = trainer.state_dict()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="non-finite gradient"):
        trainer.train_step(x * torch.nan, y)
    with pytest.raises(InputError):
        trainer.train_step(x, y + 3)
    assert_identical(trainer.state_dict(), before)
    for _ in range(SETTLED):
        trainer.train_step(x, y)
    model[0].weight.register_hook(lambda gradient: gradient)
    with pytest.raises(UnsupportedModelError, match="gradient hook"):
        trainer.train_step(x, y)


def test_options_and_loads_reach_a_settled_step(settled):
    model, trainer, batch = settled
    before = trainer.state_dict()
    trainer.train_step(*batch)
    after = trainer.state_dict()
    trainer.load_state_dict(before)
    trainer.train_step(*batch)
    assert_identical(trainer.state_dict(), after)
    for _ in range(SETTLED):
        trainer.train_step(*batch)
    frozen = model[0].weight.clone()
    trainer.options.utils.frozen_weights.append("0.weight")
    for _ in range(SETTLED):
        trainer.train_step(*batch)
    assert torch.equal(model[0].weight, frozen)
    trainer.options.batch.gradient_accumulation_steps = 2
    trainer.train_step(*batch)
    assert trainer.train_step_info.optimization_step == trainer.train_step_info.step - 1


def test_a_settled_trainer_lets_go_of_replaced_memory(settled):
    model, trainer, batch = settled
    array = model[0].weight.detach().numpy().copy()
    model[0].weight.data = torch.from_numpy(array)
    is_alive = weakref.ref(array)
    del array
    for _ in range(SETTLED):
        trainer.train_step(*batch)
    model[0].weight.data = model[0].weight.data.clone()
    trainer.train_step(*batch)
    assert is_alive() is None
