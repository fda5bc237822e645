"""A number that keeps changing costs one more build in all."""

import math
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import ORTTrainer, optim
from tests.live.twin import assert_same_as_pytorch, counted_builds, net
from tests.support import Lambda, classification_batches, mlp


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() * ctx.factor, None


USES = {
    "operators": lambda y, t: (1 - t) * y + y / (t + 1) - t**2 + (t + 1) / (y**2 + 1),
    "in place": lambda y, t: y.clone().mul_(t).add_(t),
    "math": lambda y, t: y * math.exp(-t) * max(0.25, min(t, 0.7)) * float(t + 1),
    "numpy": lambda y, t: y * np.cos(t),
    "exponent": lambda y, t: (y.relu() + 0.5) ** t + (t + 1) ** y,
    "exponent at zero": lambda y, t: y.sigmoid().mul(y > 0).pow(4 * t) if t >= 0 else y,
    "clamp": lambda y, t: y.clamp(-t - 0.1, 0.5) + torch.clamp(y, min=t),
    "threshold": lambda y, t: torch.where(y > t, y, t) + y.masked_fill(y < -t, t),
    "lerp": lambda y, t: torch.lerp(y, y.tanh(), t),
    "alpha": lambda y, t: torch.add(y, y.tanh(), alpha=t),
    "factories": lambda y, t: y * torch.tensor(t) + torch.full_like(y, t) + y.new_full((3,), t) + torch.full((1,), t),
    "with a size": lambda y, t: y * (t / y.shape[0]) + y.shape[0] * t,
    "integers": lambda y, t: y * (torch.arange(3) * t),
    "lists": lambda y, t: y * torch.tensor([[1, t, 2 * t]]) + y.new_tensor([t, 0.5, 1]),
    "interpolation": lambda y, t: y * np.interp(t, [0, 0.5, 1], [1, 3, 2]),
    "softplus": lambda y, t: F.softplus(y, t + 1),
    "huber": lambda y, t: y * F.huber_loss(y, y.flip(0), delta=t + 0.1) + F.smooth_l1_loss(y, -y, beta=t + 0.1),
    "ranking": lambda y, t: F.margin_ranking_loss(y, y.flip(0), y.sign().detach(), t + 0.1, reduction="none"),
    "triplets": lambda y, t: y * F.triplet_margin_loss(y, y.roll(1, 0), y.roll(2, 0), t + 0.1, swap=True),
    "leaky_relu": lambda y, t: F.leaky_relu(y, t),
    "smoothing": lambda y, t: y * F.cross_entropy(y, y.argmin(1), label_smoothing=t),
    "attention": lambda y, t: F.scaled_dot_product_attention(y[None], y[None], y[None], scale=t + 1)[0],
    "custom backward": lambda y, t: Scaled.apply(y, t),
    "checked": lambda y, t: y * t if isinstance(t, int | float) and 0 <= t <= 1 else None,
}


@pytest.mark.parametrize("use", USES)
def test_an_annealed_attribute(use):
    def script(run):
        model = run.start(net(lambda s, y: USES[use](y, s.t)))
        for rows, model.t in enumerate([0.5, 0.3, 0.9, 0.0, 1.0, 0.3], 3):
            run.step(rows=rows)

    assert_same_as_pytorch(script, builds=2)


@pytest.mark.parametrize("values", [(0, 0.25, 0.5, 1), (1, 2, 3, 0.5), tuple(np.linspace(0, 1, 4))])
def test_the_type_of_the_number_may_change(values):
    def script(run):
        schedule = types.SimpleNamespace()
        run.start(mlp(), lambda output, label: F.mse_loss(output, label) + schedule.weight * output.square().mean())
        for schedule.weight in values:
            run.step()

    assert_same_as_pytorch(script, builds=2)


def test_arguments_and_evaluation():
    def script(run):
        run.start(net(lambda s, y, gain, shift: y * gain + shift[1]))
        for step in range(4):
            run.step(1 + step / 10, [0, step / 2])
            run.evaluate(2 + step / 10, [0, step / 3])

    assert_same_as_pytorch(script, builds=4)


def test_a_comparison_builds_once_for_each_side():
    def script(run):
        model = run.start(net(lambda s, y: y * s.t if s.t > 0.5 else y.tanh() + s.t))
        for model.t in (0.1, 0.2, 0.6, 0.3, 0.7, 0.4):
            run.step()

    assert_same_as_pytorch(script, builds=3)


@pytest.mark.parametrize(
    "use", [lambda y, n: y.roll(n, 1), lambda y, n: sum(y.tanh() * i for i in range(n)), lambda y, n: F.elu(y, n)]
)
def test_a_number_that_the_graph_cannot_take_builds_once_for_each_value(use):
    def script(run):
        model = run.start(net(lambda s, y: y + use(y, s.n)))
        for model.n in (1, 2, 3, 2, 1, 3):
            run.step()

    assert_same_as_pytorch(script, builds=3)


def test_a_number_that_is_a_part_of_a_name():
    def script(run):
        heads = nn.ModuleDict({f"task{index}": nn.Linear(3, 3) for index in range(3)})
        model = run.start(net(lambda s, y: print(s.task) or s.heads[f"task{s.task}"](y), heads=heads))
        for model.task in (0, 1, 2, 1, 0, 2):
            run.step()

    assert_same_as_pytorch(script, builds=3)


def test_many_builds_name_their_cause():
    def script(run):
        model = run.start(net(lambda s, y: F.elu(y, s.alpha)))
        for model.alpha in range(1, 9):
            run.step()

    assert_same_as_pytorch(script, builds=8, warns=["a new value of the attribute 'alpha' of the model"])


def test_the_momentum_of_a_batch_norm():
    def script(run):
        model = run.start(nn.Sequential(mlp(), nn.BatchNorm1d(3)))
        for model[1].momentum in (0.5, 0.4, 0.3, 0.2):
            run.step()

    assert_same_as_pytorch(script, builds=2)


def test_a_returned_number_is_the_current_one():
    model = Lambda(lambda s, x: {"loss": (s.net(x) * s.t).mean(), "twice": 2 * s.t}, net=mlp())
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    for model.t in (0.1, 0.2, 0.3):
        assert trainer.train_step(torch.randn(2, 6))["twice"] == 2 * model.t


DROPOUTS = {
    "dropout": lambda y, s: F.dropout(y, s.p, s.training),
    "channels": lambda y, s: F.dropout1d(y[..., None], s.p, s.training)[..., 0],
    "attention": lambda y, s: F.scaled_dot_product_attention(y[None], y[None], y[None], dropout_p=s.p)[0],
    "drop path": lambda y, s: y * y.new_empty(y.shape[0], 1).bernoulli_(1 - s.p),
}


@pytest.mark.parametrize("kind", DROPOUTS)
def test_an_annealed_dropout_draws_the_masks_of_a_fixed_one(kind):
    """So a resumed run, which begins with a constant again, goes on as the unbroken one does."""
    batches, losses = classification_batches(6, size=16), {}
    for rebuilds in (False, True):
        torch.manual_seed(1)
        model = net(lambda s, y: F.dropout(DROPOUTS[kind](y, s), 0.25) + y)
        trainer, state, losses[rebuilds] = None, None, []
        with counted_builds() as builds:
            for model.p, batch in zip((0.5, 0.4, 0.0, 1.0, 0.1, 0.7), batches, strict=True):
                if trainer is None or rebuilds:
                    trainer = ORTTrainer(model, None, optim.SGDConfig(lr=0.1), F.cross_entropy, {"utils": {"seed": 3}})
                    trainer.load_state_dict(state or trainer.state_dict())
                losses[rebuilds].append(trainer.train_step(*batch)[0])
                state = trainer.state_dict()
        assert len(builds) == (6 if rebuilds else 2)
    torch.testing.assert_close(losses[False], losses[True])


def test_exports_hold_the_current_value(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = net(lambda s, y, gain: y * gain / s.t)
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=F.cross_entropy)
    for model.t, (x, label) in zip((1.0, 2.0, 3.0), classification_batches(3), strict=True):
        trainer.train_step(x, model.t + 4, label)
    trainer.export_for_inference(tmp_path / "model.onnx")
    trainer.export_training_bundle(tmp_path / "bundle")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(x, 7.0))


def test_the_loss_of_an_onnx_file(tmp_path):
    model, (x, label) = mlp(), classification_batches(1)[0]
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=F.cross_entropy)
    trainer.eval_step(x, label)
    trainer.export_for_inference(tmp_path / "model.onnx")
    schedule = types.SimpleNamespace()

    def loss_fn(output, label):
        return F.cross_entropy(output / schedule.temperature, label)

    trainer = ORTTrainer(tmp_path / "model.onnx", optim_config=optim.SGDConfig(lr=0.0), loss_fn=loss_fn)
    with counted_builds() as builds:
        for schedule.temperature in (1.0, 2.0, 3.0, 4.0):
            torch.testing.assert_close(trainer.train_step(x, label)[0], loss_fn(model(x), label))
    assert len(builds) == 2


def test_a_forward_that_reads_the_trainers_counters():
    model = net(lambda s, y: y.sum() * 0 + s.trainer.train_step_info.optimization_step)
    model.trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    with counted_builds() as builds:
        assert [model.trainer.train_step(torch.ones(2, 6)).item() for _ in range(4)] == [0, 1, 2, 3]
    assert len(builds) == 2
