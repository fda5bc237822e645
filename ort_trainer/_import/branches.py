"""Replaces each If by the branch that a batch takes. Weights of the other branch then stay untouched, as in PyTorch."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common
from torch import Tensor

from ort_trainer._graph import attribute, operands
from ort_trainer._import.probe import Probe


def take_branches(
    model: ir.Model, inputs: Sequence[Tensor], state: Mapping[str, Tensor]
) -> list[tuple[ir.Value, bool]]:
    """Returns each condition with its value. The conditions join the graph's outputs. Raises ProbeError."""
    graph, taken = model.graph, []
    while choices := [node for node in graph if (node.domain, node.op_type) == ("", "If")]:
        answers = Probe(model, [operands(node)[0] for node in choices], state).run(inputs).values
        for node, answer in zip(choices, answers, strict=True):
            condition = ir.Value(name=f"condition/{len(taken)}", type=ir.TensorType(ir.DataType.BOOL))
            copy = ir.node("Identity", node.inputs, outputs=[condition], metadata_props=dict(node.metadata_props))
            graph.insert_before(node, copy)
            graph.outputs.append(condition)
            taken.append((condition, bool(answer)))
            _inline(graph, node, attribute(node, "then_branch" if answer else "else_branch"))
        common.NameFixPass()(model)  # names of nodes need only be unique within a branch
    return taken


def _inline(graph: ir.Graph, node: ir.Node, branch: ir.Graph) -> None:
    results, body = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(body)
    copies = [ir.node("Identity", [result], outputs=[ir.Value(type=result.type)]) for result in results]
    graph.insert_before(node, body + copies)
    for old, copy in zip(node.outputs, copies, strict=True):
        copy.outputs[0].name = old.name
        old.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
    for other in (attribute(node, "then_branch"), attribute(node, "else_branch")):
        for inner in other.all_nodes():  # or they would still count as readers
            inner.resize_inputs(0)
    graph.remove(node, safe=True)
