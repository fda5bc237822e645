"""Replaces control flow by the way that a batch takes. Weights off that way then stay untouched, as in PyTorch."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common
from torch import Tensor

from ort_trainer._graph import attribute, operands, origin, passes
from ort_trainer._onnx import loops
from ort_trainer._onnx.dependence import read_by, upstream
from ort_trainer._onnx.file import state_name
from ort_trainer._onnx.shape_probe import ShapeProbe, forget_shapes

# Building a graph of this size takes minutes.
_MAX_UNROLLED_NODES = 20_000

Taken = list[tuple[ir.Value, bool]]


def take_branches(model: ir.Model, inputs: Sequence[Tensor], state: Mapping[str, Tensor]) -> Taken:
    """Returns each condition with its value. The conditions join the graph's outputs. Raises ProbeError."""
    graph, taken = model.graph, Taken()
    idle: set[ir.Node] = set()  # loops that run no round
    while True:
        if choices := [node for node in graph if node.op_type == "If"]:
            answers = ShapeProbe(model, [operands(node)[0] for node in choices], state).run(inputs).values
            for node, answer in zip(choices, map(bool, answers), strict=True):
                results = loops.inline(attribute(node, "then_branch" if answer else "else_branch"), [], before=node)
                taken.append((_replace(node, results, operands(node)[0]), answer))
        elif loop := next((node for node in graph if _is_trained_loop(node) and node not in idle), None):
            if rounds := loops.count_rounds(model, loop, inputs, state):
                _refuse_long(loop, rounds)
                taken.append((_replace(loop, *loops.unroll(loop, rounds)), True))
            idle.add(loop)
        else:
            return taken
        forget_shapes(graph)
        common.NameFixPass()(model)  # names need only be unique within a subgraph


def _is_trained_loop(node: ir.Node) -> bool:
    if node.op_type not in ("Loop", "Scan"):
        return False
    return any(state_name(value) is not None for value in upstream(read_by(node)))


def _refuse_long(loop: ir.Node, rounds: int) -> None:
    if rounds * len(attribute(loop, "body")) > _MAX_UNROLLED_NODES:
        passes.refuse([f"{origin(loop)}: {rounds} rounds are too many to unroll. Cut the sequences shorter."])


def _replace(node: ir.Node, results: Sequence[ir.Value], condition: ir.Value) -> ir.Value:
    """Returns the new output of the graph that the condition has become."""
    graph = node.graph
    assert graph is not None
    for value, old in zip([*results, condition], [*node.outputs, None], strict=True):
        new = ir.Value(name="condition" if old is None else old.name or "unused", type=value.type)
        graph.insert_before(node, ir.node("Identity", [value], outputs=[new], metadata_props=dict(node.metadata_props)))
        if old is not None:
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.outputs.append(new)
    for subgraph in (found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH):
        for inner in list(subgraph.all_nodes()):  # or they would still count as readers
            inner.resize_inputs(0)
    graph.remove(node, safe=True)
    return new
