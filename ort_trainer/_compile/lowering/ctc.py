"""The recursion of connectionist temporal classification, as a Scan over the frames."""

import onnx_ir as ir

from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite


def _arrivals(op: Builder, node: ir.Node) -> ir.Value:
    """Returns the log-probability of arriving in each state at each frame, before that frame's emission.

    A path stays in its state, moves to the next, or skips one at the cost `skips`. No operand holds an infinity.
    """
    emissions, first, skips = operands(node)
    is_reversed = attribute(node, "reverse")
    before, emission = (ir.val(op.names.numbered("frame/"), first.dtype, ir.Shape(op.dims(first))) for _ in range(2))
    inner = op.subgraph("frame", [before, emission])

    def moved(states: int) -> ir.Value:
        widened = inner.Pad(before, [0, 0, 0, states] if is_reversed else [0, states, 0, 0], attribute(node, "never"))
        start, end = (states, 2**62) if is_reversed else (0, -states)
        return inner.Slice(widened, [start], [end], [1])

    ways = [before, moved(1), inner.Add(moved(2), skips)]
    best = inner.Max(*ways)
    arrival = inner.Add(best, inner.Log(inner.Sum(*(inner.Exp(inner.Sub(way, best)) for way in ways))))
    inner.graph.outputs.extend([inner.Add(arrival, emission), arrival])
    attributes = {
        "body": inner.graph,
        "num_scan_inputs": 1,
        "scan_input_directions": [is_reversed],
        "scan_output_directions": [is_reversed],
    }
    last, arrivals = op.node("Scan", [first, emissions], attributes, outputs=2)
    op.typed_as(last, first)
    return op.typed_as(arrivals, emissions)


RULES: dict[str, Rewrite] = {"CtcArrivals": _arrivals}
