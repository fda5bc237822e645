"""The kernels for `grid_sample` and `cdist`, against standard operators and PyTorch."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

from ort_trainer._graph import DOMAIN
from ort_trainer._native.table import Interpolation, Padding
from tests.forwards.ways_in import each_way
from tests.native.graphs import assert_trains_alike, build, normal, run
from tests.support import Lambda

MODES = {Interpolation.NEAREST: "nearest", Interpolation.LINEAR: "bilinear", Interpolation.CUBIC: "bicubic"}


def sampled(image, grid, grad, mode, padding, aligns):
    """Returns the kernels' result and gradients."""

    def emit(op, image, grid, grad):
        settings = {"mode": int(mode), "padding": int(padding), "aligns_corners": aligns}
        return [
            op.high_level("PixelSample", image, grid, like=grad, **settings),
            op.high_level("PixelSampleImageGrad", grad, image, grid, like=image, **settings),
            op.high_level("PixelSampleGridGrad", grad, image, grid, like=grid, **settings),
        ]

    return run(*build(emit, [image, grid, grad]), native=True, threads=3)[0]


@pytest.mark.parametrize(
    ("shape", "places"),
    [((2, 5, 9, 8), (19, 17)), ((1, 2, 1, 3), (2, 9)), ((2, 2, 3, 4, 5), (7, 5, 6)), ((0, 2, 3, 3), (2, 2))],
)
def test_samples_between_on_and_beyond_the_pixels(shape, places):
    image, grad = normal(*shape), normal(*shape[:2], *places)
    grid = 1.5 * normal(shape[0], *places, len(places))
    grid[:, ::2] = np.round(grid[:, ::2] * 8) / 8
    modes = list(Interpolation)[: 3 if len(places) == 2 else 2]
    for mode, padding, aligns in itertools.product(modes, Padding, (0, 1)):
        leaves = [torch.tensor(array, requires_grad=True) for array in (image, grid)]
        y = F.grid_sample(*leaves, MODES[mode], padding.name.lower(), bool(aligns))
        expected = [y, *torch.autograd.grad(y, leaves, torch.tensor(grad))]
        for actual, wanted in zip(sampled(image, grid, grad, mode, padding, aligns), expected, strict=True):
            message = f"{mode.name} {padding.name} {aligns}"
            np.testing.assert_allclose(actual, wanted.detach(), rtol=1e-5, atol=1e-4, err_msg=message)


@pytest.mark.parametrize("mode", Interpolation)
def test_points_and_pixels_that_are_not_finite(mode):
    grid = np.float32([[[[np.nan, 0], [5, 0], [-1e30, 3e38], [np.inf, -np.inf]]]])
    grad = normal(1, 1, 1, 4)
    y, *_ = sampled(np.full((1, 1, 3, 3), np.inf, np.float32), grid, grad, mode, Padding.ZEROS, 0)
    np.testing.assert_array_equal(y.ravel(), [np.nan, 0, 0, 0])
    for padding in Padding.BORDER, Padding.REFLECTION:
        y, *_ = sampled(np.ones((1, 1, 3, 3), np.float32), grid, grad, mode, padding, 0)
        np.testing.assert_allclose(y.ravel()[:2], [np.nan, 1], rtol=1e-6)


def test_sampling_gets_the_kernels():
    def forward(op, image, grid):
        settings = {"mode": "linear", "padding_mode": "border", "align_corners": 1}
        (y,) = op.node("GridSample", [image, grid], settings, domain=DOMAIN)
        return op.typed_as(y, ir.val("", image.dtype, [2, 3, 6, 7]))

    kernels = assert_trains_alike(forward, [normal(2, 3, 4, 5), normal(2, 6, 7, 2)])
    assert {"PixelSample", "PixelSampleImageGrad", "PixelSampleGridGrad"} <= set(kernels)


@pytest.mark.parametrize(
    ("first", "second", "axis", "is_fused"),
    [
        ((261, 1, 3), (1, 35, 3), -1, True),
        ((18, 259), (5, 1, 259), 2, True),
        ((2, 1, 7, 1, 5), (3, 1, 9, 5), -1, True),
        ((4, 1, 3), (1, 5, 3), 1, False),
        ((4, 5, 3), (1, 5, 3), -1, False),
        ((4, 1, 1), (1, 5, 3), -1, False),
    ],
)
def test_distances_of_all_pairs(first, second, axis, is_fused):
    def forward(op, a, b):
        return op.ReduceL2(op.Sub(a, b), [axis], keepdims=len(second) % 2)

    assert ("DistancesGrad" in assert_trains_alike(forward, [normal(*first), normal(*second)])) == is_fused


@each_way
def test_cdist_keeps_zeros_and_small_distances_far_from_the_origin(train):
    def forward(model, x):
        x = x + model.shift
        pairs = (x, x), (x, model.centres), (x[0], x)
        return sum(torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").sin().mean() for a, b in pairs)

    model = Lambda(forward, shift=torch.zeros(5), centres=torch.randn(3, 5) + 100)
    train(model, [(torch.randn(*sizes, 5) + 100,) for sizes in ((2, 30), (3, 4))], tolerance=1e-4)
