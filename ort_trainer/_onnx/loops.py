"""Unrolls a Loop or Scan for as many rounds as a batch takes, so that its body is differentiated as any other nodes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from torch import Tensor

from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._onnx.shape_probe import ShapeProbe

_BOOL = ir.DataType.BOOL


def count_rounds(model: ir.Model, loop: ir.Node, inputs: Sequence[Tensor], state: Mapping[str, Tensor]) -> int:
    if loop.op_type == "Scan":
        shapes = ShapeProbe(model, [], state).run(inputs).shapes
        sequence, axis, _ = _scanned(loop)[0]
        return shapes[str(sequence.name)][axis]
    # One more stacked result has an element for each round.
    copy = model.clone()
    twin = copy.graph.node(str(loop.name))
    body = attribute(twin, "body")
    body.append(tick := ir.node("Constant", [], {"value_int": 0}, outputs=[ir.val("rounds/tick", INT64)]))
    body.outputs.append(tick.outputs[0])
    twin.resize_outputs(len(twin.outputs) + 1)
    twin.outputs[-1].name, twin.outputs[-1].dtype = "rounds/ticks", INT64
    return ShapeProbe(copy, [], state).run(inputs).shapes["rounds/ticks"][0]


def unroll(loop: ir.Node, rounds: int) -> tuple[list[ir.Value], ir.Value]:
    """Adds the nodes before the loop. Returns its results, and whether that is the right number of rounds."""
    assert loop.graph is not None
    op = Builder(loop.graph)
    op.cursor = loop
    return (_unroll_scan if loop.op_type == "Scan" else _unroll_loop)(op, loop, rounds)


def inline(subgraph: ir.Graph, arguments: Sequence[ir.Value], *, before: ir.Node) -> list[ir.Value]:
    """Puts a copy of its nodes into the graph around it, and returns its results."""
    assert before.graph is not None
    copy = subgraph.clone(allow_outer_scope_values=True)
    given, results, nodes = dict(zip(copy.inputs, arguments, strict=True)), list(copy.outputs), list(copy)
    copy.outputs.clear()
    copy.remove(nodes)
    for formal, argument in given.items():
        formal.replace_all_uses_with(argument)
    before.graph.insert_before(before, nodes)
    return [given.get(result, result) for result in results]


def _stacked(op: Builder, parts: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    return op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis)


def _unroll_loop(op: Builder, loop: ir.Node, rounds: int) -> tuple[list[ir.Value], ir.Value]:
    limit, going, *carried = operands(loop)
    going, history = going or op.constant(True, _BOOL), []
    fits = op.constant(True, _BOOL) if limit is None else op.GreaterOrEqual(limit, rounds)
    for index in range(rounds):
        fits = op.And(fits, going)
        going, *results = inline(attribute(loop, "body"), [op.constant(index), going, *carried], before=loop)
        carried = results[: len(carried)]
        history.append(results[len(carried) :])
    has_ended = op.Not(going) if limit is None else op.Or(op.Not(going), op.Equal(limit, rounds))
    return [*carried, *(_stacked(op, parts) for parts in zip(*history, strict=True))], op.And(fits, has_ended)


def _scanned(scan: ir.Node) -> list[tuple[ir.Value, int, int]]:
    """Each sequence, with its axis and whether it is read backwards."""
    count = attribute(scan, "num_scan_inputs")
    settings = (attribute(scan, f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    return list(zip(operands(scan)[-count:], *settings, strict=True))


def _unroll_scan(op: Builder, scan: ir.Node, rounds: int) -> tuple[list[ir.Value], ir.Value]:
    sequences, history = _scanned(scan), []
    carried = operands(scan)[: -len(sequences)]
    for index in range(rounds):
        slices = [op.Gather(x, op.constant(-1 - index if back else index), axis=axis) for x, axis, back in sequences]
        results = inline(attribute(scan, "body"), [*carried, *slices], before=scan)
        carried = results[: len(carried)]
        history.append(results[len(carried) :])
    settings = (attribute(scan, f"scan_output_{name}", [0] * len(history[0])) for name in ("axes", "directions"))
    columns = zip(zip(*history, strict=True), *settings, strict=True)
    stacked = [_stacked(op, parts[::-1] if back else parts, axis) for parts, axis, back in columns]
    sequence, axis, _ = sequences[0]
    return [*carried, *stacked], op.Equal(op.Gather(op.Shape(sequence), op.constant(axis)), rounds)
