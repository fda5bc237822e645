"""The roles of a graph's inputs and outputs.

Every input and output of a forward graph or a step graph is named after its port. So the roles survive each pass and
a round trip through a file, and a user's own name appears only as a key, where it cannot be mistaken for a role.
"""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir


class Role(enum.Enum):
    STATE = "state"  # an input: a weight or a buffer, by its name
    BATCH = "input"  # an input: a tensor of the batch, by its position
    NOISE = "noise"  # an input: the random draws of one site, by its position
    SETTING = "setting"  # an input that the trainer sets for each run, such as the loss scale
    OUTPUT = "output"  # an output that a step returns, by its position
    NEXT = "next"  # an output: the new value of a state tensor, by its name
    GRADIENT = "gradient"  # an output: the gradient of a weight, by its name
    PARTIAL = "partial"  # an output that a gradient is summed from in place, by a number, "/" and the weight's name
    STATUS = "status"  # an output that the trainer reads after each run, such as the gradients' norm
    REACHED = "reached"  # an output of the backward pass: which of the gradients behind gates exist in this run
    # Only a split step has these.
    COTANGENT = "cotangent"  # an input: the gradient of an output, by that output's position
    INPUT_GRADIENT = "input_gradient"  # an output: the gradient of a tensor of the batch, by its position
    SAVED = "saved"  # an output of the forward pass and an input of the backward pass, by a hash of its formula


class Port(NamedTuple):
    role: Role
    key: str | int

    @property
    def name(self) -> str:
        """The name of the graph's value."""
        return f"{self.role.value}/{self.key}"


_ROLES = {role.value: role for role in Role}
_NUMBERED = (Role.BATCH, Role.NOISE, Role.OUTPUT, Role.COTANGENT, Role.INPUT_GRADIENT)
GRADIENT_ROLES = (Role.GRADIENT, Role.PARTIAL, Role.INPUT_GRADIENT, Role.REACHED)


def port_of(value: ir.Value) -> Port | None:
    """Returns the value's port, or None if it is no input or output of a graph."""
    prefix, _, key = str(value.name).partition("/")
    role = _ROLES.get(prefix)
    if role is None or not (value.is_graph_input() or value.is_graph_output()):
        return None
    return Port(role, int(key) if role in _NUMBERED else key)


def has_role(value: ir.Value, *roles: Role) -> bool:
    port = port_of(value)
    return port is not None and port.role in roles


def by_name(graph: ir.Graph, role: Role) -> dict[str, ir.Value]:
    """Returns the graph's inputs or outputs of this role, by their keys."""
    return {str(port.key): value for port, value in _ports(graph, role)}


def by_position(graph: ir.Graph, role: Role) -> dict[int, ir.Value]:
    """Returns the graph's inputs or outputs of a numbered role, by their positions."""
    return {int(port.key): value for port, value in _ports(graph, role)}


def with_role(names: Iterable[str], role: Role) -> dict[str, str]:
    """Returns those names of inputs and outputs that have this role, by their keys."""
    prefix = Port(role, "").name
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def _ports(graph: ir.Graph, role: Role) -> list[tuple[Port, ir.Value]]:
    found = ((port_of(value), value) for value in (*graph.inputs, *graph.outputs))
    return [(port, value) for port, value in found if port is not None and port.role is role]
