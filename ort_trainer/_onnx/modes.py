"""Gives the nodes that mean something else in training that meaning: dropout, statistics, sampling and our notes."""

import itertools
from collections.abc import Callable, Collection

import onnx_ir as ir

from ort_trainer._graph import DOMAIN, UnsupportedNodeError, attribute, is_used, operands, passes, scalar_of, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.notes import GRADIENT, STATISTICS
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.tensor_types import evaluate
from ort_trainer._onnx.file import state_name

_FLOAT = ir.DataType.FLOAT


def uses_batch_statistics(node: ir.Node, statistics: Collection[str]) -> bool:
    """Tells whether the node is a BatchNormalization that trains, given the running statistics that may change."""
    if node.op_type != "BatchNormalization" or node.metadata_props.get(STATISTICS) == "frozen":
        return False
    return all(state_name(value) in statistics for value in operands(node)[3:])


def apply_mode(model: ir.Model, statistics: Collection[str]) -> None:
    """Rewrites a model whose switches are constants. Adds a NEXT output for each of the statistics that it uses."""
    graph = model.graph
    seeds = itertools.count()
    latest: dict[ir.Value, ir.Value] = {}  # a layer that runs twice updates its statistics twice

    def batch_norm(op: Builder, node: ir.Node) -> ir.Value | None:
        if not uses_batch_statistics(node, statistics):
            return None
        x, scale, bias, *running = operands(node)
        attributes = {"epsilon": attribute(node, "epsilon", 1e-5)}
        y, mean, variance = op.node("BatchNormTraining", [x, scale, bias], attributes, outputs=3, domain=DOMAIN)
        mean, variance = (op.high_level("StopGradient", op.typed_as(v, scale), like=scale) for v in (mean, variance))
        count = op.size(op.product([op.dims(x)[0], *op.dims(x)[2:]]), scale.dtype)
        unbiased = op.Mul(variance, op.Div(count, op.Sub(count, 1.0)))  # as PyTorch keeps it
        for state, seen in zip(running, (mean, unbiased), strict=True):
            old = latest.get(state, state)
            new = op.Add(old, op.Mul(op.Sub(seen, old), 1.0 - attribute(node, "momentum", 0.9)))
            if old is not state:
                graph.outputs.remove(old)
            latest[state] = op.typed_as(new, state)
            graph.outputs.append(new)
        return y

    def dropout(op: Builder, node: ir.Node) -> list[ir.Value]:
        x, ratio, mode = operands(node)
        number = evaluate(ratio)
        is_on = evaluate(mode)
        if (is_on is not None and not is_on) or (number is not None and number == 0):
            return [x, op.expand(op.constant(True, ir.DataType.BOOL), op.dims(x))]
        if is_on and number is not None and number < 1 and not any(map(is_used, node.outputs[1:])):
            # The seed is never used. It keeps two sites with the same input from being merged.
            return [op.Dropout(x, op.constant(number, _FLOAT), op.constant(True, ir.DataType.BOOL), seed=next(seeds))]
        ratio = op.Mul(op.cast(op.high_level("StopGradient", ratio, like=ratio), _FLOAT), op.cast(mode, _FLOAT))
        return drop(op, x, ratio, _draw(op, "RandomUniformLike", x))

    rules: dict[str, passes.Rewrite] = {"BatchNormalization": batch_norm, "Dropout": dropout}
    rules |= dict.fromkeys(traits.SAMPLERS, sample)
    rules |= dict.fromkeys(("Identity", "Clip", "Gather"), _noted)
    passes.rewrite(model, rules)
    for state, value in latest.items():
        value.name = Port(Role.NEXT, str(state_name(state))).name


def drop(op: Builder, x: ir.Value, ratio: ir.Value, uniform: ir.Value) -> list[ir.Value]:
    """Adds nodes for the two outputs of a Dropout, given its ratio in float32 and a draw for each element."""
    keep = op.GreaterOrEqual(uniform, ratio)
    return [op.Where(keep, op.Div(x, op.cast(op.Sub(1.0, ratio), x.dtype)), 0.0), keep]


def _draw(op: Builder, op_type: str, like: ir.Value) -> ir.Value:
    return op.node(op_type, [op.zeros(op.dims(like), _FLOAT)])[0]


def sample(op: Builder, node: ir.Node, draw: Callable[[Builder, str, ir.Value], ir.Value] = _draw) -> ir.Value:
    """Rewrites a sampler in terms of the two standard distributions, which are all that the trainer draws from."""
    result = node.outputs[0]
    if node.op_type == "Multinomial":
        raise UnsupportedNodeError("sampling with Multinomial is not built. Sample outside, and pass the result in")
    if node.op_type == "Bernoulli":
        drawn = op.Less(draw(op, "RandomUniformLike", result), op.cast(operands(node)[0], _FLOAT))
    elif "Normal" in node.op_type:
        spread = op.Mul(draw(op, "RandomNormalLike", result), attribute(node, "scale", 1.0))
        drawn = op.Add(spread, attribute(node, "mean", 0.0))
    else:
        low = attribute(node, "low", 0.0)
        high = attribute(node, "high", 1.0)
        drawn = op.Add(op.Mul(draw(op, "RandomUniformLike", result), high - low), low)
    return op.cast(drawn, result.dtype)


def _noted(op: Builder, node: ir.Node) -> ir.Value | None:
    """Undoes what `make_portable` did to the nodes whose gradient ONNX cannot say."""
    if (note := node.metadata_props.get(GRADIENT)) is None:
        return None
    inputs = operands(node)
    like = node.outputs[0]
    kind, _, number = note.partition("=")
    if note == "none":
        return op.high_level("StopGradient", inputs[0], like=like)
    if note == "nonnegative":  # a negative index becomes one that no table reaches
        return op.high_level("CheckRange", inputs[0], op.constant(2**31 - 1), like=like)
    if note == "none_at_bounds" and None not in (bounds := [scalar_of(v) for v in operands(node, 3)[1:]]):
        return op.high_level("Hardtanh", inputs[0], like=like, low=bounds[0], high=bounds[1])
    if kind == "padding_idx" and number.isdecimal():
        return op.high_level("PaddedEmbedding", *inputs, like=like, padding_idx=int(number))
    raise UnsupportedNodeError(f"its note {note!r} is not one that this release knows. Upgrade ort_trainer")
