"""The function that Dynamo gets for a graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ort_trainer._torch import compat
from ort_trainer._torch.backend.fallbacks import Fallbacks
from ort_trainer._torch.backend.graph import Environment, Operation, read_graph, substituted
from ort_trainer._torch.backend.pieces import PieceFailure, Pieces
from ort_trainer._torch.backend.plan import Plan, Step


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], pieces: Pieces, fallbacks: Fallbacks
) -> Callable[..., Any]:
    """Builds nothing yet: a build needs real tensors, and the state in which the graph runs."""
    graph = _CompiledGraph(module, example_inputs, pieces, fallbacks)

    def run(*args: Any) -> Any:
        returned = graph.run(*args)
        fallbacks.tell()
        return returned

    return run


class _CompiledGraph:
    def __init__(
        self, module: fx.GraphModule, example_inputs: Sequence[Any], pieces: Pieces, fallbacks: Fallbacks
    ) -> None:
        self._graph = read_graph(module, example_inputs)
        self._pieces = pieces
        self._fallbacks = fallbacks
        self._nested = [operation for operation in self._graph.operations if self._compile_bodies(operation)]
        self._plan: Plan | None = None
        self._noted = 0  # how many refusals the user knows of

    def run(self, *args: Any) -> Any:
        if self._plan is None:
            self._plan = Plan(self._graph, self._pieces, self._nested)
        values = dict(zip(self._graph.inputs, args, strict=True)) | self._graph.constants
        self._run_steps(self._plan, self._plan.steps(), values)
        return substituted(self._graph.returned, values.__getitem__)

    def _run_steps(self, plan: Plan, steps: Iterable[Step], values: Environment) -> None:
        self._note_refusals(plan)
        for step in steps:
            if step.piece is None:
                _run_in_pytorch(step, values)
            elif not plan.refused.keys().isdisjoint(step.operations):  # an earlier step has just failed
                self._run_steps(plan, plan.steps_for(step.span), values)
            elif (failure := _failure_of(step, values)) is not None:
                self._recover(plan, step, failure, values)
            for value in step.dead:
                values.pop(value, None)

    def _recover(self, plan: Plan, step: Step, failure: PieceFailure, values: Environment) -> None:
        if failure.may_be_the_batch:
            _try_on_copies(step, values)
        plan.learn_from(step, failure)
        self._run_steps(plan, plan.steps_for(step.span), values)

    def _note_refusals(self, plan: Plan) -> None:
        if len(plan.refused) != self._noted:
            self._fallbacks.note(plan.refused)
            self._noted = len(plan.refused)

    def _compile_bodies(self, operation: Operation) -> bool:
        """Has a higher-order operator that only calls graphs call ours. Returns whether it is one."""
        if not isinstance(operation.function, compat.HigherOrderOperator) or operation.name not in _CALLERS:
            return False

        def compiled(argument: Any) -> Any:
            if not isinstance(argument, fx.GraphModule):
                return argument
            # A checkpoint runs it again in the backward pass, where Dynamo may be on.
            return torch.compiler.disable(_CompiledGraph(argument, (), self._pieces, self._fallbacks).run)

        operation.function = _CALLERS[operation.name]
        operation.args = tuple(map(compiled, operation.args))
        return True


def _failure_of(step: Step, values: Environment) -> PieceFailure | None:
    assert step.piece is not None
    try:
        step.piece.run(values)
    except PieceFailure as failure:
        return failure
    return None


def _run_in_pytorch(step: Step, values: Environment) -> None:
    for operation in step.operations:
        operation.run(values)


def _try_on_copies(step: Step, values: Environment) -> None:
    """Raises PyTorch's own error if the batch is at fault, as with a label that is out of range."""
    needed = {value for operation in step.operations for value in operation.operands if value in values}
    copies = {
        value: values[value].detach().clone() if isinstance(values[value], torch.Tensor) else values[value]
        for value in needed
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        _run_in_pytorch(step, copies)


def _checkpoint(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Dynamo's own would not draw the same masks again, as it counts on the compiler for that.
    with set_checkpoint_early_stop(False):  # which could leave a region of autocast open
        return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=True)


def _cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


_CALLERS: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": _checkpoint,
    "cond": _cond,
    "invoke_subgraph": lambda body, name, *args: body(*args),
}
