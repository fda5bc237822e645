"""Turns the `Choose` nodes of a lowered graph into `If` nodes, so that a run computes only the side that it takes.

A node belongs to a side if nothing but that side needs its results. The forward and the backward part of a branch
become an `If` each, and the first hands its activations to the second.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._graph import dataflow, operands, passes, produced_by
from ort_trainer._graph.branches import CHOOSE
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Role, has_role

_AFTER_THE_CUT = 1 << 20  # the round in which a split step gets its cotangents


class _Side(NamedTuple):
    flag: ir.Value
    is_true: bool


def nest_branches(model: ir.Model) -> None:
    graph = model.graph
    passes.prune(model)
    sides = _sides_of_nodes(graph)
    rounds = _rounds(graph, sides)
    parts: dict[tuple[int, ir.Value], dict[ir.Node, bool | None]] = defaultdict(dict)  # None for a Choose
    for node in graph:
        if node.op_type == CHOOSE:
            parts[rounds[node], operands(node)[0]][node] = None
        elif node in sides:
            parts[rounds[node], sides[node].flag][node] = sides[node].is_true
    op = Builder(graph, find_sizes=False)
    for key in sorted(parts, key=lambda key: key[0]):
        _add_if(op, parts[key])
    graph.sort()
    passes.prune(model)


def _sides_of_nodes(graph: ir.Graph) -> dict[ir.Node, _Side]:
    needed_by: dict[ir.Value, set[_Side | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
    sides = {}
    for node in reversed(graph):
        if node.op_type == CHOOSE:
            flag, if_true, if_false = operands(node)
            needed_by[flag].add(None)
            needed_by[if_true].add(_Side(flag, True))
            needed_by[if_false].add(_Side(flag, False))
            continue
        needing = set().union(*(needed_by[output] for output in node.outputs))
        side = needing.pop() if len(needing) == 1 and all(map(_is_tensor, filter(_is_read, node.outputs))) else None
        if side is not None:
            sides[node] = side
        for value in dataflow.read_by(node):
            needed_by[value].add(side)
    return sides


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses())


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def _rounds(graph: ir.Graph, sides: Mapping[ir.Node, _Side]) -> dict[ir.Node, int]:
    """A branch's nodes of one round can run at once. They run as late as they can, so that little is kept."""
    ready = {value: _AFTER_THE_CUT for value in graph.inputs if has_role(value, Role.COTANGENT)}
    rounds = {}
    for node in graph:
        earliest = max((ready.get(value, 0) for value in dataflow.read_by(node)), default=0)
        if node.op_type == CHOOSE:
            rounds[node] = earliest
            earliest += 1
        ready.update(dict.fromkeys(node.outputs, earliest))
    for node in reversed(graph):
        if node in rounds:
            for source in sides.keys() & dataflow.producers(dataflow.read_by(node)):
                rounds[source] = min(rounds[node], rounds.get(source, rounds[node]))
    return rounds


def _add_if(op: Builder, part: Mapping[ir.Node, bool | None]) -> None:
    choices = [node for node, side in part.items() if side is None]
    readers = set(part).union(*(graph.all_nodes() for node in part for graph in dataflow.subgraphs_of(node)))
    results = [value for node, side in part.items() if side is not None for value in node.outputs]
    handed_on = {value: uses for value in results if (uses := [use for use in value.uses() if use.node not in readers])}
    op.cursor = choices[-1]
    branches = {"then_branch": _branch(op, part, handed_on, True), "else_branch": _branch(op, part, handed_on, False)}
    node = ir.node("If", choices[0].inputs[:1], branches, num_outputs=len(choices) + len(handed_on))
    node.metadata_props.update(choices[0].metadata_props)
    node.name = op.names.numbered("If/")
    for output in node.outputs:
        output.name = op.names.numbered("If/")
    op.graph.insert_before(choices[-1], node)
    for (value, uses), output in zip(handed_on.items(), node.outputs[len(choices) :], strict=True):
        output.type = value.type  # and no shape, since the other side gives an empty tensor
        for use in uses:
            use.node.replace_input_with(use.idx, output)
    for choice, output in zip(choices, node.outputs, strict=False):
        op.typed_as(output, choice.outputs[0])
        op.replace(choice, [output])
    op.graph.remove(choices, safe=True)


def _branch(op: Builder, part: Mapping[ir.Node, bool | None], handed_on: Collection[ir.Value], side: bool) -> ir.Graph:
    """Moves one side's nodes into a graph of their own."""
    inner = op.subgraph("then" if side else "else")
    nodes = [node for node in part if part[node] is side]
    op.graph.remove(nodes)
    inner.graph.extend(nodes)
    chosen = [operands(node)[1 if side else 2] for node in part if part[node] is None]
    for value in (*chosen, *handed_on):
        if value in handed_on and value.graph is not inner.graph:
            value = inner.ConstantOfShape(op.constant([0]), value=ir.tensor([0], dtype=value.dtype))
        elif value.graph is not inner.graph and (zeros := produced_by(value, "ConstantOfShape")):
            value = inner.ConstantOfShape(*zeros.inputs, **zeros.attributes)  # only the runs that need them make them
        elif value.graph is not inner.graph or value.is_graph_output():
            value = inner.Identity(value)
        inner.graph.outputs.append(value)
    return inner.graph
