"""Has a grouped product read its weights where they lie. Most models store them transposed."""

import onnx_ir as ir

from ort_trainer._compile.views import view_of
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder


def stored_weights(node: ir.Node) -> tuple[ir.Value, int]:
    """Returns the weights of a GroupedGemm from before any transposition, and whether it has to flip those."""
    weights = operands(node)[1]
    flips = attribute(node, "flip_weights", 0)
    source, order = view_of(weights)
    return (source, 1 - flips) if order == (0, 2, 1) else (weights, flips)


def absorb_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    x, weights, ends = operands(node)
    stored, flips = stored_weights(node)
    if stored is weights:
        return None
    result = op.high_level("GroupedGemm", x, stored, ends, like=node.outputs[0], flip_weights=flips)
    product = result.producer()
    assert product is not None
    product.metadata_props.update(node.metadata_props)  # with the mark of mixed precision
    return result
