"""The rewrites for a GPU against PyTorch, at the edges that they exist for."""

import math

import pytest
import torch
import torch.nn.functional as F

from ort_trainer._compile.lowering import lower
from ort_trainer._compile.lowering.cuda.determinism import fix_order
from ort_trainer._compile.lowering.cuda_kernels import computing_from_data, nodes_without_kernel
from ort_trainer._graph.target import Target
from tests.cuda.helpers import parsed


@pytest.fixture
def run(run_graph):
    def lower_and_run(model, *feeds):
        lower(model, Target(cuda=True))
        outputs = run_graph(model, feeds)
        assert computing_from_data(model, nodes_without_kernel(model)) == []
        return [torch.from_numpy(array) for array in outputs]

    return lower_and_run


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize(
    ("operator", "reference"),
    [
        ("ReduceSum", torch.sum),
        ("ReduceMean", torch.mean),
        ("ReduceL1", lambda x, axis: x.norm(1, axis)),
        ("ReduceL2", lambda x, axis: x.norm(2, axis)),
        ("ReduceProd", torch.prod),
        ("ReduceLogSumExp", torch.logsumexp),
    ],
)
def test_a_reduction_over_rows_that_may_be_none(operator, reference, rows, run):
    model = parsed(f"(float[N,2] x) => (float[2] y) <int64[1] axes = {{0}}> {{ y = {operator}<keepdims=0>(x, axes) }}")
    x = torch.randn(rows, 2)
    torch.testing.assert_close(run(model, x)[0], reference(x, 0), equal_nan=True)


@pytest.mark.parametrize(("operator", "reference"), [("ReduceMax", torch.any), ("ReduceMin", torch.all)])
def test_any_and_all_of_nothing(operator, reference, run):
    model, x = parsed(f"(bool[N] x) => (bool y) {{ y = {operator}<keepdims=0>(x) }}"), torch.ones(0, dtype=torch.bool)
    assert torch.equal(run(model, x)[0], reference(x))


@pytest.mark.parametrize("fill", [-100, 2**63 - 1, -(2**63)])
def test_padding_keeps_every_bit_of_an_int64(fill, run):
    constants = f"<int64[2] pads = {{2, -1}}, int64 fill = {{{fill}}}>"
    model = parsed(f"(int64[N] x) => (int64[M] y) {constants} {{ y = Pad(x, pads, fill) }}")
    x = torch.tensor([2**63 - 1, -(2**63), 2**53 + 1, -(2**32) - 1, -1, 0, 7])
    assert run(model, x)[0].tolist() == [fill, fill, *x[:-1].tolist()]


@pytest.mark.parametrize("samples", [0, 1, 3])
def test_max_pooling_of_any_number_of_samples(samples, run):
    results = "(float[N,1,2] y, int64[N,1,2] places)"
    model = parsed(f"(float[N,1,4] x) => {results} {{ y, places = MaxPool<kernel_shape=[2], strides=[2]>(x) }}")
    x = -torch.rand(samples, 1, 4)
    y, places = run(model, x)
    assert torch.equal(y, F.max_pool1d(x, 2))
    assert torch.equal(x.flatten()[places], y)


@pytest.mark.parametrize("ceil", [0, 1])
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("values", [(0.0, 1.0), (-math.inf, -1e9, -1e9, 1e9), (-math.inf,)], ids=str)
def test_max_pooling_picks_pytorchs_winner_among_ties_and_masks(values, dilation, ceil, run):
    window = f"kernel_shape=[3,2], strides=[2,3], pads=[1,1,1,1], dilations=[{dilation},{dilation}], ceil_mode={ceil}"
    results = "(float[N,3,P,Q] y, int64[N,3,P,Q] places)"
    model = parsed(f"(float[N,3,H,W] x) => {results} {{ y, places = MaxPool<{window}>(x) }}")
    x = torch.tensor(values)[torch.randint(len(values), (2, 3, 8, 9))]
    expected, winners = F.max_pool2d(x, (3, 2), (2, 3), 1, dilation, bool(ceil), return_indices=True)
    y, places = run(model, x)
    assert torch.equal(y, expected)
    assert torch.equal(places, winners + torch.arange(6).view(2, 3, 1, 1) * 8 * 9)


def scatter(reduction="add", dtype="float"):
    inputs = f"({dtype}[P] base, int64[N] places, {dtype}[N] terms)"
    return parsed(f'{inputs} => ({dtype}[P] y) {{ y = ScatterElements<reduction="{reduction}">(base, places, terms) }}')


def ordered_scatter():
    model = scatter()
    assert fix_order(model) == []
    return model


def test_a_deterministic_sum_is_the_same_in_any_order_and_as_exact_as_float32(run):
    base, places = torch.zeros(4), torch.randint(4, (2000,))
    terms = torch.randn(2000) * torch.tensor([1e-30, 1e-3, 1, 1e30])[places]
    order = torch.randperm(2000)
    (plain,), (plain_shuffled,) = run(scatter(), base, places, terms), run(scatter(), base, places[order], terms[order])
    assert not torch.equal(plain, plain_shuffled)
    (sums,) = run(ordered_scatter(), base, places, terms)
    assert torch.equal(sums, run(ordered_scatter(), base, places[order], terms[order])[0])
    exact = base.double().index_add(0, places, terms.double())
    torch.testing.assert_close(sums, exact.float(), rtol=1e-6, atol=0)


def test_a_deterministic_sum_keeps_zeros_and_does_not_hide_an_overflow(run):
    base, places = torch.arange(5.0), torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
    terms = torch.tensor([0, 0, math.inf, 1, math.nan, 1, math.inf, -math.inf])
    expected = base.index_add(0, places, terms)
    torch.testing.assert_close(run(ordered_scatter(), base, places, terms)[0], expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(("reduction", "dtype"), [("mul", "float"), ("add", "double")])
def test_a_scatter_that_cannot_be_ordered_is_named(reduction, dtype):
    model = scatter(reduction, dtype)
    assert fix_order(model) == list(model.graph)
