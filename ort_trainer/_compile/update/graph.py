"""The graph that takes in one micro-batch as `Progress.commit` does: accumulation, clipping, schedule and optimizer."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.update.algorithms import Algorithm, Group
from ort_trainer._compile.update.multi_tensor import Scalars
from ort_trainer._compile.update.numbers import DOUBLE, Traced, as_value
from ort_trainer._deploy.bundle import layout
from ort_trainer._deploy.bundle.state import Moments, State
from ort_trainer._graph import add_input, is_floating, is_used, new_model, passes
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._graph.size_checks import named

_FLOAT = ir.DataType.FLOAT
_Values = dict[str, ir.Value]  # by the name of a state tensor


@dataclass
class TrainedGroup:
    algorithm: Algorithm
    settings: Group
    scheduled: list[str]  # the settings that have a column in the state
    members: dict[str, Moments]
    # The gradients' norm is cut to the limit. The margin is added to the norm first, as in `clip_grad_norm_`.
    norm_limit: float
    norm_margin: float


def update_graph(groups: list[TrainedGroup], written: Mapping[str, str], state: State, reduction: str) -> ir.Model:
    """Its outputs are `next/<name>` for each state tensor that can change."""
    model = new_model()
    graph, op = model.graph, Builder(model.graph)
    now = {name: state.add_input(graph, name) for name in state.tensors}
    for value in now.values():
        if str(value.name).startswith("schedule/") and value.shape:  # the user may put in columns of any length
            value.shape = ir.Shape([f"{value.name}/length"])

    def given(name: str, like: str) -> ir.Value:
        return Builder.typed_as(add_input(graph, name, _FLOAT, []), now[like])

    sums = {name: given(f"gradient/{name}", f"model/{name}") for group in groups for name in group.members}
    following = _new_buffers(op, {key: given(name, key) for name, key in written.items()}, now)
    count, closes = op.constant(1), op.constant(True, ir.DataType.BOOL)
    if layout.WINDOW_COUNT in now:
        sums = {name: op.Add(now[layout.SUMS + name], gradient) for name, gradient in sums.items()}
        count = op.Add(now[layout.WINDOW_COUNT], 1)
        closes = op.GreaterOrEqual(count, now[layout.WINDOW_LENGTH])
        window = {layout.SUMS + name: total for name, total in sums.items()} | {layout.WINDOW_COUNT: count}
        following |= _choose(op, closes, lambda inner: {key: inner.zeros_like(now[key]) for key in window}, window)
    divisor = op.cast(count if reduction == "mean" else op.constant(1), DOUBLE)
    # In float64, the squares of finite gradients cannot overflow.
    squares = [op.ReduceSumSquare(op.cast(total, DOUBLE), keepdims=0) for total in sums.values()]
    norm = op.Div(op.Sqrt(functools.reduce(op.Add, squares)), divisor)
    is_finite = op.Less(norm, math.inf)
    applies = op.And(closes, is_finite)
    following |= _choose(op, applies, lambda inner: _updated(inner, groups, now, sums, norm, divisor), now)
    following[layout.ALL_FINITE] = op.Or(applies, op.And(now[layout.ALL_FINITE], is_finite))
    following[layout.STEP] = op.Add(now[layout.STEP], 1)
    for name, value in following.items():
        op.output(f"next/{name}", Builder.typed_as(value, now[name]))
    passes.prune(model)
    for branch in graph.subgraphs():  # pruning leaves their constants, of which the runtime warns
        for constant in [value for value in branch.initializers.values() if not is_used(value)]:
            del branch.initializers[str(constant.name)]
    for value in [value for value in graph.inputs if not is_used(value)]:
        graph.inputs.remove(value)
    return model


def _new_buffers(op: Builder, proposed: _Values, now: _Values) -> _Values:
    """If one would not be finite, all keep their values."""
    faults = [op.ReduceSum(op.cast(op.Sub(x, x), _FLOAT), keepdims=0) for x in proposed.values() if is_floating(x)]
    return _choose(op, op.Equal(op.Sum(*faults), 0.0), lambda _: proposed, now) if faults else dict(proposed)


def _updated(
    op: Builder, groups: list[TrainedGroup], now: _Values, sums: _Values, norm: ir.Value, divisor: ir.Value
) -> _Values:
    position = _checked_position(op, now)
    new = {layout.NORM: norm, layout.POSITION: op.Add(position, 1), layout.UPDATES: op.Add(now[layout.UPDATES], 1)}
    for index, group in enumerate(groups):
        moving = {key: _entry(op, now[layout.setting(index, key)], position) for key in group.scheduled}
        new.setdefault(layout.RATE, moving["lr"].value)
        settings: dict[str, Any] = {**group.settings, **moving}
        if "betas" in settings:
            settings["betas"] = tuple(moving.get(f"beta{n}", beta) for n, beta in enumerate(settings["betas"], 1))
        scale = _clipping(op, norm, group) / Traced(op, divisor)
        scale *= -1 if settings.get("maximize") else 1
        for name, moments in group.members.items():
            step: Any = 1
            if moments.count is not None:
                step = Traced(op, op.cast(op.Squeeze(now[moments.count]), DOUBLE))
                new[moments.count] = op.Add(now[moments.count], 1)
            scalars = _scalars(op, group.algorithm.all_scalars(settings, step, scale))
            keys = [f"model/{name}", *moments.slots]
            _, *results = group.algorithm.emit(op, scalars, sums[name], *(now[key] for key in keys))
            new |= {key: result for key, result in zip(keys, results, strict=True) if result is not None}
    return new


def _scalars(op: Builder, numbers: Mapping[str, Any]) -> Scalars:
    return Scalars(lambda key: as_value(op, numbers[key], _FLOAT))


def _checked_position(op: Builder, now: _Values) -> ir.Value:
    position = now[layout.POSITION]
    if layout.LIMIT not in now:
        return position
    is_over = op.cast(op.GreaterOrEqual(position, now[layout.LIMIT]), INT64)
    return op.Add(position, named(op.Gather([0], is_over), "the_exported_learning_rate_schedule_has_ended"))


def _entry(op: Builder, column: ir.Value, position: ir.Value) -> Traced:
    """The last one holds for all later updates."""
    return Traced(op, op.Gather(column, op.Min(position, op.Sub(op.Size(column), 1))))


def _clipping(op: Builder, norm: ir.Value, group: TrainedGroup) -> Any:
    if group.norm_limit == math.inf:
        return 1.0
    padded = op.Add(norm, group.norm_margin)
    return Traced(op, op.Where(op.Greater(padded, group.norm_limit), op.Div(group.norm_limit, padded), 1.0))


def _choose(op: Builder, condition: ir.Value, then: Callable[[Builder], _Values], otherwise: _Values) -> _Values:
    """An `If`, which unlike `Where` computes only the side that is taken."""
    branches = {name: op.subgraph(name) for name in ("then_branch", "else_branch")}
    chosen = then(branches["then_branch"])
    for inner, values in zip(branches.values(), (chosen, otherwise), strict=True):
        for key in chosen:
            is_own = values[key].producer() is not None and values[key].graph is inner.graph
            result = values[key] if is_own and not values[key].is_graph_output() else inner.Identity(values[key])
            inner.graph.outputs.append(Builder.typed_as(result, otherwise[key]))
    node = ir.node("If", [condition], {name: inner.graph for name, inner in branches.items()}, num_outputs=len(chosen))
    op.graph.append(node)
    return {key: Builder.typed_as(result, otherwise[key]) for key, result in zip(chosen, node.outputs, strict=True)}
