"""The kernels of convolution and pooling against the runtime's operators, on random and awkward shapes."""

import numpy as np
import pytest

from tests.native.graphs import assert_agrees, assert_trains_alike, build, normal, run
from tests.native.test_kernels import node


def window(random, rank, *, pooling=False):
    kernel, strides, dilations = (random.integers(1, most + 1, rank).tolist() for most in (4, 3, 2))
    pads = [int(random.integers(size if pooling else 4)) for size in kernel * 2]
    sizes = [
        (size - 1) * gap + int(random.integers(1, [40, 14, 6][rank - 1]))
        for size, gap in zip(kernel, dilations, strict=True)
    ]
    return sizes, {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def check_convolution(batch, groups, inputs, outputs, sizes, attributes):
    def forward(op, x, weight, bias):
        return op.Conv(op.Relu(x), weight, bias, group=groups, **attributes)

    weight = normal(groups * outputs, inputs, *attributes["kernel_shape"])
    kernels = assert_trains_alike(forward, [normal(batch, groups * inputs, *sizes), weight, normal(groups * outputs)])
    assert {"Conv", "ConvInputGrad", "ConvWeightGrad"} <= set(kernels)


@pytest.mark.parametrize("seed", range(36))
def test_random_convolutions(seed):
    random = np.random.default_rng(seed)
    batch, groups, inputs, outputs = (int(random.choice(c)) for c in ([1, 3], [1, 1, 3], [1, 5, 17], [1, 8, 21]))
    check_convolution(batch, groups, inputs, outputs, *window(random, 1 + seed % 3))


@pytest.mark.parametrize("seed", range(15))
def test_depthwise_convolutions(seed):
    sizes, attributes = window(np.random.default_rng(seed), 1 + seed % 3)
    check_convolution([1, 2, 40][seed // 5], [1, 35][seed % 2], 1, 1, sizes, attributes)


@pytest.mark.parametrize("seed", range(9))
def test_transposed_convolutions(seed):
    sizes, attributes = window(np.random.default_rng(seed), 1 + seed % 3, pooling=True)
    extra, groups = [seed % stride for stride in attributes["strides"]], 1 + seed % 2

    def forward(op, *inputs):
        return op.Relu(op.ConvTranspose(*inputs, group=groups, output_padding=extra, **attributes))

    arrays = [normal(2, 6, *sizes), normal(6, 1 + seed, *attributes["kernel_shape"]), normal(groups * (1 + seed))]
    assert "ConvInputGrad" in assert_trains_alike(forward, arrays)


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "sizes", "kernel", "stride", "pad"),
    [
        (1, 1, 8, [1, 1], 1, 1, 0),
        (9, 70, 70, [5, 5], 3, 1, 1),
        (2, 140, 16, [9, 9], 1, 2, 0),
        (2, 8, 8, [45, 37], 3, 1, 1),
        (1, 8, 8, [1300], 3, 2, 700),
        (2, 3, 8, [64, 64], 32, 32, 0),
        (1, 600, 150, [4, 5], 1, 1, 0),
        (1, 80, 150, [9, 7], 3, 2, 1),
        (3, 20, 40, [25, 23], 1, 1, 0),
        (1, 1, 70, [40, 40], 33, 1, 2),
    ],
)
def test_convolutions_of_many_blocks(batch, inputs, outputs, sizes, kernel, stride, pad):
    rank = len(sizes)
    attributes = {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
    check_convolution(batch, 1, inputs, outputs, sizes, attributes)


def test_a_convolution_of_an_empty_batch_has_a_zero_gradient():
    emit = node("ConvWeightGrad", [8, 4, 3], group=1, kernel_shape=[3])
    assert assert_agrees(*build(emit, [normal(0, 8, 3), normal(0, 4, 5)]))


@pytest.mark.parametrize("size", [2, 3, 6, 7])
def test_average_pooling_whose_last_window_overhangs(size):
    def forward(op, x):
        return op.AveragePool(x, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)

    assert "AveragePoolGrad" in assert_trains_alike(forward, [normal(2, 3, size + 1, size)])


@pytest.mark.parametrize("seed", range(15))
def test_max_pooling_with_ties(seed):
    random = np.random.default_rng(seed)
    sizes, attributes = window(random, 1 + seed % 3, pooling=True)

    def forward(op, x):
        return op.MaxPool(op.Relu(x) if seed % 2 else x, **attributes)

    assert "MaxPoolGrad" in assert_trains_alike(forward, [normal(2, 1 + seed, *sizes).round()])


@pytest.mark.parametrize("seed", range(12))
def test_average_pooling(seed):
    sizes, attributes = window(np.random.default_rng(seed), 1 + seed % 3, pooling=True)
    attributes |= {"dilations": [1] * len(sizes), "count_include_pad": seed % 2}
    kernels = assert_trains_alike(lambda op, x: op.AveragePool(x, **attributes), [normal(2, 1 + 3 * seed, *sizes)])
    assert {"AveragePool", "AveragePoolGrad"} <= set(kernels)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_wide_windows_along_planes(op_type):
    def forward(op, x):
        return op.node(op_type, [x], {"kernel_shape": [3, 37], "strides": [2, 20], "pads": [1, 5, 0, 9]})[0]

    assert f"{op_type}Grad" in assert_trains_alike(forward, [normal(2, 9, 8, 90).round()])


@pytest.mark.parametrize("size", [4, 20])
def test_a_window_far_larger_than_the_image_costs_nothing(size):
    """Spreading over the whole window would take terabytes."""

    def forward(op, x):
        return op.AveragePool(x, kernel_shape=[2**20] * 2, strides=[2**20] * 2, ceil_mode=1, count_include_pad=1)

    assert "AveragePoolGrad" in assert_trains_alike(forward, [normal(2, 5, size, size)])


@pytest.mark.parametrize(
    ("groups", "sizes", "kernel", "stride", "gap"),
    [
        (300, [6, 9], 7, 1, 1),
        (24, [21, 20], 5, 2, 1),
        (20, [700], 4, 3, 40),
        (16, [9, 9], 3, 1, 6),
        (17, [3, 28], 5, 1, 1),
        (9, [26], 9, 1, 1),
    ],
)
def test_depthwise_convolutions_of_many_blocks(groups, sizes, kernel, stride, gap):
    settings = {"kernel_shape": kernel, "strides": stride, "dilations": gap}
    attributes = {name: [size] * len(sizes) for name, size in settings.items()}
    check_convolution(2, groups, 1, 1, sizes, attributes | {"pads": [kernel // 2 * gap] * 2 * len(sizes)})


@pytest.mark.parametrize("is_standardized", [False, True])
@pytest.mark.parametrize(
    ("batch", "groups", "inputs", "outputs", "sizes", "pads"),
    [
        (3, 1, 16, 16, [35, 38], [1, 1, 1, 1]),
        (2, 1, 150, 90, [7, 7], [1, 1, 1, 1]),
        (1, 1, 140, 270, [38, 37], [0, 1, 2, 0]),
        (4, 2, 24, 40, [13, 22], [3, 0, 0, 3]),
        (2, 8, 4, 4, [20, 20], [1, 1, 1, 1]),
    ],
)
def test_winograd(batch, groups, inputs, outputs, sizes, pads, is_standardized):
    def forward(op, x, weight, scale):
        y = op.Conv(x, weight, group=groups, pads=pads)
        return op.InstanceNormalization(y, scale, scale) if is_standardized else y

    weight = normal(groups * outputs, inputs, 3, 3)
    assert_trains_alike(forward, [normal(batch, groups * inputs, *sizes), weight, normal(groups * outputs)])


def test_a_patch_of_zeros_gives_exactly_zero():
    """Otherwise a ReLU behind it would pass gradients that it stops in PyTorch."""
    x = normal(2, 32, 32, 32)
    x[:, :, 10:] = 0
    (y,), _ = run(*build(lambda op, *inputs: [op.Conv(*inputs)], [x, normal(32, 32, 3, 3)]), native=True)
    assert y[:, :, :10].all()
    assert not y[:, :, 10:].any()
