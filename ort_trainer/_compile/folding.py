"""Folds the arithmetic on sizes that a trace repeats in every layer, and the nodes that compute nothing.

Each size that the batch has is then read once, from the batch, and each shape is put together once. The graph still
serves every shape that its guards admit.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from ort_trainer._compile.fusions.matching import scaled
from ort_trainer._compile.views import has_shape_of, unreshaped
from ort_trainer._graph import Dim, attribute, operands, passes, ports, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Role


def fold_sizes(model: ir.Model) -> None:
    """Relies on the shapes that the graph declares. Afterwards, most chains of views are one Reshape, or none."""
    batch = ports.by_position(model.graph, Role.BATCH).values()
    given = {dim.value for value in batch for dim in value.shape or () if not isinstance(dim, int) and dim.value}
    rules: dict[str, passes.Rewrite] = {
        **dict.fromkeys(traits.VIEWS - {"Identity"}, lambda op, node: _fold_view(op, node, given)),
        **dict.fromkeys(("Mul", "Div"), _drop_factor_of_one),
        "Shape": lambda op, node: _fold_shape(op, node, given),
        "Transpose": _drop_plain_transpose,
    }
    passes.prune(model)
    passes.rewrite(model, rules)


def _are_known(dims: Sequence[Dim], given: Collection[str]) -> bool:
    return all(isinstance(dim, int) or dim.value in given for dim in dims)


def _fold_shape(op: Builder, node: ir.Node, given: Collection[str]) -> ir.Value | None:
    x = operands(node)[0]
    if x.shape is None or x.is_graph_input():  # a bundle compares its inputs' shapes with the declared ones
        return None
    dims = x.shape.dims[attribute(node, "start") : attribute(node, "end")]
    return op.shape(dims) if dims and _are_known(dims, given) else None


def _fold_view(op: Builder, node: ir.Node, given: Collection[str]) -> ir.Value | None:
    x, result = operands(node)[0], node.outputs[0]
    source = unreshaped(x)
    if result.shape is None:
        return None
    if has_shape_of(source, result):
        return source
    if node.op_type != "Reshape" and source is x:
        return None
    dims = result.shape.dims
    free = [dim for dim in dims if not isinstance(dim, int)]
    if len(free) == 1 and 0 not in dims:
        _make_reshape(node, source, op.constant([dim if isinstance(dim, int) else -1 for dim in dims]), allowzero=0)
    elif _are_known(dims, given):
        _make_reshape(node, source, op.shape(dims), allowzero=1)
    return None


def _make_reshape(node: ir.Node, x: ir.Value, shape: ir.Value, *, allowzero: int) -> None:
    """Changes the node in place, so that it keeps its marks."""
    node.op_type = "Reshape"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("allowzero", allowzero))
    node.resize_inputs(2)
    node.replace_input_with(0, x)
    node.replace_input_with(1, shape)


def _drop_factor_of_one(op: Builder, node: ir.Node) -> ir.Value | None:
    found = scaled(node)
    return found[0] if found and found[1] == 1 else None


def _drop_plain_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    order = attribute(node, "perm")
    return node.inputs[0] if order is not None and list(order) == sorted(order) else None
