"""Reads from a trace what a caller's autograd has to know of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from ort_trainer._graph.forward import Split
from ort_trainer._graph.passes import refuse
from ort_trainer._graph.ports import Port, Role
from ort_trainer._torch.capture.functional_model import FunctionalModel, Result
from ort_trainer._torch.tracing.tracer import Tracer
from ort_trainer._torch.tracing.values import Value


def split_for_caller(
    functional: FunctionalModel,
    tracer: Tracer,
    state: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    result: Result,
    outputs: dict[Port, Value],
) -> tuple[Split, frozenset[str]]:
    """Adds the edited inputs to the `outputs`. Returns the split, and the state that any output's gradient reaches."""
    caller = functional.caller
    assert caller is not None
    after = enumerate(map(tracer.value_of, result.inputs))
    edited = {index: value for index, value in after if tracer.is_changed(result.inputs[index], inputs[index])}
    outputs |= {Port(Role.OUTPUT, len(result.outputs) + index): value for index, value in edited.items()}
    reached = tracer.recorder.upstream(outputs.values(), only=lambda value: value.is_differentiable)
    functional.python.cut_buffers = _cut_buffers(functional, tracer, state, result, reached)
    differentiable = {int(port.key): value for port, value in outputs.items() if value.is_differentiable}
    split = Split(
        seeded=result.seeded,
        differentiable=tuple(differentiable),
        inputs=tuple(index for index in caller.differentiated if tracer.value_of(inputs[index]) in reached),
        edited_inputs=tuple(edited),
        weights=caller.weights,
        feeders=_feeders(tracer, differentiable),
    )
    return split, frozenset(name for name in functional.trainable if tracer.value_of(state[name]) in reached)


def _feeders(tracer: Tracer, outputs: Mapping[int, Value]) -> tuple[tuple[int, ...], ...]:
    """Returns for each output the others that its gradient reaches."""
    behind: dict[Value, frozenset[int]] = defaultdict(frozenset)  # the outputs that a value is, or is computed from
    for index, value in outputs.items():
        behind[value] |= {index}
    for call in tracer.recorder.calls:
        found = frozenset[int]().union(*(behind[operand] for operand in call.operands() if isinstance(operand, Value)))
        behind.update({result: behind[result] | found for result in call.results if result.is_differentiable})
    return tuple(tuple(sorted(behind[value] - {index})) for index, value in outputs.items())


def _cut_buffers(
    functional: FunctionalModel, tracer: Tracer, state: Mapping[str, Tensor], result: Result, reached: set[Value]
) -> list[str]:
    """Returns the state whose new value has a gradient. Refuses it if that gradient would come from a later call."""
    before = {name: tracer.value_of(tensor) for name, tensor in state.items()}
    after = {name: tracer.value_of(tensor) for name, tensor in result.state.items()}
    buffers = [name for name in state if name not in functional.module_state.parameters]
    written = [name for name in buffers if tracer.is_changed(result.state[name], state[name])]
    cut = [name for name in written if after[name].is_differentiable]
    read = tracer.recorder.upstream(reached, only=lambda _: True) if cut else set()
    refuse(
        f"the forward keeps gradients in the buffer {name!r} from one call to the next. Store value.detach(), or pass "
        "that state in and return it."
        for name in written
        if not functional.may_write(name) or (name in cut and before[name] in read)
    )
    return cut
