"""Cuts a lowered step into a forward and a backward graph, at the activations that the backward pass reads.

The cut comes last, so both graphs have the kernels and fusions of a whole step. A saved value is named after a hash of
its formula. So a forward graph can serve any backward graph of the same model whose inputs it has.
"""

import hashlib
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ort_trainer._graph import dataflow, operands, passes, produced_by, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.names import Names
from ort_trainer._graph.ports import GRADIENT_ROLES, Port, Role, has_role


def cut_off_backward(model: ir.Model) -> ir.Model:
    """Returns the backward graph. The model keeps the forward pass, and gets an output for each SAVED value.

    Where the backward graph reads an input or an output of the forward pass, its own input has that port's name.
    """
    graph = model.graph
    gradients = [value for value in graph.outputs if has_role(value, *GRADIENT_ROLES)]
    results = [value for value in graph.outputs if not has_role(value, *GRADIENT_ROLES)]
    read, sizes = _Frontier(graph, results).behind(gradients)
    saved = [value for value in read if not value.is_graph_output()]
    names = _names_by_formula(graph, [*saved, *sizes])
    for value in saved:
        value.name = names[value]
    backward = model.clone()
    _start_from(backward, [str(value.name) for value in read], {str(value.name): names[value] for value in sizes})
    op = Builder(graph, find_sizes=False)
    carriers = [_add_carrier(op, value, names[value]) for value in sizes]
    passes.keep_outputs(model, [*results, *saved, *carriers])
    return backward


class _Frontier:
    """Finds the results of the forward pass that the backward pass has to be given."""

    def __init__(self, graph: ir.Graph, results: Sequence[ir.Value]) -> None:
        self._graph = graph
        self._forward = dataflow.producers(dataflow.upstream(results))
        self._from_data = dataflow.downstream(graph, graph.inputs, stop_at=traits.SIZE_READERS)

    def behind(self, gradients: Sequence[ir.Value]) -> tuple[list[ir.Value], list[ir.Value]]:
        """Returns the tensors, and the results of Shape and Size."""
        found = []
        sizes = []
        seen = set(gradients)
        pending = list(gradients)
        while pending:
            value = pending.pop()
            if (node := value.producer()) is None:
                continue
            if self._measures_forward(node):
                sizes.append(value)
            elif node in self._forward and not self._is_repeated(value, node):
                found.append(value)
            else:
                unseen = [operand for operand in dict.fromkeys(dataflow.read_by(node)) if operand not in seen]
                seen.update(unseen)
                pending += unseen
        return found, sizes

    def _is_repeated(self, value: ir.Value, node: ir.Node) -> bool:
        """Tells whether the backward pass computes it again: a saved view would be a copy, and sizes cost nothing."""
        if value.is_graph_output():
            return has_role(value, *GRADIENT_ROLES)
        is_view = node.op_type in traits.VIEWS and not node.domain
        return is_view or value not in self._from_data or not isinstance(value.type, ir.TensorType)

    def _measures_forward(self, node: ir.Node) -> bool:
        if node.op_type not in traits.SIZE_READERS or node.graph is not self._graph:
            return False
        measured = operands(node)[0]
        return measured.producer() in self._forward or has_role(measured, Role.STATE, Role.BATCH, Role.NOISE)


def _add_carrier(op: Builder, sizes: ir.Value, name: str) -> ir.Value:
    """Adds an empty tensor whose other axes have these sizes, for the backward pass to read them from.

    Saving the measured tensor would keep its memory, and a GPU would take saved integers off the host.
    """
    vector = op.Unsqueeze(sizes, [0]) if produced_by(sizes, "Size") else sizes
    carrier = op.ConstantOfShape(op.Concat([0], vector, axis=0))
    carrier.name = name
    return carrier


def _names_by_formula(graph: ir.Graph, saved: Sequence[ir.Value]) -> dict[ir.Value, str]:
    hashes: dict[ir.Value | None, str] = {None: "", **{value: str(value.name) for value in graph.inputs}}
    for value in graph.initializers.values():
        hashes[value] = _hash(_contents(value.const_value))
    for node in graph:
        attributes = [(name, _contents(found.value)) for name, found in sorted(node.attributes.items())]
        read = [hashes.get(value) for value in (*node.inputs, *dataflow.read_by(node))]
        formula = _hash((node.domain, node.op_type, attributes, read))
        hashes.update((value, f"{formula}.{index}") for index, value in enumerate(node.outputs))
    names = Names(graph)  # an equal node that no pass has merged gets a number
    return {value: names.new(Port(Role.SAVED, hashes[value]).name) for value in saved}


def _contents(data: object) -> object:
    if isinstance(data, ir.Graph):
        return ir.to_proto(data).SerializeToString(deterministic=True)
    if isinstance(data, int | float | str | tuple | list) or not isinstance(data, ir.TensorProtocol):
        return data
    return data.dtype, list(data.shape), hashlib.sha256(data.tobytes()).digest()


def _hash(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _start_from(model: ir.Model, given: Sequence[str], carriers: Mapping[str, str]) -> None:
    """Leaves only what leads from the `given` values, and from the carrier of each size, to the gradients."""
    graph = model.graph
    computed = {value.name: value for node in graph for value in node.outputs}
    gradients = [value for value in graph.outputs if has_role(value, *GRADIENT_ROLES)]
    graph.outputs.clear()
    graph.outputs.extend(gradients)
    op = Builder(graph, find_sizes=False)
    for name in given:
        value = computed[name]
        value.name = f"computed/{name}"
        graph.inputs.append(op.typed_as(ir.Value(name=name), value))
        value.replace_all_uses_with(graph.inputs[-1])
    for name, carrier in carriers.items():
        reader = op.cursor = computed[name].producer()
        assert reader is not None
        graph.inputs.append(ir.Value(name=carrier, type=ir.TensorType(ir.DataType.FLOAT)))
        sizes = op.Shape(graph.inputs[-1], start=1)
        op.replace(reader, [op.Squeeze(sizes) if reader.op_type == "Size" else sizes])
    passes.prune(model)
    passes.remove_unused_inputs(model)
