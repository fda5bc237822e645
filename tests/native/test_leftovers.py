"""The kernels that replace standard operators, against NumPy and against those operators."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.native.graphs import assert_agrees, assert_trains_alike, build, normal, run
from tests.support import Lambda, assert_follows_pytorch

EDGES = np.float32([np.nan, np.inf, -np.inf, 0, 1e-30, -1e-30, -103, -88, 88.7, 89, 3e38, -3e38])


def test_functions_are_accurate_over_their_whole_range():
    x = np.concatenate([EDGES, np.linspace(-110, 90, 9001, dtype=np.float32), normal(3000), normal(3001) / 1e3])
    exact = torch.from_numpy(x).double()
    references = {
        "Exp": exact.exp(),
        "Softplus": nn.functional.softplus(exact, threshold=50),
        "Elu": nn.functional.elu(exact),
        "Selu": nn.functional.selu(exact),
        "Mish": nn.functional.mish(exact),
        "Sigmoid": exact.sigmoid(),
        "HardSwish": nn.functional.hardswish(exact),
    }
    results, kernels = run(*build(lambda op, x: [op.node(name, [x])[0] for name in references], [x]), native=True)
    assert kernels == ["Formula"] * len(references)
    for (name, wanted), actual in zip(references.items(), results, strict=True):
        floor = {"HardSwish": 3e-7, "Mish": 1e-42, "Sigmoid": 1e-38}.get(name, 2e-45)
        np.testing.assert_allclose(actual, wanted.float(), rtol=5e-7, atol=floor, err_msg=name)


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (), ()],
        [(0, 3), (3,), (1, 1)],
        [(70001,), (1,), (70001,)],
        [(37, 1, 3), (1, 301, 1), (301, 3)],
        [(2, 1, 5, 1, 700), (3, 1, 4, 1), (2, 3, 1, 1, 700)],
    ],
)
def test_a_chain_broadcasts_its_tensors_and_masks(shapes):
    def emit(op, a, b, mask):
        is_kept = op.Or(op.And(mask, op.Greater(a, b)), op.Not(op.LessOrEqual(b, 1.0)))
        return [op.Where(is_kept, op.Clip(op.Div(a, b), -2.0, 2.0), op.Mul(op.Sign(b), op.Pow(op.Sub(a, b), 2)))]

    a, b, c = (np.asarray(normal(*shape) + index / 4, np.float32) for index, shape in enumerate(shapes))
    assert "Formula" in assert_agrees(*build(emit, [a, b, np.asarray(c > 0)]))


def test_long_chains_are_cut_and_values_with_other_readers_stay():
    def emit(op, *inputs):
        y = shared = op.Exp(inputs[0])
        for index, x in enumerate(inputs * 3):
            y = op.HardSigmoid(op.Add(op.Mul(y, x), float(index)), alpha=0.01 * index)
        return [y, op.Tanh(shared), op.Sqrt(op.Abs(shared))]

    kernels = assert_agrees(*build(emit, [normal(5, 7) + index for index in range(9)]))
    assert 4 <= kernels.count("Formula") <= 9


@pytest.mark.parametrize("shape", [(2, 3, 9, 70), (130, 1, 17, 9), (2, 0, 3, 4), (1, 1, 300, 270), (3, 2, 20000, 1)])
def test_every_permutation(shape):
    x = normal(*shape)
    orders = list(itertools.permutations(range(4)))[1:]
    results, kernels = run(*build(lambda op, x: [op.transpose(x, order) for order in orders], [x]), native=True)
    assert kernels == ["Permute"] * len(orders)
    for order, result in zip(orders, results, strict=True):
        np.testing.assert_array_equal(result, x.transpose(order), strict=True)


def test_rearranging_picking_and_softmax_on_inner_axes():
    def emit(op, x, picks):
        shuffles = [op.DepthToSpace(x, blocksize=2, mode=mode) for mode in ("CRD", "DCR")]
        softmaxes = [op.node(name, [x], {"axis": axis})[0] for name in ("Softmax", "LogSoftmax") for axis in (0, -3)]
        return [*shuffles, *softmaxes, op.Gather(x, picks, axis=-1)]

    kernels = assert_agrees(*build(emit, [30 * normal(3, 12, 19, 23), np.array([0, -1, 5, 5, -23])]))
    assert set(kernels) == {"Permute", "AxisSoftmax", "Resample"}


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction):
    shape, part = (40, 30, 50), (39, 30, 7)
    places = [np.random.default_rng(axis).integers(-shape[axis], shape[axis], part) for axis in range(3)]

    def emit(op, data, updates, *indices):
        return [op.ScatterElements(data, indices[axis], updates, axis=axis, reduction=reduction) for axis in range(3)]

    assert assert_agrees(*build(emit, [normal(*shape), normal(*part), *places])) == ["Scatter"] * 3


def test_places_in_a_vector():
    def emit(op, data, places, updates):
        return [op.GatherND(data, places), op.ScatterND(data, places, updates)]

    assert assert_agrees(*build(emit, [normal(9), np.array([[4], [-1], [0]]), normal(3)])) == ["Resample", "Scatter"]


@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(mode, transform):
    def forward(op, x):
        attributes = {"mode": mode, "coordinate_transformation_mode": transform}
        x = op.Resize(x, None, op.constant([1, 1, 2.5, 0.7], ir.DataType.FLOAT), **attributes)
        return op.Resize(op.Resize(x, None, None, [2, 5, 1, 31], **attributes), None, None, [2, 5, 3, 31], **attributes)

    assert "ResampleGrad" in assert_trains_alike(forward, [normal(2, 5, 6, 13)])


def test_layers_train_as_in_pytorch():
    def forward(model, x, ids):
        y = model.images(x).flatten(2) + model.sequences(x.flatten(2))[..., :96]
        bags = sum(bag(ids) for bag in model.bags)
        return nn.functional.huber_loss(y.log_softmax(1), bags.unsqueeze(2).expand_as(y))

    images = [nn.Conv2d(2, 16, 1), nn.PReLU(16), nn.PixelShuffle(2), nn.GLU(1), nn.Softshrink(0.1), nn.CELU(0.5)]
    model = Lambda(
        forward,
        images=nn.Sequential(*images, nn.Upsample((8, 12), mode="bicubic"), nn.Hardswish()),
        sequences=nn.Sequential(nn.Conv1d(2, 2, 1), nn.Upsample(scale_factor=9, mode="linear"), nn.Mish()),
        bags=nn.ModuleList(nn.EmbeddingBag(5, 2, mode=mode, padding_idx=0) for mode in ("sum", "mean", "max")),
    )
    batches = [(torch.randn(rows, 2, 3, width), torch.randint(5, (rows, 2))) for rows, width in ((3, 4), (6, 5))]
    assert_follows_pytorch(model, batches)
    free = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=2, mode="bicubic"))
    assert_follows_pytorch(free, [(x, torch.zeros(())) for x, _ in batches], lambda y, _: y.sin().mean())


def test_adaptive_pools_of_any_size():
    def forward(model, x):
        x = x * model.scale
        pooled = [nn.functional.adaptive_avg_pool2d(x, size) for size in ((None, 300), (260, 1), (2, 3))]
        pooled += [nn.functional.adaptive_max_pool2d(x, size) for size in (1, (7, 3))]
        return sum(y.sin().mean() for y in pooled)

    batches = [(torch.randn(2, 3, *size),) for size in ((5, 1000), (521, 7), (260, 599))]
    assert_follows_pytorch(Lambda(forward, scale=torch.randn(3, 1, 1)), batches)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_of_whole_rows(reduction):
    places = np.repeat(np.array([[2], [0], [2], [-1], [1]]), 19, axis=1)
    places[4, -1] = 0

    def emit(op, data, indices, updates):
        return [op.ScatterElements(data, indices, updates, reduction=reduction)]

    assert assert_agrees(*build(emit, [normal(3, 21), places, normal(5, 19)])) == ["Scatter"]


def test_expanding_the_last_axes():
    x = normal(5, 37, 1, 1)
    shapes = [(5, 37, 7, 7), (1, 1, 1, 3), (5, 37, 1, 1001), (5, 37, 0, 2), (2, 5, 37, 1, 2)]
    results, kernels = run(*build(lambda op, x: [op.Expand(x, shape) for shape in shapes], [x]), native=True)
    assert kernels == ["Repeat"] * 4
    for shape, result in zip(shapes, results, strict=True):
        np.testing.assert_array_equal(result, x * np.ones(shape, np.float32), strict=True)


def test_the_first_of_tied_rows_wins_a_bag():
    def forward(model, ids, offsets):
        table = model.table + (model.table.round() - model.table).detach()
        bags = [nn.functional.embedding_bag(ids, table, offsets, mode="max", padding_idx=pad) for pad in (None, 1)]
        return sum((y + 0.5).sin().sum() for y in bags)

    offsets = [0, 0, 3, 3, 20, 29], [0, 1, 7], [0, 0]
    batches = [(torch.randint(6, (count,)), torch.tensor(at)) for count, at in zip((30, 7, 0), offsets, strict=True)]
    assert_follows_pytorch(Lambda(forward, table=torch.randn(6, 9)), batches)


def test_fractional_pools_with_ties():
    def forward(model, x, samples):
        x = x.round() + (model.shift - model.shift.detach())
        flat = nn.functional.fractional_max_pool2d(x[:, :, 0], (3, 2), (4, 5), None, True, samples[..., :2])
        deep = nn.functional.fractional_max_pool3d(x, 2, (2, 3, 4), None, True, samples)
        return sum((y + places).sin().mean() for y, places in (flat, deep))

    batches = [(torch.randn(count, 2, 4, 8, 9), torch.rand(count, 2, 3)) for count in (2, 3)]
    assert_follows_pytorch(Lambda(forward, shift=torch.zeros(2, 4, 8, 9)), batches)
