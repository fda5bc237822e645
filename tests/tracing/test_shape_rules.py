"""Our rules for shapes, held against PyTorch on its own samples of each operator, and on other sizes of those."""

import itertools

import pytest
import sympy
import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ort_trainer._torch.operators import stock
from ort_trainer._torch.tracing.guards import read_guards
from ort_trainer._torch.tracing.running import tracing
from ort_trainer._torch.tracing.tracer import Tracer
from ort_trainer._torch.tracing.values import Origin

NAMES = (
    *("constant_pad_nd", "index_select", "new_zeros"),
    *("view", "reshape", "expand", "transpose", "t", "permute", "unsqueeze", "squeeze", "select", "narrow", "cat"),
    *("matmul", "addmm", "mean", "sum", "softmax", "add", "where", "masked_fill", "lerp", "flatten", "__getitem__"),
    *(f"nn.functional.{name}" for name in ("linear", "conv1d", "conv2d", "max_pool2d", "layer_norm", "embedding")),
)
ENTRIES = {entry.name: entry for entry in database.op_db if entry.name in NAMES and not entry.variant_test_name}


def other_shapes(shapes):
    """Yields the shapes, and then copies in which all sizes that are equal have changed together."""
    yield shapes
    for old, new in itertools.product(sorted({size for shape in shapes for size in shape}), (1, 2, 6, 9)):
        yield [tuple(new if size == old else size for size in shape) for shape in shapes]


def compare(function, leaves):
    """Returns for how many other shapes the trace holds."""
    examples = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]

    def call(tensors):
        given = dict(zip(map(id, examples), tensors, strict=True))
        return tree_leaves(function([given.get(id(leaf), leaf) for leaf in leaves]))

    tracer = Tracer(lambda: Origin("test", False))
    inputs = [tracer.add_input(x, [axis for axis, size in enumerate(x.shape) if size]) for x in examples]
    with tracing(tracer):
        results = call(inputs)
    guards = read_guards(tracer.recorder.symbols, [x.alias.type for x in inputs], [])
    count = -1
    for shapes in other_shapes([tuple(x.shape) for x in examples]):
        if (sizes := guards.admit(shapes)) is not None:
            try:
                expected = [(result.dtype, list(result.shape)) for result in call(list(map(torch.ones, shapes)))]
            except (IndexError, RuntimeError) as error:
                if isinstance(error, IndexError) or "out of DATA bounds" in str(error):
                    continue  # a matter of the indices' values, which the graph checks as it runs
                raise
            assert [(result.dtype, [size_for(size, sizes) for size in result.shape]) for result in results] == expected
            count += 1
    return count


def size_for(size, sizes):
    expression = sympy.sympify(size if isinstance(size, int) else size.node.expr)
    return int(expression.subs({symbol: sizes[str(symbol)] for symbol in expression.free_symbols}))


@pytest.mark.parametrize("name", NAMES)
def test_a_trace_has_pytorchs_shapes_wherever_its_guards_hold(name):
    entry = ENTRIES[name]
    samples = list(itertools.islice(entry.sample_inputs("cpu", torch.float32), 400))
    count = 0
    for sample in samples[:: 1 + len(samples) // 16]:
        leaves, nesting = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        if "max_norm" in sample.kwargs or any(
            isinstance(leaf, Tensor) and leaf.dtype == torch.bool for leaf in leaves if name == "__getitem__"
        ):
            continue

        def function(leaves, nesting=nesting):
            args, kwargs = tree_unflatten(leaves, nesting)
            return entry.op(*args, **kwargs)

        count += compare(function, leaves)
    assert count > 0


def test_slices_of_every_kind():
    bounds = (None, -7, -2, 0, 2, 7)
    for start, end, step in itertools.product(bounds, bounds, (1, 3)):
        assert compare(lambda leaves, part=slice(start, end, step): leaves[0][part], [torch.ones(5)]) > 0


@pytest.mark.parametrize(
    ("names", "is_translated"), [(stock.KNOWN_TRANSLATED, True), (stock.KNOWN_UNTRANSLATED, False)]
)
def test_what_is_known_of_the_stock_translations_is_true(names, is_translated):
    for name in names:
        packet, overload = name.split(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload)
        assert (stock._translation(operator, False) is not None) == is_translated, name
