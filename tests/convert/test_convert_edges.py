"""Conversions between forms that agree on everyday inputs, and differ in a default or at an edge."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.convert.support import assert_same, converted, operators, parse, run

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the installed onnx ends before 29")


@pytest.mark.parametrize("optimize", [False, True])
def test_a_zero_in_a_shape_that_is_computed_stays_a_zero(optimize):
    text = "g (float[a, b] x, int64[3] shape) => (float[c, d, e] y) { y = Reshape<allowzero=1>(x, shape) }"
    model = converted(parse(text, 14), 12)
    for before, after in [((0, 4), (0, 2, 2)), ((3, 0), (0, 3, 7)), ((0, 4), (4, 0, 0)), ((2, 6), (3, -1, 2))]:
        x = np.arange(np.prod(before), dtype=np.float32).reshape(before)
        assert_same(run(model, {"x": x, "shape": np.int64(after)}, optimize=optimize), [x.reshape(after)])


def test_a_reshape_that_keeps_its_free_axes_in_place_gains_no_nodes():
    text = "g (float[n, 4] x, int64[3] shape) => (float[n, 2, 2] y) { y = Reshape<allowzero=1>(x, shape) }"
    assert operators(converted(parse(text, 14), 12)) == {"Reshape"}


def test_the_old_softmax_takes_an_empty_tensor():
    model = converted(parse("g (float[a, b, c] x) => (float[a, b, c] y) { y = Softmax<axis=1>(x) }", 12), 14)
    assert run(model, {"x": np.zeros((2, 3, 0), np.float32)})[0].shape == (2, 3, 0)


@needs_opset_29
@pytest.mark.parametrize("target", [12, 20])
@pytest.mark.parametrize(("attributes", "alpha", "beta"), [("", 0.54, 0.46), (", alpha=0.6, beta=0.3", 0.6, 0.3)])
def test_a_hamming_window_keeps_its_coefficients(attributes, alpha, beta, target):
    text = f"g (int64 size) => (float[n] y) {{ y = HammingWindow<periodic=0{attributes}>(size) }}"
    expected = alpha - beta * np.cos(np.linspace(0, 2 * np.pi, 9, dtype=np.float32))
    assert_same(run(converted(parse(text, 29, ir_version=10), target), {"size": np.array(9)}), [expected])


@needs_opset_29
def test_the_old_hamming_window_goes_up_and_comes_back():
    old, feeds = parse("g (int64 size) => (float[n] y) { y = HammingWindow(size) }", 17), {"size": np.array(9)}
    new = converted(old, 29)
    assert_same(ReferenceEvaluator(new).run(None, feeds), run(old, feeds))
    back = converted(new, 17)
    assert operators(back) == {"HammingWindow"}
    assert_same(run(back, feeds), run(old, feeds))


@needs_opset_29
def test_mean_variance_normalization_keeps_its_epsilon():
    text = "g (float[2, 3] x) => (float[2, 3] y) { y = MeanVarianceNormalization<axes=[1]>(x) }"
    (y,) = run(converted(parse(text, 29, ir_version=10), 20), {"x": np.float32([[1, 1, 1], [0, 1, 2]])})
    np.testing.assert_allclose(y, [[0, 0, 0], [-(1.5**0.5), 0, 1.5**0.5]], atol=1e-6)
