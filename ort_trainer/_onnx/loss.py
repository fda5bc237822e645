"""A loss that is added to a file: what the frontend asks of one, and how its graph joins the file's."""

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from ort_trainer._engine.frontend import Call, Capture
from ort_trainer._graph import ports
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.names import prepare_to_move
from ort_trainer._graph.ports import Role
from ort_trainer._onnx.file import mark_as_state

_SCOPE = "loss_fn/"


class LossBatch(NamedTuple):
    call: Call  # of the step
    outputs: Mapping[str, np.ndarray]  # those of the file that the loss takes
    values: Sequence[ir.Value]  # the same, in a graph where each size is a number or has a name
    labels: Sequence[np.ndarray]


class LossCapture(abc.ABC):
    graph: ForwardGraph  # its batch is the file's outputs, then the label. Its first output is the loss
    live: Capture | None = None  # watches a loss that has tensors or Python state of its own

    @abc.abstractmethod
    def gradients(self, batch: LossBatch) -> dict[str, np.ndarray] | None:
        """Returns trustworthy gradients by the file's outputs, or None if they are not finite."""

    @abc.abstractmethod
    def diagnose(self, batch: LossBatch) -> None:
        """Raises InputError if the loss cannot take the batch."""

    def adopt(self, batch: LossBatch) -> None:  # noqa: B027 (a named loss has nothing to watch)
        """Starts the watch, once the graph has compiled."""

    def assume_less(self) -> bool:
        """Tells, after a failed check, whether the next capture will assume less and so may pass."""
        return False


class Loss(Protocol):
    def situation(self, training: bool) -> Hashable:
        """Returns what a capture depends on, besides the batch and what its `live` watches."""

    def captures(self, batch: LossBatch, training: bool, outdated: Capture | None) -> Iterator[LossCapture]:
        """Yields captures for steps, from the most general to the least. `outdated` is an earlier one's `live`."""

    def capture(self, batch: LossBatch, training: bool) -> LossCapture:
        """Returns a capture for an export, which holds every Python number as a constant. Raises InputError."""


def attach(graph: ir.Graph, loss: ir.Graph, scored: Sequence[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
    """Moves the nodes of a loss into a file's graph, with its state and its NEXT outputs.

    Returns the loss and the new inputs for the label, which the caller must name.
    """
    prepare_to_move(loss, graph, _SCOPE)
    arguments = list(ports.by_position(loss, Role.BATCH).values())
    labels = arguments[len(scored) :]
    state = {name: value for name, value in ports.by_name(loss, Role.STATE).items() if value.uses()}
    switches = [value for value in loss.inputs if ports.port_of(value) is None]
    written = list(ports.by_name(loss, Role.NEXT).values())
    result = loss.outputs[0]
    nodes = list(loss)
    loss.inputs.clear()
    loss.outputs.clear()
    loss.remove(nodes)
    for argument, output in zip(arguments, scored, strict=False):
        _replace_by_node(graph, argument, "Identity", [output])  # so that each side keeps its own names for sizes
    for constant in loss.initializers.values():
        _replace_by_node(graph, constant, "Constant", [], value=constant.const_value)  # lest it be taken for a weight
    for switch in switches:
        switch.replace_all_uses_with(next(value for value in graph.inputs if value.name == switch.name))
    for name, value in state.items():
        mark_as_state(value, name)
    for value in (value for node in nodes for value in node.outputs):
        if value.name and value not in written:
            value.name = f"{_SCOPE}{value.name}"
    graph.inputs.extend([*state.values(), *labels])
    graph.extend(nodes)
    graph.outputs.extend(written)
    graph.opset_imports.update(loss.opset_imports)
    return result, labels


def _replace_by_node(
    graph: ir.Graph, old: ir.Value, op_type: str, inputs: Sequence[ir.Value], **attributes: ir.TensorProtocol | None
) -> None:
    new = ir.Value(name=f"{_SCOPE}{old.name}", type=old.type, shape=old.shape)
    graph.append(ir.node(op_type, inputs, attributes, outputs=[new]))
    old.replace_all_uses_with(new)
