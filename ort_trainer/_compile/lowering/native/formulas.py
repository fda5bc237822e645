"""Joins the elementwise nodes that no other kernel has taken, so that each chain of them is one pass over memory."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.lowering.native.instructions import Instructions, form_of
from ort_trainer._compile.lowering.native.kernels import FLOAT, add_kernel, close_gaps
from ort_trainer._graph import operands, passes, produced_by
from ort_trainer._graph.builder import Builder

# A node waits for its reader by at most this many places, since its inputs live that much longer.
_REACH = 32
# The runtime's own give the same bits, and are as quick unless they broadcast. Any other node gets the kernel even
# if it is alone: the runtime is slow at it, or would round otherwise than a recomputed copy that is in a chain.
_AS_GOOD_ALONE = frozenset({"Add", "Sum", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Cast", "MaskedFill", "ReluGrad"})


def fuse_formulas(model: ir.Model) -> None:
    """A chain has one result. A value that anything else reads ends a chain of its own."""
    places = {node: index for index, node in enumerate(model.graph)}
    op = Builder(model.graph, find_sizes=False)
    taken: set[ir.Node] = set()
    for root in reversed(places):
        if root in taken or form_of(root) is None or root.outputs[0].dtype != FLOAT:
            continue
        chain = _chain_behind(root, places)
        while not (program := _write(chain))[0].fit() and len(chain) > 1:
            del chain[0]
        instructions, result = program
        if not instructions.fit() or not _gains(chain, instructions):
            continue
        inputs: dict[str, Any] = {f"x{index}": value for index, value in enumerate(instructions.tensors)}
        inputs |= {f"mask{index}": value for index, value in enumerate(instructions.masks)}
        op.cursor = root
        kernel = add_kernel(op, "Formula", program=op.constant(instructions.ending_with(result)), **inputs)
        close_gaps(kernel)
        op.replace(root, kernel.outputs)
        taken.update(chain)
        for node in chain:
            node.resize_inputs(0)  # or it would still count as a reader
    passes.prune(model)


def _chain_behind(root: ir.Node, places: Mapping[ir.Node, int]) -> list[ir.Node]:
    """Returns the nodes that only lead to the root, and the root, in their order."""
    chain: dict[ir.Node, None] = {}
    seen = {root}
    pending = [(-places[root], root)]
    while pending and len(chain) < _REACH:
        _, node = heapq.heappop(pending)
        if node is not root and not all(reader in chain for reader in node.outputs[0].consumers()):
            continue
        chain[node] = None
        for source in node.predecessors():
            if source in seen or source not in places or places[node] - places[source] > _REACH:
                continue
            seen.add(source)
            value = source.outputs[0]
            if form_of(source) is not None and not value.is_graph_output() and not _is_smaller(value, root.outputs[0]):
                heapq.heappush(pending, (-places[source], source))
    return list(reversed(chain))


def _is_smaller(value: ir.Value, result: ir.Value) -> bool:
    """Tells whether it is known to broadcast, so that a chain would compute each of its elements many times."""
    if value.shape is None or result.shape is None:
        return False
    sizes = [1] * (len(result.shape) - len(value.shape)) + list(value.shape)
    return any(size == 1 and full != 1 for size, full in zip(sizes, result.shape, strict=False))


def _write(chain: Sequence[ir.Node]) -> tuple[Instructions, int]:
    """Returns the chain's instructions, and the one that has its result."""
    instructions = Instructions()
    inner = {node.outputs[0] for node in chain}
    read = [value for node in chain for value in node.inputs if value is not None and value not in inner]
    results = {value: instructions.read(_unexpanded(value, read)) for value in read}
    for node in chain:
        form = form_of(node)
        assert form is not None
        results[node.outputs[0]] = form(instructions, node, *map(results.get, operands(node)))
    return instructions, results[chain[-1].outputs[0]]


def _unexpanded(value: ir.Value, others: Sequence[ir.Value]) -> ir.Value:
    """Looks behind an Expand, if another input gives the result that shape anyway."""
    expansion = produced_by(value, "Expand")
    if expansion is None or value.shape is None or value.shape.has_unknown_dim():
        return value
    has_shape = any(other.shape == value.shape and not produced_by(other, "Expand") for other in others)
    return operands(expansion)[0] if has_shape else value


def _gains(chain: Sequence[ir.Node], instructions: Instructions) -> bool:
    node, *others = chain
    if others or node.op_type not in _AS_GOOD_ALONE:
        return True
    inputs = [*instructions.tensors, *instructions.masks]
    skips_expand = not set(inputs) <= set(node.inputs)
    return skips_expand or any(value.shape and _is_smaller(value, node.outputs[0]) for value in inputs)
