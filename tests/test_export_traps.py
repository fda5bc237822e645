"""What a plain export gets wrong without a word. Each case trains as in PyTorch, or is refused."""

import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_trainer import ExportMismatchError, ORTTrainer, UnsupportedModelError, optim
from ort_trainer._compile.autodiff import RULES
from tests.support import Lambda, assert_follows_pytorch, assert_identical


def two_layers(forward, **members):
    return Lambda(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **members)


def batches(*sizes):
    return [(torch.randn(size, 4),) for size in sizes]


def under_no_grad(m, x):
    with torch.no_grad():
        fixed = m.a(x)
    fixed += m.b(x)
    return fixed.square().mean()


def view_under_no_grad(m, x):
    y = m.a(x)
    with torch.no_grad():
        fixed = y.T
    return (m.b(y) * fixed.T).mean()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -context.factor * grad, None


class RoundedProduct(torch.autograd.Function):
    """Two arguments, three results, and a backward that is not linear in the gradients."""

    @staticmethod
    def forward(a, b):
        return (a * b).round(), a + b, a.argmax(1)

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)
        context.mark_non_differentiable(output[2])

    @staticmethod
    def backward(context, first, second, _):
        a, b = context.saved_tensors
        return (first * b + second).clamp(-0.05, 0.05), first * a


GRADIENT_CUTS = {
    "detach": lambda m, x: (m.a(x).detach() * m.b(m.a(x))).mean(),
    "data": lambda m, x: (m.a(x).data * m.b(m.a(x))).mean(),
    "new leaf": lambda m, x: (m.a(x).detach().requires_grad_() * m.b(x)).mean(),
    "item": lambda m, x: m.b(x).mean() * m.a(x).sum().item(),
    "no_grad": under_no_grad,
    "view under no_grad": view_under_no_grad,
    "straight through": lambda m, x: m.b((y := m.a(x)) + (y.sign() - y).detach()).square().mean(),
    "reversal": lambda m, x: m.b(Reversed.apply(m.a(x), 0.3)).square().mean(),
    "function of two": lambda m, x: sum(y.square().mean() for y in RoundedProduct.apply(m.a(x) * 4, m.b(x))[:2]),
    "unused result": lambda m, x: RoundedProduct.apply(m.a(x) * 4, m.b(x))[0].square().mean(),
    "checkpoint": lambda m, x: checkpoint(m.b, m.a(x).tanh(), use_reentrant=False).square().mean(),
    "reentrant checkpoint": lambda m, x: checkpoint(m.b, m.a(x).tanh(), use_reentrant=True).square().mean(),
}


@pytest.mark.parametrize("name", GRADIENT_CUTS)
def test_gradients_flow_where_they_do_in_pytorch(name):
    assert_follows_pytorch(two_layers(GRADIENT_CUTS[name]), batches(5, 3))
    model = two_layers(GRADIENT_CUTS[name])
    ORTTrainer(model, optim_config=optim.SGDConfig()).train_step(*batches(5)[0])  # and the check agrees
    assert all(weight.grad is None for weight in model.parameters())


def test_padding_row_stays_but_trains_through_a_tied_head():
    model = Lambda(
        lambda m, ids: m.head(m.table(ids)).square().mean(), table=nn.Embedding(5, 3, 2), head=nn.Linear(3, 5)
    )
    data = [(torch.tensor([[0, 2, 2], [4, 2, 0]]),)] * 2
    assert_follows_pytorch(model, data)
    assert not model.table.weight[2].any()
    model.head.weight = model.table.weight
    assert_follows_pytorch(model, data)
    assert model.table.weight[2].all()


def test_buffers_that_the_forward_changes():
    def forward(m, x):
        y = m.norm(m.norm(m.a(x)))
        m.calls += 1
        m.average = 0.9 * m.average + 0.1 * y.detach().amax(0)
        m.peak.data = torch.maximum(m.peak, y.max())
        with torch.no_grad():
            m.total.add_(y[0])
        return (m.b(y) * m.average.detach().clone() / m.calls).mean()

    model = two_layers(forward, norm=nn.BatchNorm1d(4))
    for name, value in {"calls": 0, "average": [1.0] * 4, "peak": 0.0, "total": [0.0] * 4}.items():
        model.register_buffer(name, torch.tensor(value))
    assert_follows_pytorch(model, batches(5, 3, 4))
    assert model.norm.num_batches_tracked == 6


@pytest.mark.parametrize(
    "parametrize", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm]
)
def test_parametrizations(parametrize):
    model = two_layers(lambda m, x: m.b(m.a(x).tanh()).square().mean())
    parametrize(model.a)
    assert_follows_pytorch(model, batches(5, 3, 4))


SHAPE_BRANCHES = {
    "parity": lambda m, x: (m.a if len(x) % 2 else m.b)(x).square().mean(),
    "odd": lambda m, x: (m.a if x.shape[0] % 2 else m.b)(x).square().mean(),
    "single": lambda m, x: (m.a if x.shape[0] == 1 else m.b)(x).square().mean(),
    "threshold": lambda m, x: (m.a if x.shape[0] > 3 else m.b)(x).square().mean(),
    "loop": lambda m, x: sum(m.a(row).sum() * index for index, row in enumerate(x, 1)),
    "squeeze": lambda m, x: m.a(x).squeeze()[0].sum(),
    "broadcast": lambda m, x: (m.a(x) * m.b(x[:3]).sum(0) + m.b(x)[-1:]).mean(),
}


@pytest.mark.parametrize("name", SHAPE_BRANCHES)
def test_branches_on_shapes(name):
    assert_follows_pytorch(two_layers(SHAPE_BRANCHES[name]), batches(4, 1, 3, 4))


def test_an_input_that_broadcasts_in_one_batch_only():
    model = two_layers(lambda m, x, y: (m.a(x) * m.b(y)).mean())
    assert_follows_pytorch(model, [(torch.randn(a, 4), torch.randn(b, 4)) for a, b in [(1, 1), (3, 3), (1, 3), (3, 1)]])


def test_a_first_batch_of_ones_builds_once_for_all_sizes(caplog):
    model = Lambda(lambda m, x: (x @ m.weight).square().mean(), weight=torch.randn(4, 4))
    with caplog.at_level(logging.INFO, "ort_trainer"):
        assert_follows_pytorch(model, [(torch.randn(*sizes, 4),) for sizes in [(1, 1), (4, 4), (2, 7), (1, 3)]])
    assert len([record for record in caplog.records if "Building" in record.message]) == 1


def test_weights_reached_past_the_modules():
    model, critic, temperature = nn.Linear(4, 4), nn.Linear(4, 1), torch.ones((), requires_grad=True)
    listed = list(model.parameters())

    def loss_fn(output, label):
        return F.mse_loss(critic(output) / temperature, label) + sum(weight.square().sum() for weight in listed)

    trained = [*listed, temperature]
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(trained, lr=0.1), loss_fn=loss_fn)
    for _ in range(2):
        x, label = torch.randn(5, 4), torch.randn(5, 1)
        gradients = torch.autograd.grad(loss_fn(model(x), label), trained)
        expected = [weight.detach() - 0.1 * gradient for weight, gradient in zip(trained, gradients, strict=True)]
        trainer.train_step(x, label)
        torch.testing.assert_close(trained, expected)
        critic.reset_parameters()  # the next step must see this


def test_a_cache_in_an_attribute_is_fine():
    def forward(m, x):
        if m.ramp is None or len(m.ramp) < x.shape[0]:
            m.ramp = torch.arange(x.shape[0])[:, None]
        m.last = m.a(x).detach()
        return (m.a(x) * m.ramp[: x.shape[0]]).mean()

    assert_follows_pytorch(two_layers(forward, ramp=None), batches(3, 5, 2))


def counting(m, x):
    m.calls += 1
    return m.a(x).sum() * min(m.calls, 1)


def carrying(m, x):
    y = m.a(x) if m.previous is None else m.a(x) + (x - m.previous)
    m.previous = x
    return y.sum()


def clamping_unrecorded(m, x):
    y = m.a(x)
    with torch.no_grad():
        y.clamp_(0, 1)
    return y.sum()


def hooking(m, x):
    y = m.a(x)
    y.register_hook(lambda grad: grad * 2)
    return y.sum()


REFUSED = {
    "Python's random": (lambda m, x: m.a(x).sum() * random.random(), {}),
    "numpy.random": (lambda m, x: m.a(x).sum() * np.random.rand(), {}),
    "attribute 'source'": (lambda m, x: m.a(x).sum() * m.source.random(), {"source": random.Random(0)}),
    "attribute 'calls'": (counting, {"calls": 0}),
    "changes the tensor 'total'": (lambda m, x: m.a(x).sum() * m.total.add_(1), {"total": torch.zeros(())}),
    "previous call kept": (carrying, {"previous": None}),
    "in place, under no_grad": (clamping_unrecorded, {}),
    "in place, under no_grad or through detach": (lambda m, x: m.a(x).detach().mul_(2).sum() + m.b(x).sum(), {}),
    "gradient hook": (hooking, {}),
    r"calls backward\(\)": (lambda m, x: (m.a(x).sum().backward(), m.b(x).sum())[1], {}),
    "torch.Generator": (lambda m, x: (m.a(x) * torch.rand(4, generator=torch.Generator())).sum(), {}),
    "(?s)igamma.*nextafter": (lambda m, x: x.exp().igamma(m.a(x).exp()[:, :1]).nextafter(x).sum(), {}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_kept_is_refused(reason):
    forward, members = REFUSED[reason]
    model = two_layers(forward)
    for name, member in members.items():
        setattr(model, name, member)
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    before = trainer.state_dict()
    with pytest.raises(UnsupportedModelError, match=reason):
        trainer.train_step(*batches(3)[0])
    assert_identical(trainer.state_dict(), before)
    assert getattr(model, "calls", 0) == getattr(model, "total", 0) == 0


@pytest.mark.parametrize("add_hook", ["register_full_backward_hook", "weight.register_hook"])
def test_a_hook_added_later_is_refused(add_hook):
    model = two_layers(lambda m, x: m.a(x).sum())
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.train_step(*batches(3)[0])
    getattr(model.a.weight if "." in add_hook else model.a, add_hook.rpartition(".")[2])(lambda *_: None)
    with pytest.raises(UnsupportedModelError, match=r"'a(\.weight)?'.*never run"):
        trainer.train_step(*batches(3)[0])


def test_the_check_catches_a_slightly_wrong_gradient(monkeypatch):
    right = RULES["Tanh"]
    monkeypatch.setitem(RULES, "Tanh", lambda op, node, grad: right(op, node, op.Mul(grad, 1.01)))
    trainer = ORTTrainer(two_layers(lambda m, x: m.b(m.a(x).tanh()).sum()), optim_config=optim.SGDConfig())
    before = trainer.state_dict()
    for _ in range(2):  # trying again does not get past it
        with pytest.raises(ExportMismatchError, match=r"'a\.weight'") as caught:
            trainer.train_step(*batches(5)[0])
    assert "'b.weight'" not in str(caught.value)
    assert_identical(trainer.state_dict(), before)


def test_the_check_waits_for_a_finite_batch():
    model = two_layers(lambda m, x: m.a(x).sum() * (2 if torch.compiler.is_exporting() else 1))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    with pytest.warns(RuntimeWarning, match="non-finite"):
        trainer.train_step(torch.full((3, 4), torch.nan))
    with pytest.raises(ExportMismatchError, match="the loss"):
        trainer.train_step(*batches(3)[0])


def test_building_leaves_generators_and_modes_alone():
    model = two_layers(lambda m, x: m.b(m.drop(m.a(x)) + torch.randn_like(x)).sum(), drop=nn.Dropout()).eval()
    trainer, (x,) = ORTTrainer(model, optim_config=optim.SGDConfig()), batches(3)[0]
    generator = torch.get_rng_state()
    trainer.train_step(x)
    trainer.eval_step(x)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not any(module.training for module in model.modules())
