"""Cuts a graph into steps: pieces for the runtime, and operations for PyTorch. It learns from the pieces that fail."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ort_trainer._base.errors import ExportMismatchError
from ort_trainer._torch.backend import roles
from ort_trainer._torch.backend.graph import Graph, Operation, tensors_among, values_in
from ort_trainer._torch.backend.piece_module import kind_of
from ort_trainer._torch.backend.pieces import PieceCall, PieceFailure, Pieces
from ort_trainer._torch.backend.roles import Role
from ort_trainer._torch.backend.stretches import Stretch, stretch_of
from ort_trainer._torch.backend.values import Value

_NOT_PORTABLE = "only tensors and numbers can pass between PyTorch and ONNX Runtime"


@dataclass(eq=False)
class Step:
    span: range  # of the plan's operations
    operations: Sequence[Operation]
    piece: PieceCall | None  # None if PyTorch runs them
    dead: list[Value]  # those that nothing needs afterwards


class Plan:
    def __init__(self, graph: Graph, pieces: Pieces, nested: Sequence[Operation]) -> None:
        """Call it in the state in which the graph starts. The `nested` operations run graphs of their own."""
        self._pieces = pieces
        self._roles = roles.roles_of(graph) | dict.fromkeys(nested, Role.SEPARATES)
        active = [operation for operation in graph.operations if self._roles[operation] is not Role.IDLE]
        self._operations = sorted(active, key=lambda operation: self._roles[operation] is not Role.UNWRAPS)
        self._computing = [operation for operation in active if self._roles[operation] is Role.COMPUTES]
        self._last_uses = {
            value: index for index, one in enumerate(self._operations) for value in (*one.results, *one.operands)
        }
        self._last_uses |= dict.fromkeys(values_in(graph.returned), len(active))
        known = {one: reason for one in self._computing if (reason := pieces.refusals.get(_place_of(one)))}
        self.refused = known | roles.refusals_in(graph, self._roles)
        self._cuts: set[int] = set()  # made to find what is at fault
        self._steps: list[Step] | None = None

    def steps(self) -> list[Step]:
        if self._steps is None:
            self._steps = self.steps_for(range(len(self._operations)))
        return self._steps

    def steps_for(self, span: range) -> list[Step]:
        while True:
            before = len(self.refused), dict(self._roles)
            steps = list(map(self._step, self._spans(span)))
            if (len(self.refused), self._roles) == before:
                return steps

    def learn_from(self, step: Step, failure: PieceFailure) -> None:
        """Refuses the operations that are at fault. If it is not known which, it cuts the piece in two."""
        self._steps = None
        suspects = [index for index in step.span if self._roles[self._operations[index]] is Role.COMPUTES]
        blamed: dict[Hashable, str] = failure.blamed
        if not any(kind_of(self._operations[index]) in blamed for index in suspects):
            if len(suspects) > 1:
                self._cuts.add(suspects[len(suspects) // 2])
                return
            blamed = {kind_of(self._operations[suspects[0]]): _summary(failure)}
        refused = {one: blamed[kind] for one in self._computing if (kind := kind_of(one)) in blamed}
        self.refused |= refused
        self._pieces.refusals |= {_place_of(one): reason for one, reason in refused.items() if one.location}
        self._cuts.clear()

    def _spans(self, span: range) -> Iterator[range]:
        """Yields stretches that compute on one device, and single operations."""
        start = span.start
        device = None
        for index in span:
            operation = self._operations[index]
            role = self._roles[operation]
            if role in (Role.SEPARATES, Role.UNWRAPS) or operation in self.refused:
                yield from filter(None, (range(start, index), range(index, index + 1)))
                start, device = index + 1, None
            elif role is Role.COMPUTES:
                if device is not None and (index in self._cuts or roles.device_of(operation) != device):
                    yield range(start, index)
                    start = index
                device = roles.device_of(operation)
        if start < span.stop:
            yield range(start, span.stop)

    def _step(self, span: range) -> Step:
        operations = self._operations[span.start : span.stop]
        touched = {value for operation in operations for value in (*operation.results, *operation.operands)}
        used_later = {value for value in touched if self._last_uses[value] >= span.stop}
        computing = [one for one in operations if self._roles[one] is Role.COMPUTES and one not in self.refused]
        piece = None
        if not all(map(roles.converts_half, computing)):
            stretch = stretch_of(operations, self._roles, used_later)
            self._refuse_unportable(stretch)
            piece = PieceCall(stretch, roles.device_of(computing[0]), self._pieces)
        return Step(span, operations, piece, list(touched - used_later))

    def _refuse_unportable(self, stretch: Stretch) -> None:
        """Refuses the operations next to a value that cannot cross the piece's border, which then moves."""
        stuck = {value for value in (*stretch.inputs, *stretch.outputs) if not roles.is_portable(value)}
        for operation in stretch.inside:
            if not stuck.isdisjoint((*operation.operands, *operation.results)):
                if self._roles[operation] is Role.COMPUTES:
                    self.refused[operation] = _NOT_PORTABLE
                else:
                    self._roles[operation] = Role.SEPARATES


def _place_of(operation: Operation) -> Hashable:
    tensors = tensors_among(operation.operands)
    return operation.name, operation.location, *[(tensor.dtype, tensor.requires_grad) for tensor in tensors]


def _summary(failure: PieceFailure) -> str:
    """Returns the first problem that the error lists, or else its first line."""
    lines = str(failure).splitlines()
    problem = next((line.removeprefix("  - ") for line in lines if line.startswith("  - ")), None)
    if problem is None:
        return lines[0] if lines else repr(failure.__cause__)
    is_mismatch = isinstance(failure.__cause__, ExportMismatchError)
    return f"it disagrees with PyTorch: {problem}" if is_mismatch else problem.partition(": ")[2] or problem
