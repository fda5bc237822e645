"""Long sums. The runtime adds float32 in sequence, which unlike PyTorch loses digits over a batch of images."""

import onnx_ir as ir

from ort_trainer._graph import attribute, constant_of, operands
from ort_trainer._graph.builder import Builder, Dim
from ort_trainer._graph.passes import Rewrite

_SHORT = 4096


def _is_long(dim: Dim) -> bool:
    return isinstance(dim, int) and dim > _SHORT


def _accurate_sum(op: Builder, node: ir.Node) -> ir.Value | None:
    """For sums down to one number, or one for each sample."""
    x, given = operands(node, 2)
    known = constant_of(given)
    if x.dtype != ir.DataType.FLOAT or not x.shape or (given is not None and (known is None or not known.size)):
        return None
    dims = op.dims(x)
    axes = list(range(len(dims))) if known is None else sorted(int(axis) % len(dims) for axis in known.reshape(-1))
    if axes != list(range(len(dims))) and (axes != list(range(1, len(dims))) or len(axes) == 1):
        return None
    count = op.product(dims[axis] for axis in axes)
    if isinstance(count, int) and not _is_long(count):
        return None
    if len(axes) > 1 and not _is_long(dims[-1]):
        x = op.sum(x, axes[-1:], keep=True)  # on all threads, and leaves little to convert
    total = op.sum(op.cast(x, ir.DataType.DOUBLE), axes, keep=attribute(node, "keepdims", 1))
    if node.op_type == "ReduceMean":
        total = op.Div(total, op.size(count, total.dtype))
    return op.cast(total, ir.DataType.FLOAT)


RULES: dict[str, Rewrite] = dict.fromkeys(("ReduceSum", "ReduceMean"), _accurate_sum)
