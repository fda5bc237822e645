"""Has the gradient kernel of a GELU or a LayerNorm give that layer's result again, so that it need not be kept.

The kernel has computed all but the last step of it anyway. The result's readers, such as the gradient of the next
layer's weight, then run after that kernel.
"""

from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import (
    add_kernel,
    arguments_of,
    forward_nodes,
    input_of,
    is_kernel,
    output_of,
)
from ort_trainer._graph import attribute, operands, passes, traits
from ort_trainer._graph.builder import Builder


def remake(model: ir.Model) -> None:
    graph = model.graph
    gradients = [node for node in graph if is_kernel(node, "GeluGrad", "LayerNormGrad")]
    if not gradients or any(node.op_type in traits.CONTROL_FLOW for node in graph):
        return
    forward = forward_nodes(graph)
    op = Builder(graph, find_sizes=False)
    for gradient in gradients:
        layer = _layer_of(gradient)
        if gradient in forward or layer is None or layer not in forward:
            continue
        aliases = list(_with_views(layer.outputs[0], forward))
        uses = [use for alias in aliases for use in alias.uses() if use.node not in forward]
        uses = [use for use in uses if use.node.op_type not in traits.SIZE_READERS]
        if not uses or any(alias.is_graph_output() for alias in aliases):
            continue
        if _leads_to((use.node for use in uses), gradient):
            continue
        op.cursor = gradient
        more = {"bias": input_of(layer, "bias")} if layer.op_type == "LayerNorm" else {}
        kernel = add_kernel(op, f"{layer.op_type}AndGrad", **arguments_of(gradient), **more)
        op.replace(gradient, kernel.outputs[:-1])
        again = {aliases[0]: op.typed_as(output_of(kernel, "y"), aliases[0])}
        for alias in aliases[1:]:
            view = alias.producer()
            assert view is not None
            source, *others = operands(view)
            again[alias] = op.typed_as(op.node(view.op_type, [again[source], *others], view.attributes)[0], alias)
        for reader, position in uses:
            reader.replace_input_with(position, again[operands(reader)[position]])
        gradient.resize_inputs(0)  # or it would still count as a reader
    passes.prune(model)
    graph.sort()


def _layer_of(gradient: ir.Node) -> ir.Node | None:
    """Returns the forward kernel that it undoes."""
    x = input_of(gradient, "x")
    if gradient.op_type == "LayerNormGrad":
        layer = input_of(gradient, "mean").producer()
        is_own = layer is not None and is_kernel(layer, "LayerNorm") and input_of(layer, "x") is x
        return layer if is_own and input_of(layer, "scale") is input_of(gradient, "scale") else None
    gelus = (use.node for use in x.uses() if is_kernel(use.node, "Gelu"))
    return next((node for node in gelus if attribute(node, "uses_tanh") == attribute(gradient, "uses_tanh")), None)


def _with_views(value: ir.Value, forward: Collection[ir.Node]) -> Iterator[ir.Value]:
    yield value
    for reader, position in value.uses():
        if reader in forward and reader.op_type in traits.VIEWS and not reader.domain and not position:
            yield from _with_views(reader.outputs[0], forward)


def _leads_to(readers: Iterable[ir.Node], goal: ir.Node) -> bool:
    pending = list(readers)
    seen = set(pending)
    for node in pending:
        if node is goal:
            return True
        later = [other for other in node.successors() if other not in seen]
        seen.update(later)
        pending += later
    return False
