"""Gradient kernels that give their layer's result again."""

import pytest

from tests.native.graphs import assert_trains_alike, normal


@pytest.mark.parametrize(("approximate", "has_bias"), [("none", True), ("tanh", False)])
def test_the_next_layers_gradient_reads_the_remade_result(approximate, has_bias):
    def forward(op, x, scale, bias, wide, narrow, gate):
        normalized = op.LayerNormalization(x, scale, bias if has_bias else None)
        hidden = op.Gelu(op.MatMul(normalized, wide), approximate=approximate)
        return op.Mul(op.Add(op.MatMul(op.Flatten(hidden, axis=2), narrow), op.Flatten(normalized, axis=2)), gate)

    gate = normal(10, 1)
    gate[::3] = 0  # rows without a gradient
    arrays = [normal(2, 5, 19), normal(19), 1 + normal(19), normal(19, 131) / 4, normal(131, 19), gate]
    kernels = assert_trains_alike(forward, arrays)
    assert {"GeluAndGrad", "LayerNormAndGrad"} <= set(kernels)


def test_a_result_that_its_own_gradient_needs_is_kept():
    def forward(op, x, scale):
        normalized = op.LayerNormalization(op.Gelu(x), scale)
        return op.Mul(normalized, normalized)

    assert {"GeluGrad", "LayerNormGrad"} <= set(assert_trains_alike(forward, [normal(3, 7), normal(7)]))
