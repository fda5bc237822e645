"""Factorizations, on other sizes than a build has seen."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import distributions, linalg, nn

from ort_trainer import ORTTrainer, UnsupportedModelError, optim
from tests.module.twins import assert_same_as_pytorch, sgd, update
from tests.support import Lambda, assert_follows_pytorch
from tests.sweeps import assert_later_batches_agree


def flat(*tensors):
    return torch.cat([x.flatten() for x in tensors])


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)


def tall(a):
    return torch.cat([a, a.tanh()], -2)


FUNCTIONS = {
    "solve": lambda a: flat(linalg.solve(a, a[0].tanh()), linalg.solve(a, a[0, 0]), a.inverse()),
    "triangular": lambda a: linalg.solve_triangular(positive(a), tall(a), upper=True, left=False),
    "determinants": lambda a: flat(*linalg.slogdet(a), a.det(), a[:, :2, :2].det(), a[:, :3, :3].det()),
    "lu": lambda a: flat(*linalg.lu(tall(a)), linalg.lu_solve(*linalg.lu_factor(a), a.tanh(), adjoint=True)),
    "cholesky": lambda a: flat(factor := linalg.cholesky(positive(a)), torch.cholesky_solve(a, factor)),
    "qr": lambda a: flat(*linalg.qr(tall(a))),
    "values": lambda a: flat(linalg.svdvals(tall(a)), linalg.eigh(a)[0], linalg.svdvals(a - a.detach())),
    "pinv": lambda a: linalg.pinv(tall(a)[..., :2] @ a[:, :2], rtol=1e-9),
    "exponential": lambda a: flat(a.matrix_exp(), (a.detach() - 30 * torch.eye(a.shape[-1])).matrix_exp() * 1e13),
}


def test_other_sizes():
    first, *later = (torch.randn(count, size, size).double() for count, size in ((2, 4), (3, 9), (2, 6)))
    assert_later_batches_agree(FUNCTIONS, first, later, rtol=1e-7, atol=1e-9, gradient_atol=1e-4)


def test_bad_matrices_give_no_plausible_numbers():
    def forward(self, a):
        a = a * self.one
        return a.sum(), a.inverse(), *linalg.cholesky_ex(a), a.det(), a.logdet(), (a * 1e7).matrix_exp()

    trainer = ORTTrainer(Lambda(forward, one=torch.ones(())), optim_config=optim.SGDConfig())
    trainer.eval_step(torch.eye(4).expand(2, 4, 4) * 1e-7)
    bad = torch.stack([torch.ones(4, 4), torch.tensor([1.0, 2.0, -3.0, 4.0]).diag()])
    _, inverse, factor, info, determinant, logarithm, exponential = trainer.eval_step(bad)
    assert not any(x.isfinite().all() for x in (inverse[0], *factor, *exponential))
    expected = linalg.cholesky_ex(bad).info, bad.det(), bad.logdet()
    torch.testing.assert_close((info, determinant, logarithm), expected, equal_nan=True)


class GaussianProcess(nn.Module):
    """Its matrices have a row for each sample."""

    def __init__(self):
        super().__init__()
        self.features = nn.Linear(3, 2)

    def forward(self, x, y):
        kernel = (-torch.cdist(self.features(x), self.features(x)).square()).exp() + torch.eye(x.shape[0])
        return -distributions.MultivariateNormal(torch.zeros_like(y), kernel).log_prob(y), kernel.inverse() @ y


def samples():
    return [(torch.randn(count, 3), torch.randn(count)) for count in (5, 12, 3)]


def test_a_gaussian_process_trains_and_exports(tmp_path):
    model = GaussianProcess()
    trainer = assert_follows_pytorch(model, samples())
    trainer.export_for_inference(tmp_path / "model.onnx", opset=12)
    x, y = torch.randn(7, 3), torch.randn(7)
    (result,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy(), "y": y.numpy()})
    np.testing.assert_allclose(result, model(x, y)[1].detach(), atol=1e-5)


def test_in_an_own_loop():
    def script(wrap):
        model = GaussianProcess()
        wrapped, optimizer = wrap(model), sgd(model)
        return model, [update(optimizer, wrapped(*batch)[0]) for batch in samples()]

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.parametrize(
    ("function", "size", "reason"),
    [(lambda a: linalg.svd(a).U, 3, "vectors_of_svd_or_eigh"), (linalg.svdvals, 200, "up to 128 rows")],
)
def test_refusals(function, size, reason):
    model = Lambda(lambda self, a: function(a * self.one).sum(), one=torch.ones(()))
    with pytest.raises(UnsupportedModelError, match=reason):
        ORTTrainer(model, optim_config=optim.SGDConfig()).train_step(torch.randn(size, size))
