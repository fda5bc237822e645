"""Follows what the values in some tensors decide: other values, and sizes."""

from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

LAYERS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN")

# For each operator, the first operand whose values decide a size. Those after it do too.
_SIZED_BY = {
    **dict.fromkeys(("NonZero", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape", "Loop", "If"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Pad", "Resize", "TopK", "Split", "SplitToSequence"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Compress", "OneHot", "SequenceAt", "CenterCropPad", "Col2Im"), 1),
    **dict.fromkeys(("DFT", "STFT", "AffineGrid"), 1),
    "MaxUnpool": 2,
}


def read_by(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and whatever its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH:
            yield from found.as_graph().outputs
            for inner in found.as_graph():
                yield from read_by(inner)


def decided_by(graph: ir.Graph, sources: Iterable[ir.Value]) -> tuple[set[ir.Value], set[ir.Value]]:
    """The tensors whose values may change with those of `sources`, and the ones whose shapes may."""
    values, shapes = set(sources), set[ir.Value]()
    for node in graph:
        read = list(read_by(node))
        first = _SIZED_BY.get(node.op_type, 1 if node.op_type.startswith("Reduce") else len(node.inputs))
        if not shapes.isdisjoint(read) or not values.isdisjoint(node.inputs[first:] if first else read):
            shapes.update(node.outputs)
            values.update(node.outputs)
        elif node.op_type not in ("Shape", "Size") and not values.isdisjoint(read):
            values.update(node.outputs)
    return values, shapes


def upstream(values: Iterable[ir.Value], until: Collection[str] = ()) -> set[ir.Value]:
    """These values, and all that they are computed from, but not the inputs of the operators `until`."""
    found, pending = set[ir.Value](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if (node := value.producer()) is not None and node.op_type not in until:
                pending += read_by(node)
    return found


def tail_of(value: ir.Value, until: Collection[str] = ()) -> set[ir.Value]:
    """What is computed between the last layers and the value."""
    return upstream([value], (*LAYERS, "Shape", *until))
