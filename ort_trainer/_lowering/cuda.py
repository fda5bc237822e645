"""Keeps a lowered graph on the GPU, by rewriting what the CUDA provider would leave to the CPU."""

import math

import onnx
import onnx_ir as ir

from ort_trainer._graph import CONTRIB_DOMAIN, attribute, operands, passes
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
        "Where": _boolean_where,
        **dict.fromkeys(("ReduceMax", "ReduceMin"), _boolean_reduction),
    }
    passes.rewrite(model, rules)


def use_older_opset(model: ir.Model) -> None:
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
    if x.dtype != ir.DataType.FLOAT:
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


def _boolean_where(op: Builder, node: ir.Node) -> ir.Value | None:
    condition, if_true, if_false = operands(node)
    if if_true.dtype != ir.DataType.BOOL:
        return None
    return op.Or(op.And(condition, if_true), op.And(op.Not(condition), if_false))


def _boolean_reduction(op: Builder, node: ir.Node) -> ir.Value | None:
    x, *axes = operands(node)
    if x.dtype != ir.DataType.BOOL:
        return None
    # By counting, which unlike a maximum is also right for no elements.
    wants_any = node.op_type == "ReduceMax"
    count = op.ReduceSum(op.cast(x if wants_any else op.Not(x), ir.DataType.FLOAT), *axes, **node.attributes)
    return op.Greater(count, 0.0) if wants_any else op.Equal(count, 0.0)
