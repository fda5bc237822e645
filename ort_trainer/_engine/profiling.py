"""Measures a training step, and charges each node to its part of the model. Nothing in here changes the state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from ort_trainer._base.profile import LOSS, ROOT, RUNTIME, UPDATE, Cost, Module, NodeCost, Profile
from ort_trainer._compile.gradients import SQUARED_NORM
from ort_trainer._compile.update.algorithms import Algorithm, Group
from ort_trainer._compile.update.in_place import UpdateGroup, UpdateSpec
from ort_trainer._engine.accumulation import Gradients
from ort_trainer._engine.frontend import Batch
from ort_trainer._engine.programs import Programs
from ort_trainer._engine.weights import Weights
from ort_trainer._graph import ORIGIN, dataflow, origin
from ort_trainer._graph.ports import Role, has_role
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.recording import NodeRecord
from ort_trainer._runtime.runs import Conditions
from ort_trainer._runtime.update import record_update

# The update is measured in parts of about this many elements. That bounds its copies, and is more than a cache holds.
_PART = 1 << 24


def profile_step(programs: Programs, weights: Weights, batch: Batch, conditions: Conditions) -> Profile:
    outcome, records = programs.record(batch, conditions)
    nodes = list(_step_costs(records, programs.frontend.modules()))
    state_bytes = {
        "weights": sum(tensor.nbytes for tensor in weights.refs().values()),
        "gradients": sum(tensor.nbytes for tensor in outcome.gradients.values()),
    }
    optimizer = weights.optimizer
    if optimizer.eager is not None:
        return Profile(nodes, state_bytes, [f"{optimizer.name} makes its own update, which is not measured."])
    state_bytes["optimizer"] = 0
    for members, group in zip(optimizer.members, optimizer.settings(), strict=True):
        algorithm = optimizer.algorithm(group)
        for rows in _parts(weights, members, outcome.gradients):
            state_bytes["optimizer"] += len(algorithm.slots) * sum(weight.nbytes for _, weight in rows)
            nodes += _update_costs(weights, algorithm, group, rows)
    return Profile(nodes, state_bytes)


def _step_costs(records: Sequence[NodeRecord], modules: Mapping[str, Module]) -> Iterator[NodeCost]:
    values = [value for found in records if found.node is not None for value in found.node.outputs]
    forward = _nodes_for(value for value in values if has_role(value, Role.OUTPUT, Role.NEXT))
    backward = _nodes_for(value for value in values if has_role(value, Role.GRADIENT)) - forward
    norm = _nodes_for(value for value in values if value.name == SQUARED_NORM) - forward - backward
    for found in records:
        if found.node in norm:
            yield NodeCost(found.operator, UPDATE, _cost(found, "update"))
        else:
            module = RUNTIME if found.node is None else _module_of(found.node, modules)
            yield NodeCost(found.operator, module, _cost(found, "backward" if found.node in backward else "forward"))


def _nodes_for(values: Iterable[ir.Value]) -> set[ir.Node]:
    return dataflow.producers(dataflow.upstream(values))


def _cost(found: NodeRecord, phase: str) -> Cost:
    time = {f"{phase}_milliseconds": found.milliseconds}
    return Cost(calls=found.calls, written_bytes=found.written_bytes, bytes_at_peak=found.bytes_at_peak, **time)


def _module_of(node: ir.Node, modules: Mapping[str, Module]) -> Module:
    """A node that a pass has added without an origin goes with the nearest one that leads to it."""
    earlier = [node]
    for candidate in earlier:
        if candidate.metadata_props.get(ORIGIN):
            label = origin(candidate)
            return modules.get(label, LOSS if label == "loss_fn" else Module(label))
        earlier += [producer for producer in candidate.predecessors() if producer not in earlier]
    return Module(ROOT)


def _parts(weights: Weights, names: Sequence[str], gradients: Gradients) -> Iterator[list[tuple[TensorRef, TensorRef]]]:
    """Yields this rank's gradients and weights, a few pairs at a time."""
    refs = weights.refs()
    partition = weights.optimizer.partition
    rows: list[tuple[TensorRef, TensorRef]] = []
    size = 0
    for name in filter(gradients.__contains__, names):
        if (weight := partition.part(name, refs[name])).size:
            rows.append((partition.part(name, gradients[name]), weight))
            size += weight.size
        if size >= _PART:
            yield rows
            rows = []
            size = 0
    if rows:
        yield rows


def _update_costs(
    weights: Weights, algorithm: Algorithm, group: Group, rows: Sequence[tuple[TensorRef, TensorRef]]
) -> Iterator[NodeCost]:
    """Updates copies of the weights, from a new optimizer's state."""
    device = weights.device
    tensors: list[TensorRef] = []
    positions = []
    for gradient, weight in rows:
        copy, *slots = (device.empty(weight.shape, weight.dtype) for _ in range(1 + len(algorithm.slots)))
        device.copy([copy], [weight])
        for slot in slots:
            device.fill(slot, 0)
        positions.append(tuple(range(len(tensors), len(tensors) + 2 + len(slots))))
        tensors += [gradient, copy, *slots]
    spec = UpdateSpec(
        shapes=tuple(tensor.shape for tensor in tensors),
        groups=(UpdateGroup(algorithm, tuple(positions)),),
        types=tuple(tensor.dtype for tensor in tensors),
    )
    for found in record_update(device, spec, tuple(tensors), [algorithm.all_scalars(group, 1, 1.0)]):
        yield NodeCost(found.operator, UPDATE, _cost(found, "update"))
