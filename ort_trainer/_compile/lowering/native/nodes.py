"""The nodes that become one kernel each."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import finishing_kernel, kernel, noise_keys, noise_site
from ort_trainer._graph import attribute, operands, produced_by
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite
from ort_trainer._graph.windows import Window

Results = Sequence[ir.Value] | None

_REDUCTIONS = ("none", "mean", "sum")
_SPATIAL_AXES = 3
_LARGEST_WINDOW_SETTING = 1 << 20


def _same_node(op: Builder, node: ir.Node) -> Results:
    return kernel(op, node.op_type, node.inputs, len(node.outputs))


def _gelu(op: Builder, node: ir.Node) -> Results:
    return kernel(op, node.op_type, node.inputs, ints=[attribute(node, "approximate") == "tanh"])


def _drop(op: Builder, node: ir.Node) -> Results:
    x, bits = operands(node)
    if (site := noise_site(bits)) is None:
        return None
    ints, floats = [site, attribute(node, "threshold")], [attribute(node, "scale")]
    return finishing_kernel(op, "Drop", [x, noise_keys(op.graph)], ints=ints, floats=floats)


def _softmax_grad(op: Builder, node: ir.Node) -> Results:
    return _same_node(op, node) if attribute(node, "axis") in (-1, op.rank(node.outputs[0]) - 1) else None


def _layer_norm(op: Builder, node: ir.Node) -> Results:
    x, scale, bias = operands(node, 3)
    axis = attribute(node, "axis", -1) % op.rank(x)
    if any(op.dims(vector) != op.dims(x)[axis:] for vector in (scale, bias) if vector) or 0 in op.dims(scale):
        return None
    return kernel(op, "LayerNorm", [x, scale, bias], 3, ints=[axis], floats=[attribute(node, "epsilon", 1e-5)])


def _batch_norm(op: Builder, node: ir.Node) -> Results:
    if op.rank(node.outputs[0]) <= 2:  # a channel's elements lie far apart
        return None
    add = finishing_kernel if node.op_type == "BatchNormTraining" else kernel
    return add(op, node.op_type, node.inputs, 3, floats=[attribute(node, "epsilon")])


def _mask(op: Builder, node: ir.Node) -> Results:
    return kernel(op, "MaskedFill", [*node.inputs, 0.0], ints=[1]) if op.rank(node.outputs[0]) else None


def _where(op: Builder, node: ir.Node) -> Results:
    condition, if_true, if_false = operands(node)
    for x, fill, kept in ((if_true, if_false, 1), (if_false, if_true, 0)):
        if x.shape and x.shape == node.outputs[0].shape and not op.rank(fill):
            return kernel(op, "MaskedFill", [x, condition, fill], ints=[kept])
    return None


def _loss_settings(node: ir.Node) -> list[int]:
    return [attribute(node, "ignore_index"), _REDUCTIONS.index(attribute(node, "reduction"))]


def _cross_entropy(op: Builder, node: ir.Node) -> Sequence[ir.Value]:
    return kernel(op, "CrossEntropy", operands(node, 2), 2, ints=_loss_settings(node))


def _cross_entropy_grad(op: Builder, node: ir.Node) -> Results:
    logits, labels, grad = operands(node)
    statistics = _cross_entropy(op, node)[1]
    return kernel(op, "CrossEntropyGrad", [logits, labels, statistics, grad], ints=_loss_settings(node))


def _window_settings(window: Window) -> list[int] | None:
    missing = _SPATIAL_AXES - window.rank
    sizes = [size for part in (window.kernel, window.strides, window.dilations) for size in [1] * missing + part]
    pads = [0] * missing + window.pads[: window.rank] + [0] * missing + window.pads[window.rank :]
    return sizes + pads if missing >= 0 and min(pads) >= 0 and max(sizes + pads) <= _LARGEST_WINDOW_SETTING else None


def _convolution(op: Builder, node: ir.Node) -> Results:
    weight = node.outputs[0] if node.op_type == "ConvWeightGrad" else operands(node)[1]
    sizes = [size for size in op.dims(weight) if isinstance(size, int) and size]
    if len(sizes) < op.rank(weight) or attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    groups, settings = attribute(node, "group", 1), _window_settings(Window.of(node, weight))
    if settings is None:
        return None
    settings = [groups, *settings]
    if node.op_type == "ConvWeightGrad":
        return kernel(op, node.op_type, node.inputs, ints=settings)
    if node.op_type == "ConvTranspose":
        return _transposed_convolution(op, node, settings)
    return finishing_kernel(op, node.op_type, operands(node, 3 if node.op_type == "Conv" else 4), ints=settings)


def _transposed_convolution(op: Builder, node: ir.Node, settings: list[int]) -> Results:
    """It is the gradient of the convolution that leads back from its result."""
    x, weight, bias = operands(node, 3)
    window = Window.of(node, weight)
    extra = attribute(node, "output_padding", [0] * window.rank)
    if attribute(node, "output_shape") or any(size >= step for size, step in zip(extra, window.strides, strict=True)):
        return None
    sides = zip(window.extents, window.strides, extra, window.pads, window.pads[window.rank :], strict=False)
    growth = [extent - stride + more - before - after for extent, stride, more, before, after in sides]
    dims = op.Add(op.Mul(op.Shape(x), [1, 0, *window.strides]), [0, weight.shape[1] * settings[0], *growth])
    return finishing_kernel(op, "ConvInputGrad", [x, weight, dims, bias], ints=settings)


def _max_pool_grad(op: Builder, node: ir.Node) -> Results:
    settings = _window_settings(Window.of(node))
    return kernel(op, "MaxPoolGrad", node.inputs, ints=settings) if settings else None


def _relu_grad(op: Builder, node: ir.Node) -> Results:
    """Below a max pooling, it is enough to test the winners."""
    grad, y = operands(node)
    pooling = produced_by(grad, "MaxPoolGrad")
    if pooling is None or pooling.inputs[1] is not y:
        return None
    pooled_grad, _, pooled = operands(pooling)
    gated = op.high_level("ReluGrad", pooled_grad, pooled, like=pooled)
    return op.node("MaxPoolGrad", [gated, y, pooled], dict(pooling.attributes), domain=pooling.domain)


RULES: dict[str, Rewrite] = {
    **dict.fromkeys(("BatchNormTraining", "BatchNormGrad"), _batch_norm),
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInputGrad", "ConvWeightGrad"), _convolution),
    **dict.fromkeys(("Gelu", "GeluGrad"), _gelu),
    "CrossEntropyGrad": _cross_entropy_grad,
    "Drop": _drop,
    "GatherGrad": lambda op, node: kernel(op, "GatherGrad", node.inputs, ints=[attribute(node, "axis")]),
    "LayerNormalization": _layer_norm,
    "LayerNormGrad": lambda op, node: finishing_kernel(op, "LayerNormGrad", node.inputs, 3),
    "Mask": _mask,
    "MaxPoolGrad": _max_pool_grad,
    "ReluGrad": _relu_grad,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "SoftmaxGrad": _softmax_grad,
    "SquaredNorm": _same_node,
    "Where": _where,
}
