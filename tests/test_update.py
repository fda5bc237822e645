"""How an accumulation window closes: in how many runs, and what a failure leaves."""

import warnings
from unittest import mock

import onnxruntime
import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer, _native
from tests.support import assert_identical

needs_kernels = pytest.mark.skipif(_native.library_path() is None, reason="needs the native kernels")
on_both_forms = pytest.mark.parametrize("native", [pytest.param(True, marks=needs_kernels), False])


class Dot(nn.Module):
    """The gradient of its weight is its input, and that of its bias is 1."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return (self.weight * x).sum() + self.bias


def trainer_for(model, optimizer, native, **options):
    options = {"batch": {"gradient_accumulation_steps": 2}, "utils": {"native_kernels": native}, **options}
    return ORTTrainer(model, None, optimizer, None, options)


def count_runs(call, *args):
    run = onnxruntime.InferenceSession.run_with_iobinding
    with mock.patch.object(onnxruntime.InferenceSession, "run_with_iobinding", autospec=True, side_effect=run) as spy:
        call(*args)
    return spy.call_count


@needs_kernels
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_window_closes_in_one_run_besides_the_step(max_grad_norm):
    model = Dot()
    trainer = trainer_for(model, torch.optim.SGD(model.parameters(), lr=1), native=True)
    trainer.options.utils.max_grad_norm = max_grad_norm
    trainer.train_step(torch.tensor([1.0, 3.0]))
    assert count_runs(trainer.train_step, torch.tensor([3.0, 1.0])) == 2
    assert trainer.train_step_info.grad_norm == 3
    assert model.weight.tolist() == pytest.approx([-2 / 3 if max_grad_norm else -2] * 2, rel=1e-5)


@on_both_forms
def test_groups_with_and_without_a_kernel_share_an_update(native):
    def optimizer_for(model):
        return torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias], "amsgrad": True}], lr=0.1)

    model, twin = Dot(), Dot()
    trainer, reference = trainer_for(model, optimizer_for(model), native), optimizer_for(twin)
    for first, second in torch.randn(3, 2, 2):
        trainer.train_step(first)
        trainer.train_step(second)
        twin((first + second) / 2).backward()
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@on_both_forms
def test_a_warning_of_the_sum_comes_before_any_change(native):
    model, huge = Dot(), torch.full((2,), 3e38)
    trainer = trainer_for(model, torch.optim.SGD(model.parameters(), lr=1), native)
    trainer.train_step(huge)
    before = trainer.state_dict()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="sum of the accumulated"):
        trainer.train_step(huge)
    assert_identical(trainer.state_dict(), before)
    with pytest.warns(RuntimeWarning, match="sum of the accumulated"):
        trainer.train_step(huge)
    info = trainer.train_step_info
    assert (info.step, info.optimization_step, info.all_finite) == (2, 0, False)
    assert not model.weight.any()


@on_both_forms
def test_a_sum_whose_square_overflows_is_clipped(native):
    model = Dot()
    trainer = trainer_for(model, torch.optim.SGD(model.parameters(), lr=1), native)
    trainer.options.utils.max_grad_norm = 5
    for _ in range(2):
        trainer.train_step(torch.tensor([3e25, 4e25]))
    assert model.weight.tolist() == pytest.approx([-3, -4])


@on_both_forms
def test_a_scheduler_that_raises_leaves_the_window_open(native):
    model = Dot()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 / (1 - update))
    trainer = trainer_for(model, optimizer, native, lr_scheduler=scheduler)
    trainer.train_step(torch.ones(2))
    before = trainer.state_dict()
    with pytest.raises(ZeroDivisionError):
        trainer.train_step(torch.ones(2))
    assert_identical(trainer.state_dict(), before)
