"""Keeps a lowered graph on the GPU, by rewriting what the CUDA provider would leave to the CPU or get wrong."""

import math

import onnx
import onnx_ir as ir

from ort_trainer._graph import CONTRIB_DOMAIN, attribute, operands, passes, produced_by
from ort_trainer._graph.builder import Builder
from ort_trainer._lowering.cuda_kernels import has_uneven_pads

# Opsets 19 and 20 gave Pad, Equal, Resize, ConstantOfShape and others new versions that long had no CUDA kernel.
_OPSET = 18
# Attributes from after it, each with whether a value leaves the operator as it was.
_NEW_ATTRIBUTES = {"saturate": lambda _: True, "dilations": lambda values: set(values) == {1}}
_NEW_MODES = ("wrap", "half_pixel_symmetric")
_REDEFINED = ("GridSample", "DFT")


def adapt(model: ir.Model, *, contrib: bool) -> None:
    rules: dict[str, passes.Rewrite] = {
        "ConvTranspose": _conv_transpose,
        "MaxUnpool": _max_unpool,
        "Gelu": _contrib_gelu if contrib else _plain_gelu,
        "HardSwish": lambda op, node: op.Mul(node.inputs[0], op.HardSigmoid(node.inputs[0], alpha=1 / 6, beta=0.5)),
        "Mish": lambda op, node: op.Mul(node.inputs[0], op.Tanh(op.Softplus(node.inputs[0]))),
        "Celu": _celu,
        "Mean": lambda op, node: op.Div(op.Sum(*node.inputs), float(len(node.inputs))),
        "Tan": lambda op, node: op.Div(op.Sin(node.inputs[0]), op.Cos(node.inputs[0])),
        "Where": _boolean_where,
        **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd"), _exact_reduction),
        "ScatterElements": _exact_scatter,
    }
    passes.rewrite(model, rules)


def finish(model: ir.Model) -> None:
    """For every graph that goes to a GPU, the update's too, as its last change."""
    passes.rewrite(model, {"ReduceL1": _norm, "ReduceL2": _norm})
    _use_older_opset(model)


def _use_older_opset(model: ir.Model) -> None:
    """Declares opset 18, if every node means the same there."""
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    if all(map(_exists_earlier, nodes)):
        for node in nodes:
            for name in _new_attributes(node):
                del node.attributes[name]
        model.opset_imports[""] = _OPSET


def _new_attributes(node: ir.Node) -> set[str]:
    return set(node.attributes) - set(onnx.defs.get_schema(node.op_type, _OPSET).attributes)


def _exists_earlier(node: ir.Node) -> bool:
    if node.op_type in _REDEFINED or not onnx.defs.has(node.op_type, _OPSET):
        return False
    if any(attribute(node, name) in _NEW_MODES for name in ("mode", "coordinate_transformation_mode")):
        return False
    return all(
        name in _NEW_ATTRIBUTES and _NEW_ATTRIBUTES[name](attribute(node, name)) for name in _new_attributes(node)
    )


def _conv_transpose(op: Builder, node: ir.Node) -> ir.Value | None:
    """cuDNN pads both ends alike. Here padding only removes borders, so a Slice can do it."""
    if not has_uneven_pads(node):
        return None
    pads = list(attribute(node, "pads"))
    rank = len(pads) // 2
    whole = op.ConvTranspose(*node.inputs, **{**node.attributes, "pads": [0] * len(pads)})
    return op.Slice(whole, pads[:rank], [-pad or 2**62 for pad in pads[rank:]], list(range(2, 2 + rank)))


def _max_unpool(op: Builder, node: ir.Node) -> ir.Value | None:
    x, places, shape = operands(node, 3)
    if shape is None or node.outputs[0].shape is None:
        return None
    zeros = op.zeros([op.product(op.dims(node.outputs[0]))], x.dtype)
    return op.Reshape(op.ScatterElements(zeros, op.Reshape(places, [-1]), op.Reshape(x, [-1])), shape, allowzero=1)


def _contrib_gelu(op: Builder, node: ir.Node) -> ir.Value:
    x = operands(node)[0]
    if x.dtype != ir.DataType.FLOAT or not x.shape:
        return _plain_gelu(op, node)
    kind = "FastGelu" if attribute(node, "approximate") == "tanh" else "Gelu"
    return op.typed_as(op.node(kind, [x], domain=CONTRIB_DOMAIN)[0], x)


def _plain_gelu(op: Builder, node: ir.Node) -> ir.Value:
    x = operands(node)[0]
    if attribute(node, "approximate") == "tanh":
        gate = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        gate = op.Erf(op.Mul(x, math.sqrt(0.5)))
    return op.Mul(op.Mul(x, 0.5), op.Add(gate, 1.0))


def _celu(op: Builder, node: ir.Node) -> ir.Value | None:
    alpha = attribute(node, "alpha", 1.0)
    return op.Mul(op.Elu(op.Div(node.inputs[0], alpha)), alpha) if alpha > 0 else None


def _boolean_where(op: Builder, node: ir.Node) -> ir.Value | None:
    condition, if_true, if_false = operands(node)
    if if_true.dtype != ir.DataType.BOOL:
        return None
    return op.Or(op.And(condition, if_true), op.And(op.Not(condition), if_false))


def _norm(op: Builder, node: ir.Node) -> ir.Value:
    """The provider's norm of a single element is that element, sign included."""
    x, *axes = operands(node)
    if node.op_type == "ReduceL1":
        return op.ReduceSum(op.Abs(x), *axes, **node.attributes)
    return op.Sqrt(op.ReduceSum(op.Mul(x, x), *axes, **node.attributes))


def _in_double(op: Builder, node: ir.Node) -> ir.Value | None:
    """The provider reduces integers in float32, and its scatter adds their bits as if they were floating."""
    dtype = operands(node)[0].dtype
    if dtype is None or dtype.is_floating_point():
        return None
    # The second input holds axes or indices.
    inputs = [x if index == 1 else op.cast(x, ir.DataType.DOUBLE) for index, x in enumerate(operands(node))]
    return op.cast(op.node(node.op_type, inputs, dict(node.attributes))[0], dtype)


def _exact_scatter(op: Builder, node: ir.Node) -> ir.Value | None:
    return None if attribute(node, "reduction", "none") == "none" else _in_double(op, node)


def _exact_reduction(op: Builder, node: ir.Node) -> ir.Value | None:
    x, *axes = operands(node)
    if x.dtype != ir.DataType.BOOL:
        return None if produced_by(x, "Shape") else _in_double(op, node)
    # By counting, which unlike a maximum is also right for no elements.
    wants_any = node.op_type == "ReduceMax"
    count = op.ReduceSum(op.cast(x if wants_any else op.Not(x), ir.DataType.FLOAT), *axes, **node.attributes)
    return op.Greater(count, 0.0) if wants_any else op.Equal(count, 0.0)
