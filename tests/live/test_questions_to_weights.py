"""A build runs the forward on stand-ins for the weights, which must give the answers that the weights would."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import ExportMismatchError, ORTTrainer
from tests.live.twin import assert_same_as_pytorch, net
from tests.support import mlp


def penalized(model):
    def loss_fn(output, label):
        return F.mse_loss(output, label) + 0.1 * sum(p.square().sum() for p in model.parameters() if p.requires_grad)

    return loss_fn


def test_a_penalty_on_the_unfrozen_weights_counts_in_evaluation():
    def script(run):
        model = mlp()
        run.start(model, penalized(model))
        for is_frozen in (False, True, False, True):
            model[0].requires_grad_(not is_frozen)
            run.evaluate()

    assert_same_as_pytorch(script, builds=2)


def test_a_penalty_counts_the_weights_that_the_optimizer_lacks():
    def script(run):
        model = mlp()
        run.start(model, penalized(model), weights=model[0].parameters())
        for is_frozen in (False, True, False):
            model[-1].requires_grad_(not is_frozen)
            run.step()

    assert_same_as_pytorch(script, builds=2)


def test_freezing_costs_evaluation_no_build_unless_the_forward_asks():
    def script(run):
        model = run.start(mlp())
        run.evaluate()
        model[0].requires_grad_(False)
        run.evaluate()

    assert_same_as_pytorch(script, builds=1)


def test_a_parameter_is_told_from_a_buffer():
    def factor(scale):
        return scale.exp() if isinstance(scale, nn.Parameter) else scale

    def script(run):
        model = net(lambda s, y: y * factor(s.learned) * factor(s.fixed), learned=nn.Parameter(torch.zeros(3)))
        model.register_buffer("fixed", torch.full((3,), 2.0))
        run.start(model)
        run.step()
        run.evaluate()

    assert_same_as_pytorch(script, builds=2)


def test_a_forward_that_tells_subclasses_of_parameter_apart_fails_the_check():
    class Positive(nn.Parameter):
        pass

    model = net(lambda s, y: y * (s.scale.exp() if isinstance(s.scale, Positive) else s.scale))
    model.scale = Positive(torch.ones(3))
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), 0.1), loss_fn="mse")
    with pytest.raises(ExportMismatchError):
        trainer.train_step(torch.randn(5, 6), torch.randn(5, 3))
