"""Finds the values of a whole step that can lie in the memory of its gradients.

That memory is idle until the backward pass writes to it, and by then many activations have had their last reader. The
runtime plans no such thing for memory that it is given. So these values become outputs, which are bound there.
"""

import bisect
import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import FLOAT, is_kernel
from ort_trainer._graph import OPSET, Dim, dataflow, operands, ports, traits
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.tensor_types import schema_at

Product = Sequence[int | str]  # of numbers, and of the names of dimensions that are known before a run


class Lodger(NamedTuple):
    """An activation that the backward pass reads."""

    name: str
    dims: Sequence[Product]
    hosts: int  # it is dead before any of so many gradients is written, counted from the last


class Sharing(NamedTuple):
    hosts: Sequence[str] = ()  # the weights, from the one whose gradient is written last to the first
    lodgers: Sequence[Lodger] = ()  # from the one with the fewest hosts on


def output_partial_sums(graph: ir.Graph) -> None:
    """Makes a PARTIAL output of what an embedding adds its rows to. In the gradient's memory, that is never copied."""
    for name, total in ports.by_name(graph, Role.GRADIENT).items():
        for count, start in enumerate(_partial_sums(total)):
            start.name = Port(Role.PARTIAL, f"{count}/{name}").name
            graph.outputs.append(start)


def _partial_sums(total: ir.Value) -> Iterator[ir.Value]:
    while (node := total.producer()) is not None and is_kernel(node, "GatherGrad") and len(node.inputs) == 4:
        total = operands(node)[3]
        is_private = len(total.uses()) == 1 and (not total.is_graph_output() or ports.has_role(total, Role.PARTIAL))
        if not is_private or (source := total.producer()) is None or source.op_type in traits.VIEWS:
            return
        yield total


def find_lodgers(graph: ir.Graph, knows: Callable[[Sequence[Dim]], bool]) -> Sharing:
    """`knows` tells the dimensions that are known before a run."""
    places = {node: index for index, node in enumerate(graph)}
    writers = {}
    for name, total in ports.by_name(graph, Role.GRADIENT).items():
        if (writer := [total, *_partial_sums(total)][-1].producer()) is not None and total.dtype == FLOAT:
            writers[name] = writer
    if not writers:
        return Sharing()
    hosts = sorted(writers, key=lambda name: -places[writers[name]])
    count_hosts = _host_counter(graph, places, [writers[name] for name in hosts])
    products = _dims_as_products(graph, knows)
    results = dataflow.producers(ports.by_position(graph, Role.OUTPUT).values())
    turn = max(map(places.__getitem__, results), default=0)  # where the forward pass ends
    lodgers = []
    for node in itertools.islice(graph, turn):
        if node.op_type in traits.VIEWS or dataflow.subgraphs_of(node):
            continue
        for value in node.outputs:
            if value.dtype != FLOAT or not value.shape or value.is_graph_output() or not (readers := _readers(value)):
                continue
            dims = [products(dim) for dim in value.shape]
            if not all(reader in places for reader in readers) or max(map(places.__getitem__, readers)) < turn:
                continue
            if None not in dims and (count := min(map(count_hosts, readers))):
                lodgers.append(Lodger(str(value.name), [dim for dim in dims if dim is not None], count))
    return Sharing(hosts, sorted(lodgers, key=operator.attrgetter("hosts")))


def _readers(value: ir.Value) -> list[ir.Node]:
    """Returns the nodes that read its memory, or none if some result may share that in a way that is not followed."""
    readers = []
    aliases = [value]
    for alias in aliases:
        for node in (use.node for use in alias.uses()):
            if node.op_type in traits.CONTROL_FLOW or not all(isinstance(x.type, ir.TensorType) for x in node.outputs):
                return []
            if node.op_type in traits.VIEWS:
                aliases.append(node.outputs[0])
            readers.append(node)
    return readers


def _host_counter(
    graph: ir.Graph, places: Mapping[ir.Node, int], writers: Sequence[ir.Node]
) -> Callable[[ir.Node], int]:
    """Returns a function that tells how many of the first writers are sure to run after a node.

    Of the nodes that are ready, the runtime runs the earliest. But it may replace a node, and the new ones come last.
    So a writer waits for an earlier node only if it depends on all that this one could be held up by.
    """
    held_by: dict[ir.Node, int] = {}  # a bit for each node among it and its ancestors that may be replaced
    before: dict[ir.Node, int] = {}  # the same, without the node itself
    bits = (1 << number for number in itertools.count())
    for node in graph:
        sources = dataflow.producers(dataflow.read_by(node))
        before[node] = functools.reduce(operator.or_, (held_by.get(source, 0) for source in sources), 0)
        held_by[node] = before[node] | (next(bits) if _may_be_replaced(node) else 0)
    awaited = list(itertools.accumulate((before[writer] for writer in writers), operator.and_))

    @functools.cache
    def count(reader: ir.Node) -> int:
        def may_overtake(index: int) -> bool:
            return places[writers[index]] <= places[reader] or bool(held_by[reader] & ~awaited[index])

        return bisect.bisect_left(range(len(writers)), True, key=may_overtake)

    return count


def _may_be_replaced(node: ir.Node) -> bool:
    """The runtime writes out functions for which it has no kernel, and puts casts around float16."""
    if any(value is not None and value.dtype == ir.DataType.FLOAT16 for value in (*node.inputs, *node.outputs)):
        return True
    schema = None if node.domain else schema_at(node.op_type, OPSET)
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _dims_as_products(graph: ir.Graph, knows: Callable[[Sequence[Dim]], bool]) -> Callable[[Dim], Product | None]:
    """Solves for the dimensions that only a view explains, such as the rows of a flattened batch."""
    solved: dict[str, Product] = {}

    def product_of(dim: Dim) -> Product | None:
        return [dim] if isinstance(dim, int) else [str(dim)] if knows([dim]) else solved.get(str(dim))

    def solve(shape: ir.Shape, other: ir.Shape) -> None:
        unknown = [dim for dim in shape if product_of(dim) is None]
        if len(unknown) != 1 or unknown[0].value is None or any(product_of(dim) is None for dim in other):  # type: ignore[union-attr]
            return
        total, rest = ([factor for dim in dims for factor in product_of(dim) or ()] for dims in (other, shape))
        if (quotient := _quotient(total, rest)) is not None:
            solved[str(unknown[0])] = quotient

    for node in graph:
        if node.op_type in traits.VIEWS and (given := operands(node)[0].shape) and (made := node.outputs[0].shape):
            solve(given, made)
            solve(made, given)
    return product_of


def _quotient(total: Product, divisor: Product) -> Product | None:
    numbers = [math.prod(factor for factor in factors if isinstance(factor, int)) for factors in (total, divisor)]
    names = [collections.Counter(f for f in factors if isinstance(f, str)) for factors in (total, divisor)]
    if not numbers[1] or numbers[0] % numbers[1] or names[1] - names[0]:
        return None
    return [numbers[0] // numbers[1], *(names[0] - names[1]).elements()]
