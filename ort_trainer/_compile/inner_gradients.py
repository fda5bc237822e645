"""Replaces each call of `autograd.grad` in a forward graph by a backward pass, which can be differentiated in turn.

The call is a node `Gradients(results, their gradients, sources)`, with an output for each source.
"""

import functools
from collections.abc import Mapping

import onnx_ir as ir

from ort_trainer._compile.autodiff import RULES, pull_back
from ort_trainer._compile.autodiff.normalization import standardized
from ort_trainer._compile.autodiff.rules import Gradients, Rule, unbroadcast
from ort_trainer._compile.lowering import average_pool, convolution, elementwise, indexing, losses, normalization
from ort_trainer._graph import DOMAIN, UnsupportedNodeError, attribute, dataflow, operands, passes, traits
from ort_trainer._graph.builder import Builder

# Their gradients are piecewise constant, and PyTorch gives zeros for the slope of that.
_PIECEWISE_LINEAR = ("Relu", "LeakyRelu", "Hardtanh", "Abs", "MaxPool", "AveragePool", "GlobalAveragePool")
# These composites have no rule, and get their standard forms instead.
_EXPANSIONS = {
    "GeluGrad": elementwise.RULES["GeluGrad"],
    "SoftmaxGrad": normalization.RULES["SoftmaxGrad"],
    "CrossEntropyGrad": losses.RULES["CrossEntropyGrad"],
}
# For a file, the standard forms of all that a backward pass may have left.
STANDARD_FORMS = {
    op_type: rewrite
    for family in (average_pool, convolution, elementwise, indexing, normalization)
    for op_type, rewrite in family.RULES.items()
    if op_type.endswith("Grad") or op_type == "WithZeroSlope"
} | elementwise.EXACT_MASKS


def add_inner_gradients(model: ir.Model) -> None:
    graph = model.graph
    calls = [node for node in graph if node.op_type == "Gradients" and node.domain == DOMAIN]
    if calls:
        passes.rewrite(model, {"Dropout": _dropout_as_factor})
    for node in calls:
        inputs = operands(node)
        count = (len(inputs) - len(node.outputs)) // 2
        sources = inputs[2 * count :]
        given: dict[ir.Value, list[ir.Value]] = {}
        for result, seed in zip(inputs[:count], inputs[count:], strict=False):
            given.setdefault(result, []).append(seed)
        seeds = {result: functools.partial(_total, parts) for result, parts in given.items()}
        gradients = pull_back(graph, seeds, sources, _rules(bool(attribute(node, "create_graph"))))
        op = Builder(graph)
        op.cursor = node
        op.replace(node, [gradients[source] if source in gradients else op.zeros_like(source) for source in sources])
        graph.remove(node, safe=True)
        graph.sort()
        passes.rewrite(model, _EXPANSIONS)


def _dropout_as_factor(op: Builder, node: ir.Node) -> ir.Value:
    """Lets both passes read one mask. Only a graph for a file still has this operator."""
    x, *settings = operands(node)
    ones = op.expand(op.constant(1, x.dtype), op.dims(x))
    return op.Mul(x, op.Dropout(ones, *settings, **node.attributes))


def _total(parts: list[ir.Value], op: Builder) -> ir.Value:
    return functools.reduce(op.Add, parts)


def _rules(create_graph: bool) -> Mapping[str, Rule]:
    rules = RULES | {"CustomGradient": _custom_gradient}
    if create_graph:
        rules |= dict.fromkeys(_PIECEWISE_LINEAR, _with_zero_slope)
        rules |= {"LayerNormalization": _layer_norm, "BatchNormTraining": _batch_norm}
        rules |= dict.fromkeys(traits.RECURRENCES, _refuse_recurrence)
    return rules


def _refuse_recurrence(*_: object) -> Gradients:
    raise UnsupportedNodeError(
        "autograd.grad with create_graph=True cannot pass through a recurrent layer. Loop over its cell, such as "
        "LSTMCell, or train this model in PyTorch."
    )


def _custom_gradient(op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
    """Copies the nodes of the Function's backward, since the outer pass needs them too."""
    inputs = operands(node)
    count = len(node.outputs)
    placeholders, rest = inputs[count : 2 * count], inputs[2 * count :]
    arguments, argument_grads = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    backward = dataflow.downstream(op.graph, placeholders) & dataflow.upstream(argument_grads)
    nodes = dataflow.producers(backward.difference(placeholders))
    copies = {
        placeholder: op.zeros_like(result) if grad is None else grad
        for result, placeholder, grad in zip(inputs, placeholders, grads, strict=False)
    }
    for original in [found for found in op.graph if found in nodes]:
        read = [copies.get(x, x) for x in operands(original)]
        copied = op.node(
            original.op_type, read, original.attributes, outputs=len(original.outputs), domain=original.domain
        )
        copies |= {old: op.typed_as(new, old) for old, new in zip(original.outputs, copied, strict=True)}
    found = [unbroadcast(op, copies.get(grad, grad), x) for x, grad in zip(arguments, argument_grads, strict=True)]
    return [None] * (2 * count) + found


def _with_zero_slope(op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
    x = operands(node)[0]
    return [op.high_level("WithZeroSlope", RULES[node.op_type](op, node, *grads)[0], x, like=x)]


# The usual rules of these two read the statistics of the forward pass, through which no gradient passes.


def _layer_norm(op: Builder, node: ir.Node, grad: ir.Value, *_: None) -> Gradients:
    x, scale, bias = operands(node, 3)
    axes = list(range(attribute(node, "axis", -1) % op.rank(x), op.rank(x)))
    normal, grad_x = standardized(op, x, op.Mul(grad, scale), axes, attribute(node, "epsilon", 1e-5))
    return [grad_x, unbroadcast(op, op.Mul(grad, normal), scale), bias and unbroadcast(op, grad, bias)]


def _batch_norm(op: Builder, node: ir.Node, grad: ir.Value, *_: None) -> Gradients:
    x, scale = operands(node, 2)
    normal, grad_x = standardized(op, x, grad, [0, *range(2, op.rank(x))], attribute(node, "epsilon"))
    return [op.Mul(grad_x, op.along_channels(scale, x)), op.channel_sum(op.Mul(grad, normal)), op.channel_sum(grad)]
