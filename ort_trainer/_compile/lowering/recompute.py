"""Trades time for memory: the backward pass computes activations again, instead of keeping them from the forward.

It is the last change to a lowered graph. So the copies are the same kernels on the same inputs, give the same bits,
and are never merged with their originals.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from ort_trainer._graph import attribute, checkpoint_of, dataflow, is_used, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.noise import NOISE_KEYS
from ort_trainer._graph.ports import Role, has_role
from ort_trainer._graph.target import Recompute
from ort_trainer._native.table import GateCurve

_GELUS = {"Gelu", "FastGelu"}
_CHEAP = {
    *traits.ARITHMETIC,
    *(traits.VIEWS - {"Squeeze", "Unsqueeze"}),
    *_GELUS,
    *("Pow", "Erf", "Tanh", "HardSigmoid", "IsNaN", "Where", "MaskedFill", "Cast", "Dropout"),
}


def recompute(model: ir.Model, wanted: Recompute, results: Collection[str]) -> list[str]:
    """Adds the copies, given the names of the forward's outputs. Returns the wanted parts that the model lacks.

    What the model's own activation checkpoints compute is always among them.
    """
    nodes = list(model.graph)
    end = 1 + max(index for index, node in enumerate(nodes) if any(value.name in results for value in node.outputs))
    forward, backward = nodes[:end], nodes[end:]
    attentions = [index for index, node in enumerate(forward) if _is_attention(node)]
    chains = _chains(forward)
    gelus = [chain for chain in chains.values() if _is_gelu(chain)]
    gelus += [[node, *chains.get(node.outputs[0], [])] for node in forward if _is_gated_gelu(node)]
    dropped = _inside_checkpoints(forward)
    if wanted.layers:
        layers = list(itertools.pairwise(_layer_starts(forward, attentions)))
        for start, stop in layers[: wanted.layer_count or None]:
            read_later = {value for node in forward[stop:] for value in node.inputs}
            dropped.update(value for value in _results(forward[start:stop]) if value not in read_later)
    if wanted.gelu:
        dropped.update(_results(itertools.chain(*gelus)))
    if wanted.attention_dropout:
        from_noise = set(_results(chains[None]))
        for index in attentions:
            chain = chains.get(forward[index].outputs[0], [])
            dropped.update(_results(chain), _results(_ancestors(chain, within=from_noise)))
    _copy_for(model.graph, forward, backward, dropped)
    asked = {
        "transformer layers before the last": wanted.layers and len(attentions) < 2,
        "GELUs": wanted.gelu and not gelus,
        "attention dropout": wanted.attention_dropout and not attentions,
    }
    return [part for part, is_missing in asked.items() if is_missing]


def _inside_checkpoints(forward: Sequence[ir.Node]) -> set[ir.Value]:
    """Returns the results that the forward pass reads only within the checkpoint that has computed them."""
    names: dict[ir.Node | None, str] = {}
    for node in forward:
        name = checkpoint_of(node)
        names[node] = next(filter(None, map(names.get, node.predecessors())), "") if name is None else name
    read_outside = {
        value
        for node in forward
        for value in dataflow.read_by(node)
        if names.get(value.producer()) != names[node] and node.op_type not in traits.SIZE_READERS
    }
    return set(_results(node for node in forward if names[node])) - read_outside


def _is_attention(node: ir.Node) -> bool:
    shape = node.outputs[0].shape
    return node.op_type == "Attention" or (node.op_type == "Softmax" and (shape is None or shape.rank() > 2))


def _is_gelu(chain: Sequence[ir.Node]) -> bool:
    """Tells whether the chain has a GELU: one node, or written out with erf or tanh."""
    kinds = {node.op_type for node in chain}
    return not kinds.isdisjoint(_GELUS) or "Erf" in kinds or {"Tanh", "Add", "Mul"} <= kinds


def _is_gated_gelu(node: ir.Node) -> bool:
    return node.op_type == "GatedUnit" and attribute(node, "curve") != GateCurve.SILU


def _results(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    """Yields the results that may be dropped. Sizes stay, since a copy of their node would keep what it measures."""
    for node in nodes:
        if node.op_type not in traits.SIZE_READERS and not dataflow.subgraphs_of(node):
            yield from (value for value in node.outputs if not value.is_graph_output())


def _chains(forward: Sequence[ir.Node]) -> dict[ir.Value | None, list[ir.Node]]:
    """Groups cheap nodes by the one tensor that they follow from. Under None are those of noise and sizes alone."""
    roots: dict[ir.Value, ir.Value | None] = {}

    def root_of(value: ir.Value | None) -> ir.Value | None:
        if value is None or value.is_initializer() or has_role(value, Role.NOISE) or value.name == NOISE_KEYS:
            return None
        return roots.get(value, value)

    chains = defaultdict(list)
    for node in forward:
        found = set() if node.op_type in traits.SIZE_READERS else set(map(root_of, node.inputs)) - {None}
        if not found or (len(found) == 1 and node.op_type in _CHEAP):
            root = found.pop() if found else None
            roots.update(dict.fromkeys(node.outputs, root))
            chains[root].append(node)
    return chains


def _layer_starts(forward: Sequence[ir.Node], attentions: Sequence[int]) -> list[int]:
    """Returns the last place before each attention with the fewest tensors in flight: the residual stream."""
    last_read = {value: index for index, node in enumerate(forward) for value in node.inputs}
    ends: list[int] = []  # sorted: where each floating tensor in flight is read for the last time
    in_flight = []
    for index, node in enumerate(forward):
        del ends[: bisect.bisect_left(ends, index)]
        in_flight.append(len(ends))
        for value in node.outputs:
            if value in last_read and (value.dtype is None or value.dtype.is_floating_point()):
                bisect.insort(ends, last_read[value])
    starts = []
    for previous, attention in itertools.pairwise([-1, *attentions]):
        starts.append(min(range(attention, previous, -1), key=lambda at: max(in_flight[at], 1)))
    return starts


def _ancestors(nodes: Iterable[ir.Node], within: set[ir.Value]) -> set[ir.Node]:
    """Returns the nodes that lead to these by way of the given values."""
    inputs = [value for node in nodes for value in node.inputs if value in within]
    return dataflow.producers(dataflow.upstream(inputs, only=within.__contains__, subgraphs=False))


def _copy_for(graph: ir.Graph, forward: Sequence[ir.Node], backward: Sequence[ir.Node], dropped: set[ir.Value]) -> None:
    """Puts a copy of whatever computes a dropped value right before its first reader in the backward pass."""
    op = Builder(graph)
    places = {node: index for index, node in enumerate(forward)}
    copies: dict[ir.Value | None, ir.Value] = {}
    for reader, front in zip(backward, _fronts(forward, backward), strict=True):
        if reader.op_type in traits.SIZE_READERS:  # the runtime runs these as early as it can
            continue
        op.cursor = reader
        ancestors = sorted(_ancestors([reader], within=dropped), key=places.__getitem__)
        made: set[ir.Value] = set()
        for node in ancestors:
            inputs = [copies.get(value, value) for value in node.inputs]
            variable = [index for index, value in enumerate(inputs) if value is not None and not value.is_initializer()]
            if variable and made.isdisjoint(inputs):
                inputs[variable[0]] = _after(op, inputs[variable[0]], front)
            copy = _copied(node, inputs)
            reader.prepend(copy)
            made.update(copy.outputs)
            copies.update((old, new) for old, new in zip(node.outputs, copy.outputs, strict=True) if old in dropped)
            dropped.difference_update(node.outputs)
        for index, value in enumerate(reader.inputs):
            if value in copies:
                reader.replace_input_with(index, copies[value])


def _copied(node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
    outputs = [ir.Value(name=v.name and f"{v.name}/again", type=v.type, shape=v.shape) for v in node.outputs]
    name = node.name and f"{node.name}/again"
    copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=name)
    copy.metadata_props.update(node.metadata_props)
    return copy


def _fronts(forward: Sequence[ir.Node], backward: Sequence[ir.Node]) -> list[ir.Value]:
    """Returns how far the pass has come at each backward node: the earlier value with the longest chain behind it."""
    depths: dict[ir.Value | None, int] = defaultdict(int)
    front = forward[0].outputs[0]
    fronts = []
    for node in (*forward, *backward):
        fronts.append(front)
        depth = 0 if node.op_type in traits.SIZE_READERS else 1 + max(map(depths.__getitem__, node.inputs), default=0)
        for value in filter(is_used, node.outputs):
            depths[value] = depth
            if depth > depths[front] and isinstance(value.type, ir.TensorType):
                front = value
    return fronts[len(forward) :]


def _after(op: Builder, value: ir.Value | None, event: ir.Value) -> ir.Value | None:
    """Returns a view of the value that exists only once `event` does.

    Order alone would not hold a copy back: while a GPU waits for a transfer, the runtime runs any node that is ready.
    """
    if value is None or not isinstance(value.type, ir.TensorType):
        return value
    shape = op.Add(op.Shape(value), op.Mul(op.Size(event), 0))
    return op.typed_as(op.Reshape(value, shape, allowzero=1), value)
