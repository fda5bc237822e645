"""A branch with both its sides in one flat graph, which every pass can rewrite without knowing of it.

- `Gate(x, flag, side=)` is x. A gradient passes back through it only in a run where the flag equals `side`.
- `Choose(flag, a, b)` is a if the flag is true, and else b. Whatever carries a gradient into a side passes a gate.
  Its attribute `is_drawn` says that noise decides the flag, and not the batch.
"""

import onnx_ir as ir

from ort_trainer._graph import add_input, attribute, operands, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Port, Role

GATE = "Gate"
CHOOSE = "Choose"

IS_CHECKING = Port(Role.SETTING, "is_checking").name


def _select(op: Builder, node: ir.Node) -> ir.Value:
    return op.Where(*node.inputs)


# With these, every run computes both sides.
FLAT_FORMS: dict[str, passes.Rewrite] = {GATE: passes.first_input, CHOOSE: _select}


def has_branches(graph: ir.Graph) -> bool:
    return any(node.op_type in FLAT_FORMS for node in graph)


def let_checks_decide(graph: ir.Graph) -> None:
    """Makes each drawn `Choose` take its first side, which has the layers, if the new input IS_CHECKING is true."""
    flags = dict.fromkeys(operands(node)[0] for node in graph if node.op_type == CHOOSE and attribute(node, "is_drawn"))
    if not flags:
        return
    is_checking = add_input(graph, IS_CHECKING, ir.DataType.BOOL, [])
    op = Builder(graph, find_sizes=False)
    for flag in flags:
        uses = list(flag.uses())
        op.cursor = next(node for node in graph if flag in node.inputs)
        decided = op.Or(flag, is_checking)
        for use in uses:
            use.node.replace_input_with(use.idx, decided)
