"""A build runs the forward on stand-ins for the weights, which must give the answers that the weights would."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ort_trainer import ORTTrainer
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


class Positive(nn.Parameter):
    def value(self):
        return self.exp()


@pytest.mark.parametrize(
    "factor", [lambda p: p.exp() if isinstance(p, Positive) else p, lambda p: p.value()], ids=["class", "method"]
)
def test_a_subclass_of_parameter(factor):
    def script(run):
        run.start(net(lambda s, y: y * factor(s.scale), scale=Positive(torch.ones(3))))
        run.step()
        run.step()

    assert_same_as_pytorch(script, builds=1)


def by_identity(spared):
    return lambda p: float(p is not spared)


def by_id(spared):
    ids = {id(spared)}
    return lambda p: float(id(p) not in ids)


def by_membership(spared):
    members = {spared}
    return lambda p: float(p not in members)


def by_key(spared, others):
    return (dict.fromkeys(others, 1.0) | {spared: 0.0}).__getitem__


@pytest.mark.parametrize("choose", [by_identity, by_id, by_membership, by_key])
def test_a_penalty_that_knows_weights_by_identity(choose):
    def script(run):
        model = mlp()
        spared = nn.init.zeros_(model[-1].bias)  # so the first loss would be right either way
        share = choose(spared, model.parameters()) if choose is by_key else choose(spared)
        run.start(model, lambda y, t: F.mse_loss(y, t) + sum(share(p) * p.square().sum() for p in model.parameters()))
        for _ in range(3):
            run.step()
        run.evaluate()

    assert_same_as_pytorch(script, builds=2)


def test_the_check_sets_no_gradient_on_parameters_that_stay_in_their_modules():
    model = mlp()
    anchors = {p: p.detach() + 1 for p in model.parameters()}

    def loss_fn(output, label):
        return F.mse_loss(output, label) + sum((p - anchors[p]).square().sum() for p in model.parameters())

    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), 0.1), loss_fn=loss_fn)
    batch = torch.randn(5, 6), torch.randn(5, 3)
    expected = loss_fn(model(batch[0]), batch[1]).detach()
    torch.testing.assert_close(trainer.train_step(*batch)[0], expected)
    assert all(p.grad is None for p in model.parameters())


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


@pytest.mark.parametrize(
    "forward",
    [lambda s, y: y * Halved.apply(s.scale), lambda s, y: checkpoint(lambda y: y * s.scale, y, use_reentrant=True)],
    ids=["function", "checkpoint"],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_weight_that_is_merely_held_elsewhere_may_meet_a_custom_function(forward):
    model = net(lambda s, y: forward(s, y) + held[0], scale=nn.Parameter(torch.ones(3)))
    held = [model.scale]
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), 0.1), loss_fn="mse")
    x, label = torch.randn(5, 6), torch.randn(5, 3)
    for step in (trainer.train_step, trainer.eval_step):
        expected = F.mse_loss(model(x), label).detach()
        torch.testing.assert_close(step(x, label)[0], expected)
    assert model.scale.grad is None
