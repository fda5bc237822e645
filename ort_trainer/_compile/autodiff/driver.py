"""Walks a graph backwards, applying rules, undoing broadcasts and adding up contributions."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import (
    BROADCASTING,
    NOT_DIFFERENTIABLE,
    RULES,
    Gradients,
    Rule,
    gradient_rule,
    unbroadcast,
)
from ort_trainer._graph import UnsupportedNodeError, dataflow, operands, origin
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import refuse

_WAY_OUT = "Write that part with other operations, freeze the weights before it, or add a rule with register_gradient."


def differentiate(
    graph: ir.Graph, loss: ir.Value, weights: Sequence[ir.Value], seed: ir.Value | None = None
) -> dict[ir.Value, ir.Value]:
    """Appends the backward pass to a sorted graph. Returns the gradient of each weight that the loss depends on.

    The gradients are of the loss times the scalar `seed`. New nodes inherit the metadata of the node they undo.
    """

    def start(op: Builder) -> ir.Value:
        return op.expand(op.constant(1, loss.dtype) if seed is None else op.cast(seed, loss.dtype), op.dims(loss))

    return pull_back(graph, {loss: start}, weights)


def pull_back(
    graph: ir.Graph,
    seeds: Mapping[ir.Value, Callable[[Builder], ir.Value]],
    weights: Sequence[ir.Value],
    rules: Mapping[str, Rule] = RULES,
) -> dict[ir.Value, ir.Value]:
    """Does what `differentiate` does for any results. Each comes with a function that adds its gradient.

    The `weights` may be any values of the graph.
    """
    active = _depending_on(graph, weights)
    if active.isdisjoint(seeds):
        return {}
    forward = list(graph)
    op = Builder(graph, avoid=_custom_backward_nodes(graph))
    grads = {result: add_seed(op) for result, add_seed in seeds.items() if result in active}
    problems = []
    for node in reversed(forward):
        if not any(output in grads for output in node.outputs) or _is_start(node, active):
            continue
        last = graph[-1]
        try:
            contributions = _apply_rule(op, node, [grads.get(output) for output in node.outputs], active, rules)
        except UnsupportedNodeError as error:
            problems.append(f"{origin(node)}: {error}")
            # Placeholders let the walk go on, so that one error can name every problem.
            contributions = [(value, value) for value in dataflow.read_by(node) if value in active]
        for value, grad in contributions:
            adds_up = value in grads and not problems
            grads[value] = op.Add(grads[value], grad) if adds_up else grad
        for new in reversed(graph):
            if new is last:
                break
            new.metadata_props.update(node.metadata_props)
    refuse(problems, _WAY_OUT)
    graph.sort()
    return {weight: grads[weight] for weight in weights if weight in grads}


def differentiated_values(graph: ir.Graph, results: Iterable[ir.Value], weights: Iterable[ir.Value]) -> set[ir.Value]:
    """Returns the values on the paths from the weights to the results, which `pull_back` gives gradients."""
    active = _depending_on(graph, weights)
    return dataflow.upstream(results, only=active.__contains__) & active


def _is_start(node: ir.Node, active: set[ir.Value]) -> bool:
    """Tells whether its result has a gradient only because that is asked for."""
    return node.op_type in NOT_DIFFERENTIABLE or active.isdisjoint(dataflow.read_by(node))


def _apply_rule(
    op: Builder, node: ir.Node, output_grads: Gradients, active: set[ir.Value], rules: Mapping[str, Rule]
) -> list[tuple[ir.Value, ir.Value]]:
    if node.op_type not in rules:
        raise UnsupportedNodeError(f"there is no gradient rule for {node.op_type}")
    contributions = []
    for value, grad in zip(operands(node), rules[node.op_type](op, node, *output_grads), strict=False):
        if grad is None or value is None or value not in active:
            continue
        if node.op_type in BROADCASTING:
            grad = unbroadcast(op, grad, value)
        if grad.producer() is not None:
            op.dims(value)
            op.typed_as(grad, value)
        contributions.append((value, grad))
    return contributions


def _depending_on(graph: ir.Graph, weights: Iterable[ir.Value]) -> set[ir.Value]:
    def may_be_floating(value: ir.Value) -> bool:
        # A value of unknown type stays in, so that it is refused instead of silently cutting the gradient.
        return value.dtype is None or value.dtype.is_floating_point()

    return dataflow.downstream(graph, weights, stop_at=NOT_DIFFERENTIABLE, only=may_be_floating)


def _custom_backward_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Returns the nodes that wait for a gradient: they sit among the forward nodes, but run in the backward pass."""
    cotangents = [node.outputs[0] for node in graph if node.op_type == "Cotangent"]
    return dataflow.producers(dataflow.downstream(graph, cotangents, stop_at={"CustomGradient"}))


@gradient_rule("CustomGradient")
def _custom_gradient(op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
    # Its inputs are results, their Cotangent placeholders, arguments, and the arguments' gradients from those.
    inputs = operands(node)
    count = len(node.outputs)
    for result, placeholder, grad in zip(inputs, inputs[count:], grads, strict=False):
        placeholder.replace_all_uses_with(op.zeros_like(result) if grad is None else grad)
    rest = operands(node)[2 * count :]
    node.resize_inputs(count)  # the others now depend on the node's own results
    arguments, argument_grads = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    return [None] * (2 * count) + [unbroadcast(op, g, x) for x, g in zip(arguments, argument_grads, strict=True)]
