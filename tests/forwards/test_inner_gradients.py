"""`torch.autograd.grad` in a forward or a loss, against PyTorch."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import ORTTrainer, UnsupportedModelError, optim
from tests.forwards.ways_in import each_way, each_way_always, in_trainer
from tests.support import Lambda, mlp


def slope(y, x, **options):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True, **options)[0]


def rows(width=6):
    return [(torch.randn(count, width), torch.randint(3, (count,))) for count in (5, 3, 6)]


@each_way
def test_a_gradient_penalty_on_a_convolutional_critic(train):
    def forward(model, real, fake):
        mixed = torch.autograd.Variable((real * 0.3 + fake * 0.7).data, requires_grad=True)
        penalty = (slope(model.critic(mixed), mixed).flatten(1).norm(dim=1) - 1).square().mean()
        return model.critic(fake).mean() - model.critic(real).mean() + penalty

    critic = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, 2, 1), nn.LeakyReLU(0.2), nn.InstanceNorm2d(4, affine=True)),
        *(nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4)),
        *(nn.SiLU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)),
    )
    batches = [torch.randn(2, count, 2, size, size).unbind() for count, size in ((3, 8), (2, 9), (4, 12))]
    train(Lambda(forward, critic=critic), batches, tolerance=1e-4)


@each_way_always
def test_second_derivatives_of_several_inputs(train):
    def forward(model, points, _):
        x, t = points[:, :1].clone().requires_grad_(), points[:, 1:].detach()
        t.requires_grad = True
        unused = torch.zeros(2, requires_grad=True)
        u = model.net(torch.cat([x, t], 1))
        u_x, u_t, absent = torch.autograd.grad(u.sum(), (x, t, unused), create_graph=True, allow_unused=True)
        assert absent is None
        return (u_t + u * u_x - model.viscosity * slope(u_x, x)).square().mean()

    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.Softplus(), nn.Linear(8, 1))
    train(Lambda(forward, net=net, viscosity=torch.ones(())), rows(2))


@each_way
def test_attention_and_gradients_of_weights_and_activations(train):
    def forward(model, x, labels):
        hidden = model.table(labels).unsqueeze(1) + model.conv(x.view(-1, 1, 6)).transpose(1, 2)
        scores = model.head(model.norm(hidden + model.attention(hidden, hidden, hidden)[0])).mean(1)
        loss = F.cross_entropy(scores, labels)
        asked = [hidden, *model.parameters()]
        gradients = torch.autograd.grad([loss, scores], asked, [None, scores.sin()], create_graph=True)
        return loss + sum(gradient.square().mean() for gradient in gradients)

    layers = {
        "table": nn.Embedding(3, 4),
        "conv": nn.Conv1d(1, 4, 2, 2),
        "norm": nn.LayerNorm(4),
        "head": nn.Linear(4, 3),
    }
    train(Lambda(forward, attention=nn.MultiheadAttention(4, 2, batch_first=True), **layers), rows(), tolerance=1e-4)


@each_way
def test_adversarial_inputs(train):
    def forward(model, x, labels):
        def loss_at(x):
            return F.cross_entropy(model.head(model.norm(model.gru(x.view(-1, 2, 3))[1][0])), labels)

        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            (gradient,) = torch.autograd.grad(loss_at(x + delta), delta)
            delta.data = delta.data + gradient
            with torch.no_grad():
                delta.clamp_(0, 0.05)
        return loss_at(x + delta.detach())

    train(Lambda(forward, gru=nn.GRU(3, 4, batch_first=True), norm=nn.LayerNorm(4), head=nn.Linear(4, 3)), rows())


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x, factor)
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        x, factor = ctx.saved_tensors
        return Scale.apply(grad, factor), grad * x


class SteepExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * 2


@each_way
def test_second_derivatives_of_custom_functions(train):
    def forward(model, x, _):
        x = x.clone().requires_grad_()
        hidden = model.first(x)
        y = model.last(Scale.apply(SteepExp.apply(hidden), hidden.sin())).tanh()
        return y.mean() + slope(y, x).square().mean()

    train(Lambda(forward, first=nn.Linear(6, 4), last=nn.Linear(4, 1)), rows())


def test_a_loss_that_differentiates_by_an_input_of_the_batch():
    # The biases get zeros or no gradient, and only the first kind lets them decay.
    net = nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    batches = [(x.requires_grad_(), x) for x, _ in rows()]
    in_trainer(net, batches, loss_fn=lambda energy, x: F.mse_loss(-slope(energy, x), x.sin()))


def test_dropout_frozen_weights_and_export(tmp_path):
    def forward(model, x):
        x.requires_grad_()
        return slope(model.net(x), x) + slope(model.net(x), model.net[0].bias).sum()

    model = Lambda(forward, net=nn.Sequential(*mlp(), nn.ReLU(), nn.Dropout(0.3), nn.Linear(3, 1)))
    options = {"utils": {"frozen_weights": ["net.0.bias"]}}
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=F.mse_loss, options=options)
    trainer.train_step(torch.randn(5, 6), torch.randn(5, 6))  # which the trainer checks, on the same masks
    trainer.export_for_inference(tmp_path / "forces.onnx")
    x = torch.randn(3, 6)
    session = onnxruntime.InferenceSession(tmp_path / "forces.onnx")
    (exported,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    expected = model.eval()(x.clone()).detach()
    torch.testing.assert_close((torch.from_numpy(exported), trainer.eval_step(x)), (expected, expected))


def test_second_derivatives_of_a_recurrent_layer_are_refused():
    def forward(model, x):
        return slope(model.gru(x.requires_grad_())[0], x).square().sum()

    trainer = ORTTrainer(Lambda(forward, gru=nn.GRU(3, 2)), optim_config=optim.SGDConfig())
    with pytest.raises(UnsupportedModelError, match=r"module 'gru' .*create_graph=True"):
        trainer.train_step(torch.randn(4, 2, 3))
