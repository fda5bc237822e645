"""Fourier transforms, special functions and factorizations stay on the GPU."""

import torch
from torch import fft, linalg

from ort_trainer._compile.lowering.cuda_kernels import computing_from_data, nodes_without_kernel
from tests.cuda.helpers import STRICT, unchecked
from tests.support import Lambda, assert_follows_pytorch


def forward(self, x):
    y = x @ self.weight
    spectrum = fft.rfft(y, dim=0).abs().mean() + fft.irfft(fft.rfft(y, 400) * self.filter).square().mean()
    square = y.T @ y + torch.eye(4)
    factored = linalg.solve(square, x[0]).sum() * square.det().log() + linalg.qr(y)[1].sum() + linalg.svdvals(y).sum()
    return spectrum + factored + y.exp().lgamma().mean() + y.cumprod(1).mean() + y.median(0).values.sum()


@STRICT
def test_they_have_kernels_and_follow_pytorch(stand_in):
    model = Lambda(forward, weight=torch.randn(4, 4) / 2, filter=torch.randn(201, dtype=torch.cfloat))
    batches = [(torch.randn(rows, 4),) for rows in (6, 9)]
    assert_follows_pytorch(model, batches, options=unchecked(stand_in.device), tolerance=1e-4)
    assert all(computing_from_data(graph, nodes_without_kernel(graph)) == [] for graph in stand_in.models)
