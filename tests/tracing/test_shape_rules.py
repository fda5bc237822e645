"""Our rules for shapes, held against PyTorch on an example and on all other sizes that the guards admit."""

import itertools

import pytest
import sympy
import torch
import torch.nn.functional as F

from ort_trainer._torch.operators import stock
from ort_trainer._torch.tracing.guards import read_guards
from ort_trainer._torch.tracing.running import tracing
from ort_trainer._torch.tracing.tracer import Tracer
from ort_trainer._torch.tracing.values import Origin


def zeros_as_indices(x):
    return (x * 0).long()


# Each function, with the shapes of its example.
CALLS = {
    "view": (lambda x: x.view(x.shape[0] * x.shape[1], -1), [(2, 3, 4)]),
    "view with a free axis": (lambda x: x.view(-1, 2, x.shape[2]), [(2, 3, 4)]),
    "view by another's size": (lambda x, y: x.view(y.shape[0], 2, -1), [(4, 3), (2,)]),
    "view with numbers": (lambda x: x.view(3, 4), [(2, 6)]),
    "flatten": (lambda x: x.flatten(1) + x.flatten().sum(), [(2, 3, 4)]),
    "expand": (lambda x, y: x.expand(5, -1, y.shape[0], y.shape[1]), [(2, 1, 4), (3, 4)]),
    "transpose": (lambda x: x.transpose(0, -1)[0].t(), [(2, 3, 4)]),
    "permute": (lambda x: x.permute(2, 0, -2), [(2, 3, 4)]),
    "unsqueeze": (lambda x: x.unsqueeze(-1).unsqueeze(1), [(2, 3)]),
    "squeeze": (lambda x: x.squeeze(), [(2, 1, 4)]),
    "select": (lambda x: x[2, :, -2], [(3, 4, 5)]),
    "narrow": (lambda x, y: x.narrow(1, 1, y.shape[0]), [(2, 5), (3,)]),
    "cat": (lambda x, y: torch.cat([torch.empty(0), x, y.double()], -2), [(2, 3, 4), (2, 5, 4)]),
    "broadcast": (lambda x, y, z: torch.where(x > 0, y, z.long()), [(2, 1, 4), (3, 1), (1,)]),
    "broadcast of ones": (lambda x, y: x / y, [(1, 3), (1, 3)]),
    "in place": (lambda x, y: x.clone().add_(y), [(1, 3), (1, 3)]),
    "copy": (lambda x, y: x.clone().copy_(y), [(2, 3), (3,)]),
    "linear": (F.linear, [(2, 3, 4), (5, 4), (5,)]),
    "linear of vectors": (F.linear, [(4,), (4,)]),
    "matmul": (torch.matmul, [(2, 1, 3, 4), (5, 4, 3)]),
    "addmm": (torch.addmm, [(4,), (2, 3), (3, 4)]),
    "conv1d": (lambda x, w: F.conv1d(x, w, None, 2, 1, 2), [(2, 3, 8), (4, 3, 3)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, None, (3, 1), (0, 2), groups=2), [(3, 4, 7, 5), (6, 2, 3, 1)]),
    "max pool": (lambda x: F.max_pool2d(x, 3, padding=1, dilation=(1, 2)), [(2, 3, 7, 5)]),
    "layer norm": (lambda x: F.layer_norm(x, (3, 4)), [(2, 3, 4)]),
    "reductions": (lambda x: x.mean((0, -1), True) + x.sum(1, dtype=torch.float64).sum(), [(2, 3, 4)]),
    "any": (lambda x: (x > 0).any(-1, True).any(0), [(2, 3, 4)]),
    "softmax": (lambda x: x.softmax(0, torch.float64), [(2, 3)]),
    "pad": (lambda x: F.pad(x, (1, -3, 0, 2)), [(2, 3, 4)]),
    "factories": (lambda x: torch.ones(x.shape) * x.new_zeros(x.shape[1], dtype=torch.int8), [(2, 3)]),
    "arange": (lambda x: torch.arange(x.shape[0]), [(3,)]),
    "embedding": (lambda table, x: F.embedding(zeros_as_indices(x), table), [(5, 4), (2, 3)]),
    "index_select": (lambda x, y: x.index_select(-2, zeros_as_indices(y)), [(2, 3, 4), (5,)]),
    "indices side by side": (lambda x, y: x[:, zeros_as_indices(y), zeros_as_indices(y[:, :1])], [(2, 3, 4), (5, 7)]),
    "indices apart": (lambda x, y: x[:, zeros_as_indices(y), :, zeros_as_indices(y)], [(2, 3, 4, 7), (5,)]),
}


def other_shapes(shapes):
    """Yields copies in which one size has changed, and copies in which all that are equal have."""
    places = [(index, axis) for index, shape in enumerate(shapes) for axis in range(len(shape))]
    for (index, axis), new in itertools.product(places, (1, 2, 6, 9)):
        old = shapes[index][axis]
        yield [tuple(new if size == old else size for size in shape) for shape in shapes]
        yield [*shapes[:index], (*shapes[index][:axis], new, *shapes[index][axis + 1 :]), *shapes[index + 1 :]]


def count_admitted(function, example):
    """Traces on the example's shapes. Compares the result's type for those and for all others that are admitted."""
    tracer = Tracer(lambda: Origin("test", False))
    inputs = [tracer.add_input(torch.ones(shape), range(len(shape))) for shape in example]
    with tracing(tracer):
        result = function(*inputs)
    guards = read_guards(tracer.recorder.symbols, [x.alias.type for x in inputs], [])
    admitted = [shapes for shapes in (example, *other_shapes(example)) if guards.admit(shapes) is not None]
    for shapes in admitted:
        expected = function(*map(torch.ones, shapes))
        assert [size_for(size, guards.admit(shapes)) for size in result.shape] == list(expected.shape), shapes
        assert result.dtype == expected.dtype
    return len(set(map(tuple, admitted)))


def size_for(size, sizes):
    expression = sympy.sympify(size if isinstance(size, int) else size.node.expr)
    return int(expression.subs({symbol: sizes[str(symbol)] for symbol in expression.free_symbols}))


@pytest.mark.parametrize("name", CALLS)
def test_a_trace_has_pytorchs_shapes_wherever_its_guards_hold(name):
    assert count_admitted(*CALLS[name]) > (name != "view with numbers")


def test_slices_of_every_kind():
    bounds = (None, -7, -2, 0, 2, 7)
    for start, end, step in itertools.product(bounds, bounds, (1, 3)):
        assert count_admitted(lambda x, part=slice(start, end, step): x[part], [(5,)]) > 1


@pytest.mark.parametrize(
    ("names", "is_translated"), [(stock.KNOWN_TRANSLATED, True), (stock.KNOWN_UNTRANSLATED, False)]
)
def test_what_is_known_of_the_stock_translations_is_true(names, is_translated):
    for name in names:
        packet, overload = name.split(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload)
        assert (stock._translation(operator) is not None) == is_translated, name
