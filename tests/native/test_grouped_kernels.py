"""The grouped products against their forms in standard operators."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.native.graphs import assert_trains_alike, normal


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "width", "ends"),
    [
        (0, 3, 2, [0, 0]),
        (1, 1, 1, [1]),
        (5, 7, 3, [0, 0, 0]),
        (20, 16, 17, [0, 7, 7, 8, 18]),
        (130, 520, 290, [101, 103, 130]),
        (700, 40, 9, [600, 700, 700]),
    ],
)
def test_grouped_products(rows, depth, width, ends, is_transposed):
    def forward(op, x, weights, ends):
        like = ir.val("", x.dtype, [rows, width])
        y = op.high_level("GroupedGemm", x, weights, ends, like=like, flip_weights=int(is_transposed))
        return op.Mul(y, op.constant(np.arange(rows)[:, None] % 3 != 1, x.dtype))  # makes rows of the gradient zero

    weights = normal(len(ends), *((width, depth) if is_transposed else (depth, width)))
    kernels = assert_trains_alike(forward, [normal(rows, depth), weights, np.array(ends)])
    assert (kernels.count("GroupedGemm"), kernels.count("GroupedOuter")) == (2, 1)
