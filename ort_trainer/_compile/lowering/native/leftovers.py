"""Gives kernels to the standard nodes that are left when all else is done, where the runtime's own are slow.

It comes after recompute and the cut, so that those and every pattern see plain operators.
"""

from typing import Any

import onnx_ir as ir

from ort_trainer._compile.lowering.native.formulas import fuse_formulas
from ort_trainer._compile.lowering.native.kernels import add_kernel, close_gaps, for_float32
from ort_trainer._graph import attribute, operands, passes
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._native.table import Combination


def replace_leftovers(model: ir.Model) -> None:
    passes.rewrite(model, for_float32(_RULES))
    fuse_formulas(model)
    passes.rewrite(model, for_float32({"Expand": _expand}))  # those that no formula has looked behind


def _kernel(op: Builder, name: str, /, **arguments: Any) -> ir.Value:
    node = add_kernel(op, name, **arguments)
    close_gaps(node)
    return node.outputs[0]


def _transpose(op: Builder, node: ir.Node) -> ir.Value:
    x = operands(node)[0]
    return _kernel(op, "Permute", x=x, order=list(attribute(node, "perm", reversed(range(op.rank(x))))))


def _depth_to_space(op: Builder, node: ir.Node) -> ir.Value | None:
    x = operands(node)[0]
    block = attribute(node, "blocksize")
    if not isinstance(depth := op.dims(x)[1], int):
        return None
    channels = depth // block**2
    is_channels_first = attribute(node, "mode", "DCR") == "CRD"
    middle = [channels, block, block] if is_channels_first else [block, block, channels]
    cells = op.Reshape(x, op.Concat(op.Shape(x, end=1), middle, op.Shape(x, start=2), axis=0), allowzero=1)
    moved = _kernel(op, "Permute", x=cells, order=[0, 1, 4, 2, 5, 3] if is_channels_first else [0, 3, 4, 1, 5, 2])
    return op.Reshape(moved, op.Add(op.Mul(op.Shape(x), [1, 0, block, block]), [0, channels, 0, 0]), allowzero=1)


def _expand(op: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = operands(node)
    given, wanted = op.dims(x), op.dims(node.outputs[0])
    if shape.shape != [len(given)] or given[-1:] != [1] or wanted[-1] == 1:
        return None
    kept = max((axis + 1 for axis, dim in enumerate(given) if dim != 1), default=0)
    return _kernel(op, "Repeat", x=x, shape=shape) if given[:kept] == wanted[:kept] else None


def _softmax(op: Builder, node: ir.Node) -> ir.Value | None:
    x = operands(node)[0]
    if not op.rank(x):
        return None
    axis = attribute(node, "axis", -1) % op.rank(x)
    if all(dim == 1 for dim in op.dims(x)[axis + 1 :]):
        return None
    return _kernel(op, "AxisSoftmax", x=x, axis=axis, takes_log=node.op_type == "LogSoftmax")


def _gather(op: Builder, node: ir.Node) -> ir.Value | None:
    """The runtime copies each single element with a call of its own."""
    x, indices = operands(node)
    last = op.rank(x) - 1
    if attribute(node, "axis", 0) not in (-1, last) or op.rank(indices) != 1 or indices.dtype != INT64:
        return None
    return _kernel(op, "Resample", x=x, sources=indices, axis=last)


def _scatter(op: Builder, node: ir.Node) -> ir.Value | None:
    data, indices, updates = operands(node)
    if indices.dtype != INT64 or not op.rank(data):
        return None
    axis = attribute(node, "axis", 0) % op.rank(data)
    return _kernel(
        op, "Scatter", data=data, indices=indices, updates=updates, axis=axis, combination=_combination(node)
    )


def _is_flat(op: Builder, node: ir.Node) -> bool:
    """Tells whether a GatherND or ScatterND has a list of places in a vector."""
    data, indices = operands(node, 2)
    return op.rank(data) == 1 and op.dims(indices)[1:] == [1] and not attribute(node, "batch_dims", 0)


def _gather_nd(op: Builder, node: ir.Node) -> ir.Value | None:
    x, indices = operands(node)
    return _kernel(op, "Resample", x=x, sources=indices, axis=0) if _is_flat(op, node) else None


def _scatter_nd(op: Builder, node: ir.Node) -> ir.Value | None:
    if not _is_flat(op, node):
        return None
    data, indices, updates = operands(node)
    places = op.Squeeze(indices, [1])
    return _kernel(op, "Scatter", data=data, indices=places, updates=updates, axis=0, combination=_combination(node))


def _combination(node: ir.Node) -> Combination:
    return Combination[attribute(node, "reduction", "none").upper()]


_RULES: dict[str, passes.Rewrite] = {
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "DepthToSpace": _depth_to_space,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Transpose": _transpose,
}
