"""Complex tensors inside a forward, among its state, and in its batches and outputs."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ORTTrainer, UnsupportedModelError, optim
from tests.backend.compiling import assert_same
from tests.module.twins import assert_same_as_pytorch, sgd, update
from tests.support import Lambda, assert_follows_pytorch, assert_identical
from tests.sweeps import assert_later_batches_agree


def on_complex(functions):
    """Gives each function two complex matrices of [rows, 4], and makes its result real."""

    def wrapped(function):
        def call(x):
            y = function(torch.view_as_complex(x[..., :2].contiguous()), torch.complex(x[..., 2], x[..., 3]))
            return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y

        return call

    return {name: wrapped(function) for name, function in functions.items()}


def edited(z, w):
    z = z.clone()
    z[:, 1:3] = w[:, :2] * 2j
    z.imag.mul_(w.real)
    z.conj()[:, 0].add_(1j)
    z[:, 3] = 1 - 2j
    return z.div_(w)


def assigned(z, w):
    out = torch.zeros(z.shape[0], 6, dtype=torch.cfloat)
    out[:, torch.tensor([5, 0, 2, 1])] = z
    out[:, 3] = w.real[:, 0]
    return out


class Conjugated(torch.autograd.Function):
    @staticmethod
    def forward(context, z):
        return z * 2j

    @staticmethod
    def backward(context, grad):
        return grad.conj() * 3


UNARY = "abs angle sgn neg reciprocal exp expm1 log log1p log2 log10 sqrt rsqrt square sin cos tan sinh cosh tanh"
ARITHMETIC = {
    **{name: lambda z, w, name=name: getattr(z, name)() for name in f"{UNARY} sigmoid conj conj_physical".split()},
    "parts": lambda z, w: z.real * w.conj().imag,
    "sums": lambda z, w: torch.add(z, w, alpha=2j) - w.real + (1 - z) + (2j - w.imag) + torch.sub(z, 1j, alpha=3),
    "products": lambda z, w: z * w * 2 * (1 + 1j) * w.real + w.imag * 1j + z * z.shape[0],
    "quotients": lambda z, w: z / w + z / 2 + z / 2j + 1 / w + z.real / w + z / (w.real.abs() + 1) + z.imag / 1j,
    "powers": lambda z, w: z**2 + z**-1 + z**0.3 + z**0 + 2**w + z ** (w / 4) + z.abs() ** 1j + (z * 0) ** 1.5,
    "polar": lambda z, w: torch.polar(z.abs(), w.real[:1]),
    "real angle": lambda z, w: z.real.angle(),
    "comparisons": lambda z, w: (z == w).int() + (z != z.conj()) + (z * 0 == 0) + z.isfinite() + z.isnan() + z.bool(),
    "types": lambda z, w: z.to(torch.cdouble) * w.real.to(torch.cfloat) + torch.arange(4) * z,
    "stopped": lambda z, w: z.detach() * w,
    "custom gradient": lambda z, w: Conjugated.apply(z) * w,
}
PRODUCTS_AND_LAYOUTS = {
    "matmul": lambda z, w: z @ w.mH @ z + z @ (w.T @ z) + (z @ w[0]).unsqueeze(1),
    "einsum": lambda z, w: torch.einsum("bi,bo->io", z, w) + torch.einsum("bi,bi->i", z, w),
    "vectors": lambda z, w: torch.outer(z[0], w[0]) + torch.dot(z[0], w[0]) + torch.vdot(z[0], w[0]),
    "layers": lambda z, w: F.linear(z, w, w[:, 0]) + torch.addmm(z[:, :1], z, w.T, alpha=2),
    "convolution": lambda z, w: F.conv1d(z[:, None], w[:2, None, :3], w[0, :2], padding=1),
    "reductions": lambda z, w: z.sum(1) + z.mean() + w.cumsum(0)[:, 0] + z.var(0)[0] + w.std() + z[:2, :2].trace(),
    "norms": lambda z, w: z.norm(dim=1) + torch.linalg.vector_norm(w, 1) + F.l1_loss(z, w) + torch.dist(z, w),
    "joins": lambda z, w: torch.cat([z, w.real, torch.stack([z[:, 0], w[:, 1]], 1)], 1).chunk(2, 1)[1].flip(0),
    "moves": lambda z, w: z.roll(1, 1).repeat(1, 2).view(-1, 2, 4).permute(2, 0, 1).flatten(1).tril(),
    "pads": lambda z, w: F.pad(z, (1, 1), value=2.0) + F.pad(w, (2, 0), mode="reflect"),
    "picks": lambda z, w: z[:, [0, 0, 3]] + z.gather(1, w.real.argsort(1))[:, 1:] + w[w.real > 0].sum(),
    "choices": lambda z, w: torch.where(w.real > 0, z, 1j) + z.masked_fill(w.imag > 0, 2 - 1j),
    "factories": lambda z, w: z * torch.ones_like(z) + z.new_full(z.shape, 1j) + torch.zeros_like(w, dtype=torch.float),
    "diagonals": lambda z, w: torch.diag_embed(z).diagonal(0, 1, 2) + torch.eye(4, dtype=torch.cfloat)[0],
    "systems": lambda z, w: torch.linalg.solve(z.mH @ z + torch.eye(4), w[0]) + (w[:2, :2] + 9).tril().inverse().sum(),
    "edits": edited,
    "assignments": assigned,
}


@pytest.mark.parametrize(
    "functions", [ARITHMETIC, pytest.param(PRODUCTS_AND_LAYOUTS, marks=pytest.mark.slow)], ids=["arithmetic", "layouts"]
)
def test_operators(functions):
    later = [torch.randn(rows, 4, 4) for rows in (5, 2)]
    assert_later_batches_agree(on_complex(functions), torch.randn(3, 4, 4), later, atol=2e-5, gradient_atol=1e-4)


def test_zeros_and_extreme_magnitudes():
    functions = {name: ARITHMETIC[name] for name in ("abs", "angle", "sgn", "tanh")}
    values = torch.tensor([0.0, 1e-15, -3.0, 1e18])
    edges = torch.cartesian_prod(values, values).repeat(1, 2).view(4, 4, 4)
    assert_later_batches_agree(on_complex(functions), torch.randn(3, 4, 4), [edges], atol=1e-30)


class Spectral(nn.Module):
    """Has a complex weight, a buffer that it changes, and a plain attribute. It takes and gives complex tensors."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3, dtype=torch.cfloat))
        self.gain = nn.Linear(3, 3)
        self.register_buffer("average", torch.zeros(3, dtype=torch.cfloat))
        self.turns = torch.polar(torch.ones(9, 3), torch.randn(9, 3)).conj()

    def forward(self, z):
        y = (z * self.turns[: z.shape[0]]) @ self.weight * self.gain(z.abs()) - self.average
        if self.training:
            self.average.lerp_(y.detach().mean(0), 0.5)
        return y


def distance(y, target):
    return (y - target).abs().square().mean()


def spectra(rows=(4, 5, 3)):
    return [tuple(torch.randn(2, count, 3, dtype=torch.cfloat).conj()) for count in rows]


def test_state_batches_and_outputs():
    model = Spectral()
    trainer = assert_follows_pytorch(model, spectra(), distance, options={"debug": {"check_model_export": True}})
    z, target = spectra()[0]
    torch.testing.assert_close(trainer.eval_step(z, target)[1], model.eval()(z))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax])
def test_optimizers_clipping_and_resume(kind, tmp_path):
    def trainer_for(model):
        options = {"utils": {"max_grad_norm": 0.5}}
        return ORTTrainer(model, optim_config=kind(model.parameters(), lr=0.1), loss_fn=distance, options=options)

    model, batches = Spectral(), spectra()
    twin, resumed = copy.deepcopy(model), copy.deepcopy(model)
    trainer, second, optimizer = trainer_for(model), trainer_for(resumed), kind(twin.parameters(), lr=0.1)
    for index, (z, target) in enumerate(batches):
        if index == 2:
            trainer.save_checkpoint(tmp_path / "run.ckpt")
        trainer.train_step(z, target)
        optimizer.zero_grad()
        distance(twin(z), target).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    second.load_checkpoint(tmp_path / "run.ckpt")
    second.train_step(*batches[2])
    assert_identical(resumed.state_dict(), model.state_dict())
    assert_identical(trainer.state_dict()["model"]["full_precision"], model.state_dict())
    assert_identical(trainer.state_dict(pytorch_format=True), model.state_dict())


def test_an_exported_file_has_a_last_axis_for_the_parts(tmp_path):
    model = Spectral()
    trainer = ORTTrainer(model, optim_config=optim.AdamConfig(), loss_fn=distance)
    (z, target), (other, _), _ = spectra()
    trainer.train_step(z, target)
    trainer.export_for_inference(tmp_path / "model.onnx", opset=12)
    feeds = {"z": torch.view_as_real(other.resolve_conj()).numpy()}
    (result,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    np.testing.assert_allclose(result, torch.view_as_real(model.eval()(other)).detach(), atol=1e-5)


def test_in_an_own_loop():
    def script(wrap):
        model = Spectral()
        wrapped, optimizer = wrap(model), sgd(model)
        batches = [(z.clone().requires_grad_(), target) for z, target in spectra()]
        losses = [update(optimizer, distance(wrapped(z).mul_(2).conj(), target)) for z, target in batches]
        return model, losses, [z.grad for z, _ in batches]

    assert_same_as_pytorch(script, builds=1)


def test_in_the_backend():
    def rotated(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)) * turns).tanh()

    assert_same(rotated, (torch.randn(4, 6, requires_grad=True), torch.randn(3, dtype=torch.cfloat).requires_grad_()))


def test_complex_noise_has_unit_variance():
    def forward(self, x):
        noise = torch.randn_like(torch.complex(x, x))
        return (self.scale * noise).abs().mean(), noise

    trainer = ORTTrainer(Lambda(forward, scale=torch.ones(())), optim_config=optim.SGDConfig())
    noise = trainer.train_step(torch.zeros(20_000))[1]
    torch.testing.assert_close(torch.view_as_real(noise).T.cov(), torch.eye(2) / 2, atol=0.02, rtol=0)


def test_an_operator_that_is_not_built_is_named():
    model = Lambda(lambda self, x: torch.complex(self.weight, x).acos().real.sum(), weight=torch.ones(3))
    with pytest.raises(UnsupportedModelError, match=r"acos.* is not built for complex numbers"):
        ORTTrainer(model, optim_config=optim.SGDConfig()).train_step(torch.ones(3))


@pytest.mark.slow
def test_a_bundle_holds_complex_weights(tmp_path):
    model = Spectral()
    trainer = ORTTrainer(model, optim_config=torch.optim.AdamW(model.parameters()), loss_fn=distance)
    first, second, _ = spectra()
    trainer.train_step(*first)
    trainer.export_training_bundle(tmp_path / "bundle")
    saved = copy.deepcopy(model.state_dict())
    trainer.train_step(*second)
    trainer.load_checkpoint(tmp_path / "bundle")
    assert_identical(model.state_dict(), saved)
