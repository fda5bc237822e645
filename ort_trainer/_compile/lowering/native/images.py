"""The kernels of convolutional networks, which take and give their activations with the channels last."""

import functools
from collections.abc import Callable, Container
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel, for_float32, forward_nodes
from ort_trainer._compile.lowering.native.layouts import Layouts, measure_before_transposing, view_in_place
from ort_trainer._graph import attribute, is_used, operands, passes, produced_by, traits
from ort_trainer._graph.builder import Builder, Replacement
from ort_trainer._graph.marks import Mark, has_mark
from ort_trainer._graph.windows import Window
from ort_trainer._native.table import NORM, SPATIAL_AXES

_LARGEST_WINDOW_SIZE = 1 << 20
_FEW_CHANNELS = 4
_WIDE_WINDOW = 16
_LINEAR = traits.CONVOLUTIONS | {"Add", "Concat", "Slice", "AveragePool", "ReduceMean", "Resize", "Pad"}


def use_channels_last(model: ir.Model) -> None:
    """Gives convolutions, pools and `Normalize` their kernels, and has the nodes between them keep that layout."""
    if not any(node.op_type in _RULES or node.op_type in _NORM_RULES for node in model.graph):
        return
    if any(node.op_type == "MaxPoolGrad" for node in model.graph):
        passes.rewrite(model, {"ReluGrad": _gate_winners})
    layouts = Layouts()
    convolution = functools.partial(_convolution, standardized=_standardized_values(model.graph))
    rules = {op_type: functools.partial(rule, layouts) for op_type, rule in (_RULES | {"Conv": convolution}).items()}
    norm_rules = {op_type: functools.partial(rule, layouts) for op_type, rule in _NORM_RULES.items()}
    passes.rewrite(model, {**layouts.rules(), **for_float32(rules), **norm_rules})
    passes.rewrite(model, {"Shape": measure_before_transposing, "Transpose": view_in_place})


def _gate_winners(op: Builder, node: ir.Node) -> Replacement:
    """Moves ReLU's gradient above a max pooling's, where it is enough to test the winners."""
    grad, y = operands(node)
    pooling = produced_by(grad, "MaxPoolGrad")
    if pooling is None or pooling.inputs[1] is not y:
        return None
    pooled_grad, _, pooled = operands(pooling)
    gated = op.high_level("ReluGrad", pooled_grad, pooled, like=pooled)
    return op.node("MaxPoolGrad", [gated, y, pooled], dict(pooling.attributes), domain=pooling.domain)


def _standardized_values(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values whose exact zeros cannot matter, since a mean is taken off before any kink is reached."""
    forward = forward_nodes(graph)
    found: set[ir.Value] = set()

    def is_tolerant(node: ir.Node) -> bool:
        if node not in forward or node.op_type in ("Shape", "ChannelStatistics"):
            return True
        return bool(attribute(node, "own_statistics")) or (node.op_type in _LINEAR and node.outputs[0] in found)

    for node in reversed(graph):
        result = node.outputs[0]
        if node in forward and not result.is_graph_output() and all(is_tolerant(use.node) for use in result.uses()):
            found.add(result)
    return found


def _window_attributes(node: ir.Node, weight: ir.Value | None = None) -> dict[str, Any] | None:
    """Returns the window with the kernels' number of axes, if they can take it."""
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    window = Window.of(node, weight)
    missing = SPATIAL_AXES - window.rank
    sizes = [*window.kernel, *window.strides, *window.dilations, *window.pads]
    if missing < 0 or min(window.pads) < 0 or max(sizes) > _LARGEST_WINDOW_SIZE:
        return None
    return {
        "kernel": [1] * missing + window.kernel,
        "strides": [1] * missing + window.strides,
        "dilations": [1] * missing + window.dilations,
        "pads_before": [0] * missing + window.pads[: window.rank],
        "pads_after": [0] * missing + window.pads[window.rank :],
    }


def _layer_attributes(op: Builder, node: ir.Node, weight: ir.Value) -> dict[str, Any] | None:
    is_fixed = all(isinstance(size, int) and size for size in op.dims(weight))
    if not is_fixed or (window := _window_attributes(node, weight)) is None:
        return None
    return {"groups": attribute(node, "group", 1), "bfloat16": has_mark(node, Mark.MAY_ROUND), **window}


def _add(layouts: Layouts, op: Builder, node: ir.Node, name: str, /, **arguments: Any) -> ir.Value:
    """Adds a kernel whose result is the twin of the node's, given its images with their channels first."""
    if arguments.get("channels_first"):
        return add_kernel(op, name, **arguments).outputs[0]
    for key in filter(arguments.__contains__, ("grad", "x", "y")):
        arguments[key] = layouts.last(op, arguments[key])
    return layouts.first(op, add_kernel(op, name, **arguments).outputs[0], node.outputs[0])


def _convolution(layouts: Layouts, op: Builder, node: ir.Node, standardized: Container[ir.Value] = ()) -> Replacement:
    x, weight, bias = operands(node, 3)
    if (layer := _layer_attributes(op, node, weight)) is None:
        return None
    layer["is_standardized"] = node.outputs[0] in standardized
    return _add(layouts, op, node, "Conv", x=x, weight=weight, bias=bias, last_output="y", **layer)


def _input_grad(layouts: Layouts, op: Builder, node: ir.Node) -> Replacement:
    grad, weight, shape = operands(node)
    if (layer := _layer_attributes(op, node, weight)) is None:
        return None
    return _add(layouts, op, node, "ConvInputGrad", grad=grad, weight=weight, x_shape=shape, **layer)


def _weight_grad(layouts: Layouts, op: Builder, node: ir.Node) -> Replacement:
    grad, x = operands(node)
    if (layer := _layer_attributes(op, node, node.outputs[0])) is None:
        return None
    return add_kernel(op, "ConvWeightGrad", grad=layouts.last(op, grad), x=layouts.last(op, x), **layer).outputs


def _transposed_convolution(layouts: Layouts, op: Builder, node: ir.Node) -> Replacement:
    """Adds it as the gradient of the convolution that leads back from its result."""
    x, weight, bias = operands(node, 3)
    if (layer := _layer_attributes(op, node, weight)) is None:
        return None
    window = Window.of(node, weight)
    extra = attribute(node, "output_padding", [0] * window.rank)
    if attribute(node, "output_shape") or any(size >= step for size, step in zip(extra, window.strides, strict=True)):
        return None
    sides = zip(window.extents, window.strides, extra, window.pads, window.pads[window.rank :], strict=False)
    growth = [extent - stride + more - before - after for extent, stride, more, before, after in sides]
    channels = weight.shape[1] * layer["groups"]
    shape = op.Add(op.Mul(op.Shape(x), [1, 0, *window.strides]), [0, channels, *growth])
    inputs = {"grad": x, "weight": weight, "x_shape": shape, "bias": bias}
    return _add(layouts, op, node, "ConvInputGrad", is_forward=True, **inputs, **layer)


_POOL_INPUTS = {
    "MaxPool": ("x",),
    "AveragePool": ("x",),
    "MaxPoolGrad": ("grad", "x", "y"),
    "AveragePoolGrad": ("grad", "x_shape"),
}


def _pool(layouts: Layouts, op: Builder, node: ir.Node) -> Replacement:
    arguments = _window_attributes(node)
    if arguments is None or any(map(is_used, node.outputs[1:])):
        return None
    if not node.op_type.endswith("Grad"):
        arguments["ceil_mode"] = attribute(node, "ceil_mode", 0)
    if node.op_type.startswith("Average"):
        arguments["counts_pads"] = attribute(node, "count_include_pad", 0)
    # Vectors can lie along a wide window as well as along the channels, and along neither if both are few.
    x = operands(node)[node.op_type == "MaxPoolGrad"]
    has_few_channels = op.dims(x)[1] in range(_FEW_CHANNELS)
    is_wide = min(arguments["kernel"][-1], arguments["strides"][-1]) >= _WIDE_WINDOW
    arguments["channels_first"] = (has_few_channels or is_wide) and not layouts.is_at_hand(x)
    arguments.update(zip(_POOL_INPUTS[node.op_type], node.inputs, strict=True))
    return _add(layouts, op, node, node.op_type, **arguments)


def _stays_first(layouts: Layouts, x: ir.Value) -> bool:
    """Tells whether x is normalized with its channels first, as no kernel on either side has them last."""
    results = [use.node.outputs[0] for use in x.uses() if use.node.op_type == "Normalize"]
    return not layouts.is_at_hand(x) and not any(use.node.op_type in _RULES for y in results for use in y.uses())


def _statistics(layouts: Layouts, op: Builder, node: ir.Node) -> Replacement:
    x = operands(node)[0]
    options = {"norm_groups": attribute(node, "norm_groups"), "channels_first": _stays_first(layouts, x)}
    return add_kernel(
        op, "ChannelStatistics", x=x if options["channels_first"] else layouts.last(op, x), **options
    ).outputs


def _norm_arguments(node: ir.Node, factors: list[Any]) -> dict[str, Any]:
    return dict(zip(NORM.inputs, factors, strict=True)) | {name: attribute(node, name) for name in NORM.attributes}


def _normalize(layouts: Layouts, op: Builder, node: ir.Node) -> Replacement:
    x, *factors = operands(node, 5)
    return _add(
        layouts, op, node, "Normalize", x=x, channels_first=_stays_first(layouts, x), **_norm_arguments(node, factors)
    )


def _normalize_grad(layouts: Layouts, op: Builder, node: ir.Node) -> Replacement:
    grad, x, *factors = operands(node, 6)
    own_statistics = attribute(node, "own_statistics")
    sums = own_statistics or any(map(is_used, node.outputs[1:]))
    stays_first = not layouts.is_at_hand(x) and not layouts.is_at_hand(grad)
    if not sums and not attribute(node, "activation"):  # it has no use for x, which may then go early
        scale, _, mean, variance = factors
        arguments = _norm_arguments(node, [scale, None, variance and op.zeros_like(mean), variance])
        return _add(layouts, op, node, "Normalize", x=grad, channels_first=stays_first, **arguments)
    arguments = _norm_arguments(node, factors)
    arguments |= {"grad": grad, "x": x} if stays_first else {"grad": layouts.last(op, grad), "x": layouts.last(op, x)}
    arguments |= {"own_statistics": own_statistics, "sums_factors": sums, "last_output": None if sums else "grad_x"}
    grad_x, *others = add_kernel(op, "NormalizeGrad", channels_first=stays_first, **arguments).outputs
    return [grad_x if stays_first else layouts.first(op, grad_x, node.outputs[0]), *others]


_Rule = Callable[[Layouts, Builder, ir.Node], Replacement]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_POOL_INPUTS, _pool),
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "ConvInputGrad": _input_grad,
    "ConvWeightGrad": _weight_grad,
}
# These are made for float32 alone, and have no other form.
_NORM_RULES: dict[str, _Rule] = {
    "ChannelStatistics": _statistics,
    "Normalize": _normalize,
    "NormalizeGrad": _normalize_grad,
}
