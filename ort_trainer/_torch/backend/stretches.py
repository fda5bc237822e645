"""Works out what a stretch of a graph's operations takes and gives, if it runs in the runtime."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from ort_trainer._torch.backend.graph import Operation, tensors_among
from ort_trainer._torch.backend.roles import Role
from ort_trainer._torch.backend.values import NumberValue, TensorValue, Value


@dataclass(frozen=True)
class Stretch:
    """The runtime's results have memory of their own. So the views among them are made afterwards, in PyTorch."""

    inputs: list[Value]
    sizes: dict[Value, tuple[TensorValue, int]]  # the integers that it needs, and that are a size of an input
    inside: list[Operation]
    outputs: list[Value]
    afterwards: list[Operation]

    @property
    def place(self) -> Hashable:
        """Where it begins and ends in the user's code."""
        return self.inside[0].location, self.inside[-1].location

    def written_memory(self) -> set[int | None]:
        values = (value for operation in self.inside for value in tensors_among(operation.operands + operation.results))
        return {value.memory for value in values if value.is_written}

    def cloned_memory(self) -> set[int | None]:
        """A program has no copies, so its backward pass would read the original."""
        return {
            value.memory for operation in filter(_copies, self.inside) for value in tensors_among(operation.operands)
        }

    def leads_to_a_loss(self) -> bool:
        """Tells whether the gradients of its scalar outputs pass through all that gives any output a gradient.

        A build for those alone then finds each operation that has no gradient, before any backward pass would.
        """
        learned = [value for value in tensors_among(self.outputs) if value.requires_grad]
        return self._sources_of([value for value in learned if value.sizes == ()]) == self._sources_of(learned)

    def _sources_of(self, results: Sequence[TensorValue]) -> set[int | None]:
        """Returns the memory of the tensors that gradients reach from these."""
        reached = {value.memory for value in results}
        for operation in reversed(self.inside):
            targets = tensors_among(operation.results or operation.operands[:1])
            if any(value.memory in reached and value.requires_grad for value in targets):
                reached |= {value.memory for value in tensors_among(operation.operands) if value.requires_grad}
        return reached

    def key(self) -> Hashable:
        """Returns what two stretches share only if one program serves both."""
        numbers: dict[Value, int] = {}

        def number(value: Value) -> Hashable:
            return numbers.setdefault(value, len(numbers))

        def port(value: Value) -> Hashable:
            if not isinstance(value, TensorValue):
                return number(value)
            return number(value), value.dtype, value.order

        return (
            tuple(map(port, self.inputs)),
            tuple((number(size), number(tensor), axis) for size, (tensor, axis) in self.sizes.items()),
            tuple((op.signature(number), *(x.dtype for x in tensors_among(op.results))) for op in self.inside),
            tuple(map(port, self.outputs)),
        )


def stretch_of(
    operations: Sequence[Operation], roles: Mapping[Operation, Role], used_later: Collection[Value]
) -> Stretch:
    made = {value for operation in operations for value in operation.results}
    afterwards, wanted = _afterwards(operations, roles, made.intersection(used_later))
    outputs = [value for operation in operations for value in operation.results if value in wanted]
    inside = _inside(operations, roles, set(outputs))
    needed = list(dict.fromkeys(value for operation in inside for value in operation.operands if value not in made))
    axes = {
        size: (tensor, axis)
        for tensor in reversed(tensors_among(needed))
        for axis, size in enumerate(tensor.sizes or ())
        if isinstance(size, str)
    }
    sizes: dict[Value, tuple[TensorValue, int]] = {
        value: axes[value.formula] for value in needed if isinstance(value, NumberValue) and value.formula in axes
    }
    # Tensors come first, so that their positions do not depend on how the numbers are passed.
    inputs = sorted((value for value in needed if value not in sizes), key=lambda x: not isinstance(x, TensorValue))
    return Stretch(inputs, sizes, inside, outputs, afterwards)


def _afterwards(
    operations: Sequence[Operation], roles: Mapping[Operation, Role], wanted: set[Value]
) -> tuple[list[Operation], set[Value]]:
    """Returns the operations to run after the program, and the values that are then wanted of the program."""
    made_tensors = {value for operation in operations for value in tensors_among(operation.results)}
    computed = (operation for operation in operations if roles[operation] is Role.COMPUTES)
    own_memory = {value.memory for operation in computed for value in tensors_among(operation.results)}
    chosen = []
    for operation in reversed(operations):
        role = roles[operation]
        is_wanted = role is Role.FREE and not wanted.isdisjoint(operation.results)
        # Asking for a size is no reason to bring a whole tensor out.
        measures = not tensors_among(operation.results) and not made_tensors.isdisjoint(operation.operands)
        is_wanted = is_wanted and not measures and not _detaches_alone(operation, wanted, own_memory)
        if role in (Role.GRAD_MODE, Role.DEFERRED) or is_wanted:
            chosen.append(operation)
            wanted = wanted.difference(operation.results).union(operation.operands)
    return chosen[::-1], wanted


def _copies(operation: Operation) -> bool:
    return operation.name in ("clone", "copy_", "tensor") or bool(operation.kwargs.get("copy"))


def _detaches_alone(operation: Operation, wanted: set[Value], own_memory: set[int | None]) -> bool:
    """Tells whether its result is all that is wanted of that memory, which then needs no backward pass."""
    if operation.name != "detach" or not (results := tensors_among(operation.results)):
        return False
    sharing = [value for value in tensors_among(list(wanted)) if value.memory == results[0].memory]
    return results[0].memory in own_memory and sharing == results


def _inside(operations: Sequence[Operation], roles: Mapping[Operation, Role], wanted: set[Value]) -> list[Operation]:
    chosen = []
    for operation in reversed(operations):
        role = roles[operation]
        if role in (Role.COMPUTES, Role.GRAD_MODE) or not wanted.isdisjoint(operation.results):
            chosen.append(operation)
            wanted.update(operation.operands)
    return chosen[::-1]
