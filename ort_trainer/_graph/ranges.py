"""Turns index checks into graph outputs. The runtime wraps negative indices, and on some paths checks none."""

import onnx_ir as ir

from ort_trainer._graph import operands, passes, scalar_of
from ort_trainer._graph.builder import INT64, Builder


def expose_range_checks(model: ir.Model) -> list[str]:
    """Returns the names of new scalar outputs, each of which is zero when its indices are valid."""
    names: list[str] = []

    def check(op: Builder, node: ir.Node) -> ir.Value:
        indices, size = operands(node)
        indices, count = op.cast(indices, INT64), scalar_of(size)
        # The graph goes on with valid indices, so that it gets as far as the report.
        valid = op.Clip(indices, 0, op.Sub(size, 1) if count is None else int(count) - 1)
        names.append(f"check/{len(names)}")
        op.output(names[-1], op.ReduceSumSquare(op.cast(op.Sub(indices, valid), ir.DataType.FLOAT), keepdims=0))
        return op.cast(valid, node.outputs[0].dtype)

    passes.rewrite(model, {"CheckRange": check})
    return names
