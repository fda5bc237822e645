"""Measures each large gradient right after it is written, while it is in cache. At the end, all would be in memory."""

import math

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_multi_tensor_kernel, is_kernel
from ort_trainer._graph import operands, passes
from ort_trainer._graph.builder import Builder

# In elements: the least that is worth a node of its own, and what a last-level cache can be expected to hold.
_LARGE = 1 << 16
_CACHED = 1 << 21


def measure_early(model: ir.Model) -> None:
    """Splits each norm of many elements into a sum of norms."""
    for node in [node for node in model.graph if is_kernel(node, "SquaredNorm")]:
        tensors = operands(node)
        large = [x for x in tensors if _size(x) >= _LARGE and x.producer() is not None]
        if sum(map(_size, large)) <= _CACHED:
            continue
        op = Builder(model.graph, find_sizes=False)
        parts = []
        for x in large:
            parts.append(_squared_norm(op, [x]))
            _move_behind(parts[-1], x)
        op.cursor = node
        if small := [x for x in tensors if x not in large]:
            parts.append(_squared_norm(op, small))
        op.replace(node, [op.Sum(*parts)])
        passes.prune(model)


def _size(value: ir.Value) -> int:
    return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else 0


def _squared_norm(op: Builder, tensors: list[ir.Value]) -> ir.Value:
    (total,) = add_multi_tensor_kernel(op, "SquaredNorm", [[x] for x in tensors])
    total.shape = ir.Shape([])
    return total


def _move_behind(value: ir.Value, earlier: ir.Value) -> None:
    node, source = value.producer(), earlier.producer()
    assert node is not None and node.graph is not None and source is not None
    node.graph.remove(node)
    source.append(node)
