"""The names of a program's ports. Every call needs them, and spelling them anew would cost more than a small model."""

from collections.abc import Iterable

from ort_trainer._graph.ports import Port, Role
from ort_trainer._runtime.split_program import SplitProgram


class CallPorts:
    def __init__(self, program: SplitProgram) -> None:
        graph = program.forward
        split = program.split
        self.state = _names(Role.STATE, program.state)
        self.batch = _names(Role.BATCH, range(len(graph.guards.shapes)))
        self.outputs = _names(Role.OUTPUT, range(graph.output_count))
        self.differentiable = _names(Role.OUTPUT, split.differentiable)
        self.cotangents = dict(zip(split.differentiable, _names(Role.COTANGENT, split.differentiable), strict=True))
        # By position among those: for each that has any, the others that it is computed from. The latest come first.
        position = {index: rank for rank, index in enumerate(split.differentiable)}
        by_count = sorted(enumerate(split.feeders), key=lambda pair: -len(pair[1]))
        self.feeders = {rank: [position[index] for index in others] for rank, others in by_count if others}
        self.next = _names(Role.NEXT, graph.written)
        self.edited = {index: Port(Role.OUTPUT, graph.output_count + index).name for index in split.edited_inputs}
        # The inputs that get gradients.
        self.trained = _names(Role.STATE, (name for name in program.state if name in graph.trainable))
        self.sources = self.trained + _names(Role.BATCH, split.inputs)
        # The inputs that the call itself overwrites, or else the next one.
        changing = [*graph.written, *filter(None, [graph.varying_numbers])]
        self.changing = _names(Role.STATE, changing) + _names(Role.BATCH, split.edited_inputs)


def _names(role: Role, keys: Iterable[str | int]) -> list[str]:
    return [Port(role, key).name for key in keys]
