"""Makes one Split of the slices that share out a tensor's features, as those of a joined projection do.

The gradient of a Split is one Concat. That of each Slice is padded to the whole, and all of those are added up.
"""

import itertools

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import part_of
from ort_trainer._graph import is_floating, is_used, operands
from ort_trainer._graph.builder import Builder

OPERATORS = ("Slice", "Split")


def match(op: Builder, node: ir.Node) -> None:
    """Matches the first of such slices, and replaces them all itself."""
    whole = operands(node)[0]
    if not is_used(node.outputs[0]) or not is_floating(whole) or part_of(node.outputs[0]) is None:
        return
    readers = [use.node for use in whole.uses() if use.node.op_type == "Slice" and use.node.graph is node.graph]
    parts = [(part.features, reader) for reader in readers if (part := part_of(reader.outputs[0]))]
    parts.sort(key=lambda part: part[0].start)
    ranges = [features for features, _ in parts]
    is_shared_out = all(features and features.step == 1 for features in ranges)
    is_shared_out &= all(first.stop == second.start for first, second in itertools.pairwise(ranges))
    if len(parts) < 2 or not is_shared_out or (ranges[0].start, ranges[-1].stop) != (0, whole.shape[-1]):
        return
    results = op.node("Split", [whole, list(map(len, ranges))], {"axis": -1}, outputs=len(parts))
    for (_, reader), result in zip(parts, results, strict=True):
        op.replace(reader, [result])
