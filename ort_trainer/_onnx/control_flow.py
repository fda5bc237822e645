"""Replaces If, Loop and Scan by the way that a batch takes. Weights off that way then stay untouched, as in PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common

from ort_trainer._graph import attribute, operands, origin, passes
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._graph.dataflow import read_by, subgraphs_of, upstream
from ort_trainer._onnx.file import state_name
from ort_trainer._onnx.shape_probe import Feeds, ShapeProbe, forget_shapes

_BOOL = ir.DataType.BOOL
# Building a graph of this size takes minutes.
_MAX_UNROLLED_NODES = 20_000


class _Unrolled(NamedTuple):
    results: list[ir.Value]
    fits: ir.Value  # whether the loop would have run that many rounds


def take_branches(model: ir.Model, feeds: Feeds) -> list[bool]:
    """Appends the condition of each choice to the graph's outputs, and returns their values. Raises ProbeError."""
    graph = model.graph
    taken = []
    visited: set[ir.Node] = set()  # a loop that runs no round stays in the graph
    while True:
        if choices := [node for node in graph if node.op_type == "If"]:
            answers = ShapeProbe(model, [operands(node)[0] for node in choices]).run(feeds).values
            for node, answer in zip(choices, map(bool, answers), strict=True):
                branch = attribute(node, "then_branch" if answer else "else_branch")
                _replace(node, _inline(branch, [], before=node), operands(node)[0])
                taken.append(answer)
        elif loop := next((node for node in graph if _is_trained_loop(node) and node not in visited), None):
            if rounds := _count_rounds(model, loop, feeds):
                _replace(loop, *_unroll(loop, rounds))
                taken.append(True)
            visited.add(loop)
        else:
            return taken
        forget_shapes(graph)
        common.NameFixPass()(model)  # names need only be unique within a subgraph


def _is_trained_loop(node: ir.Node) -> bool:
    if node.op_type not in ("Loop", "Scan"):
        return False
    return any(state_name(value) is not None for value in upstream(read_by(node)))


def _replace(node: ir.Node, results: Sequence[ir.Value], condition: ir.Value) -> None:
    """Removes the node. Its readers get the results, and the condition becomes an output of the graph."""
    graph = node.graph
    assert graph is not None

    def copy(value: ir.Value, name: str) -> ir.Value:
        new = ir.Value(name=name, type=value.type)
        graph.insert_before(node, ir.node("Identity", [value], outputs=[new], metadata_props=dict(node.metadata_props)))
        return new

    for old, result in zip(node.outputs, results, strict=True):
        old.replace_all_uses_with(copy(result, old.name or "unused"), replace_graph_outputs=True)
    graph.outputs.append(copy(condition, "condition"))
    for subgraph in subgraphs_of(node):
        for inner in list(subgraph.all_nodes()):  # or they would still count as readers
            inner.resize_inputs(0)
    graph.remove(node, safe=True)


def _inline(subgraph: ir.Graph, arguments: Sequence[ir.Value], *, before: ir.Node) -> list[ir.Value]:
    """Puts a copy of the subgraph's nodes into the graph around it, and returns its results."""
    assert before.graph is not None
    copy = subgraph.clone(allow_outer_scope_values=True)
    given = dict(zip(copy.inputs, arguments, strict=True))
    results = [given.get(result, result) for result in copy.outputs]
    nodes = list(copy)
    copy.outputs.clear()
    copy.remove(nodes)
    for formal, argument in given.items():
        formal.replace_all_uses_with(argument)
    before.graph.insert_before(before, nodes)
    return results


def _count_rounds(model: ir.Model, loop: ir.Node, feeds: Feeds) -> int:
    if loop.op_type == "Scan":
        sequence, axis, _ = _scanned(loop)[0]
        return ShapeProbe(model).run(feeds).shapes[str(sequence.name)][axis]
    # One more stacked result has an element for each round.
    copy = model.clone()
    counting = copy.graph.node(str(loop.name))
    body = attribute(counting, "body")
    tick = ir.val("rounds/tick", INT64)
    body.append(ir.node("Constant", [], {"value_int": 0}, outputs=[tick]))
    body.outputs.append(tick)
    counting.resize_outputs(len(counting.outputs) + 1)
    ticks = counting.outputs[-1]
    ticks.name = "rounds/ticks"
    ticks.dtype = INT64
    return ShapeProbe(copy).run(feeds).shapes[ticks.name][0]


def _unroll(loop: ir.Node, rounds: int) -> _Unrolled:
    """Adds the nodes of all rounds before the loop."""
    if rounds * len(attribute(loop, "body")) > _MAX_UNROLLED_NODES:
        passes.refuse([f"{origin(loop)}: {rounds} rounds are too many to unroll. Cut the sequences shorter."])
    assert loop.graph is not None
    op = Builder(loop.graph)
    op.cursor = loop
    return _unroll_scan(op, loop, rounds) if loop.op_type == "Scan" else _unroll_loop(op, loop, rounds)


def _unroll_loop(op: Builder, loop: ir.Node, rounds: int) -> _Unrolled:
    limit, going, *carried = operands(loop)
    going = going or op.constant(True, _BOOL)
    fits = op.constant(True, _BOOL) if limit is None else op.GreaterOrEqual(limit, rounds)
    history = []
    for index in range(rounds):
        fits = op.And(fits, going)
        going, *results = _inline(attribute(loop, "body"), [op.constant(index), going, *carried], before=loop)
        carried = results[: len(carried)]
        history.append(results[len(carried) :])
    has_ended = op.Not(going)
    if limit is not None:
        has_ended = op.Or(has_ended, op.Equal(limit, rounds))
    stacked = [_stacked(op, parts) for parts in zip(*history, strict=True)]
    return _Unrolled([*carried, *stacked], op.And(fits, has_ended))


def _unroll_scan(op: Builder, scan: ir.Node, rounds: int) -> _Unrolled:
    sequences = _scanned(scan)
    carried = operands(scan)[: -len(sequences)]
    history = []
    for index in range(rounds):
        slices = [op.Gather(x, op.constant(-1 - index if back else index), axis=axis) for x, axis, back in sequences]
        results = _inline(attribute(scan, "body"), [*carried, *slices], before=scan)
        carried = results[: len(carried)]
        history.append(results[len(carried) :])
    axes = attribute(scan, "scan_output_axes", [0] * len(history[0]))
    directions = attribute(scan, "scan_output_directions", [0] * len(history[0]))
    columns = zip(zip(*history, strict=True), axes, directions, strict=True)
    stacked = [_stacked(op, parts[::-1] if back else parts, axis) for parts, axis, back in columns]
    sequence, axis, _ = sequences[0]
    return _Unrolled([*carried, *stacked], op.Equal(op.Gather(op.Shape(sequence), op.constant(axis)), rounds))


def _scanned(scan: ir.Node) -> list[tuple[ir.Value, int, int]]:
    """Returns each sequence, with its axis and whether it is read backwards."""
    count = attribute(scan, "num_scan_inputs")
    axes = attribute(scan, "scan_input_axes", [0] * count)
    directions = attribute(scan, "scan_input_directions", [0] * count)
    return list(zip(operands(scan)[-count:], axes, directions, strict=True))


def _stacked(op: Builder, parts: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    return op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis)
