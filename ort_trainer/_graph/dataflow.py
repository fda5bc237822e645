"""Finds what a value is computed from, and what is computed from it.

Both walks return the values that they start from too, and take the same limits:

- `stop_at` names operators that the walk does not cross.
- `only` tells whether the walk may step to a value.
- With `subgraphs`, a node such as Loop also reads whatever its subgraphs read.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from ort_trainer._graph import traits

ValueTest = Callable[[ir.Value], bool]


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


def read_by(node: ir.Node, *, subgraphs: bool = True) -> Iterator[ir.Value]:
    """Yields the node's inputs, and whatever its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for subgraph in subgraphs_of(node) if subgraphs else ():
        yield from subgraph.outputs
        for inner in subgraph:
            yield from read_by(inner)


def upstream(
    values: Iterable[ir.Value], *, stop_at: Collection[str] = (), only: ValueTest | None = None, subgraphs: bool = True
) -> set[ir.Value]:
    """Returns the values, and all that they are computed from."""
    found = set(values)
    pending = list(found)
    while pending:
        node = pending.pop().producer()
        if node is None or node.op_type in stop_at:
            continue
        for value in read_by(node, subgraphs=subgraphs):
            if value not in found and (only is None or only(value)):
                found.add(value)
                pending.append(value)
    return found


def downstream(
    graph: ir.Graph,
    values: Iterable[ir.Value],
    *,
    stop_at: Collection[str] = (),
    only: ValueTest | None = None,
    subgraphs: bool = True,
) -> set[ir.Value]:
    """Returns the values, and all that the nodes of a sorted graph compute from them."""
    found = set(values)
    for node in graph:
        if node.op_type not in stop_at and not found.isdisjoint(read_by(node, subgraphs=subgraphs)):
            found.update(node.outputs if only is None else filter(only, node.outputs))
    return found


def producers(values: Iterable[ir.Value]) -> set[ir.Node]:
    """Returns the nodes that compute the values."""
    return {node for value in values if (node := value.producer()) is not None}


def decided_by(graph: ir.Graph, sources: Iterable[ir.Value]) -> tuple[set[ir.Value], set[ir.Value]]:
    """Returns the tensors whose elements may change with those of `sources`, and the ones whose shapes may."""
    elements = downstream(graph, sources, stop_at=traits.SIZE_READERS)
    resized = [node for node in graph if not elements.isdisjoint(_sizing_inputs(node))]
    shapes = downstream(graph, (value for node in resized for value in node.outputs))
    return elements | shapes, shapes


def _sizing_inputs(node: ir.Node) -> Iterable[ir.Value | None]:
    first = traits.first_sizing_input(node.op_type)
    if first is None:
        return ()
    return read_by(node) if first == 0 else node.inputs[first:]
