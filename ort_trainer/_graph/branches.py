"""A branch with both its sides in one flat graph, which every pass can rewrite without knowing of it.

- `Gate(x, flag, side=)` is x. A gradient passes back through it only in a run where the flag equals `side`.
- `Choose(flag, a, b)` is a if the flag is true, and else b. Whatever carries a gradient into a side passes a gate.
"""

import onnx_ir as ir

from ort_trainer._graph import passes
from ort_trainer._graph.builder import Builder

GATE = "Gate"
CHOOSE = "Choose"


def _select(op: Builder, node: ir.Node) -> ir.Value:
    return op.Where(*node.inputs)


# With these, every run computes both sides.
FLAT_FORMS: dict[str, passes.Rewrite] = {GATE: passes.first_input, CHOOSE: _select}


def has_branches(graph: ir.Graph) -> bool:
    return any(node.op_type in FLAT_FORMS for node in graph)
