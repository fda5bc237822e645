"""A bundle's update graph. It takes in one micro-batch, and makes the choices that `TrainState.commit` makes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.update.algorithms import Algorithm, Group
from ort_trainer._compile.update.builder import Clipping, UpdateBuilder, gradient_scale
from ort_trainer._compile.update.numbers import DOUBLE, Traced
from ort_trainer._deploy.bundle import layout
from ort_trainer._deploy.bundle.state import Moments, State
from ort_trainer._graph import add_input, is_floating, is_used, new_model, passes
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.size_checks import named

_FLOAT = ir.DataType.FLOAT
_Values = dict[str, ir.Value]  # by the name of a state tensor


@dataclass
class TrainedGroup:
    algorithm: Algorithm
    settings: Group
    scheduled: list[str]  # the settings that have a column in the state
    members: dict[str, Moments]
    clipping: Clipping | None


def update_graph(groups: list[TrainedGroup], written: Mapping[str, str], state: State, reduction: str) -> ir.Model:
    """Returns a model with the output `next/<name>` for each state tensor that can change."""
    model = new_model()
    graph = model.graph
    op = Builder(graph)
    now = {name: state.add_input(graph, name) for name in state.tensors}
    for name, value in now.items():
        if layout.is_column(name, state.tensors[name].shape):
            value.shape = ir.Shape([f"{name}/length"])

    def given(name: str, like: str) -> ir.Value:
        return Builder.typed_as(add_input(graph, name, _FLOAT, []), now[like])

    # The key of each weight's gradient, or of its sum over the accumulation window.
    totals = {name: Port(Role.GRADIENT, name).name for group in groups for name in group.members}
    stages = UpdateBuilder(op, now | {key: given(key, layout.MODEL + name) for name, key in totals.items()})
    following = _new_buffers(op, {key: given(name, key) for name, key in written.items()}, now)
    edited = now | following  # an update starts from what the forward pass has made of a weight
    count = op.constant(1)
    closes = op.constant(True, ir.DataType.BOOL)
    if layout.WINDOW_COUNT in now:
        stages.accumulate([(layout.SUMS + name, key) for name, key in totals.items()])
        totals = {name: layout.SUMS + name for name in totals}
        count = op.Add(now[layout.WINDOW_COUNT], 1)
        closes = op.GreaterOrEqual(count, now[layout.WINDOW_LENGTH])
        kept = stages.written | {layout.WINDOW_COUNT: count}
        following |= _choose(op, closes, lambda inner: {key: inner.zeros_like(now[key]) for key in kept}, kept)
    divisor = op.cast(count if reduction == "mean" else op.constant(1), DOUBLE)
    norm = stages.norm(list(totals.values()), Traced(op, divisor)).value
    is_finite = op.Less(norm, math.inf)
    applies = op.And(closes, is_finite)
    gradients = {name: stages.read(key) for name, key in totals.items()}
    following |= _choose(op, applies, lambda inner: _updated(inner, groups, edited, gradients, norm, divisor), edited)
    following[layout.ALL_FINITE] = op.Or(applies, op.And(now[layout.ALL_FINITE], is_finite))
    following[layout.STEP] = op.Add(now[layout.STEP], 1)
    for name, value in following.items():
        op.output(Port(Role.NEXT, name).name, Builder.typed_as(value, now[name]))
    _remove_unused(model)
    return model


def _new_buffers(op: Builder, proposed: _Values, now: _Values) -> _Values:
    """Returns the proposed values, or the present ones for all if one would not be finite."""
    faults = [op.ReduceSum(op.cast(op.Sub(x, x), _FLOAT), keepdims=0) for x in proposed.values() if is_floating(x)]
    if not faults:
        return dict(proposed)
    return _choose(op, op.Equal(op.Sum(*faults), 0.0), lambda _: proposed, now)


def _updated(
    op: Builder, groups: list[TrainedGroup], now: _Values, gradients: _Values, norm: ir.Value, divisor: ir.Value
) -> _Values:
    """Returns the state tensors that an update changes."""
    position = _checked_position(op, now)
    new = {layout.NORM: norm, layout.POSITION: op.Add(position, 1), layout.UPDATES: op.Add(now[layout.UPDATES], 1)}
    stages = UpdateBuilder(op, now | {Port(Role.GRADIENT, name): value for name, value in gradients.items()})
    for index, group in enumerate(groups):
        moving = {key: _entry(op, now[layout.setting(index, key)], position) for key in group.scheduled}
        new.setdefault(layout.RATE, moving["lr"].value)
        settings: dict[str, Any] = {**group.settings, **moving}
        if "betas" in settings:
            settings["betas"] = tuple(moving.get(f"beta{n}", beta) for n, beta in enumerate(settings["betas"], 1))
        scale = gradient_scale(Traced(op, norm), Traced(op, divisor), group.clipping)
        for name, moments in group.members.items():
            step: Any = 1
            if moments.count is not None:
                step = Traced(op, op.cast(op.Squeeze(now[moments.count]), DOUBLE))
                new[moments.count] = op.Add(now[moments.count], 1)
            row = Port(Role.GRADIENT, name), layout.MODEL + name, *moments.slots
            stages.apply(group.algorithm, group.algorithm.all_scalars(settings, step, scale), [row])
    return new | stages.written


def _checked_position(op: Builder, now: _Values) -> ir.Value:
    """Returns the position in the schedule. The run fails if that has ended."""
    position = now[layout.POSITION]
    if layout.LIMIT not in now:
        return position
    is_over = op.cast(op.GreaterOrEqual(position, now[layout.LIMIT]), INT64)
    return op.Add(position, named(op.Gather([0], is_over), "the_exported_learning_rate_schedule_has_ended"))


def _entry(op: Builder, column: ir.Value, position: ir.Value) -> Traced:
    """Returns a column's entry. The last one holds for all later updates."""
    return Traced(op, op.Gather(column, op.Min(position, op.Sub(op.Size(column), 1))))


def _choose(op: Builder, condition: ir.Value, then: Callable[[Builder], _Values], otherwise: _Values) -> _Values:
    """Adds an `If`, which unlike `Where` computes only the side that is taken."""
    branches = {name: op.subgraph(name) for name in ("then_branch", "else_branch")}
    chosen = then(branches["then_branch"])
    for inner, values in zip(branches.values(), (chosen, otherwise), strict=True):
        for key in chosen:
            result = values[key]
            if result.producer() is None or result.graph is not inner.graph or result.is_graph_output():
                result = inner.Identity(result)
            inner.graph.outputs.append(Builder.typed_as(result, otherwise[key]))
    node = ir.node("If", [condition], {name: inner.graph for name, inner in branches.items()}, num_outputs=len(chosen))
    op.graph.append(node)
    return {key: Builder.typed_as(result, otherwise[key]) for key, result in zip(chosen, node.outputs, strict=True)}


def _remove_unused(model: ir.Model) -> None:
    passes.prune(model)
    for branch in model.graph.subgraphs():  # pruning leaves their constants, of which the runtime warns
        for constant in [value for value in branch.initializers.values() if not is_used(value)]:
            del branch.initializers[str(constant.name)]
    passes.remove_unused_inputs(model)
