"""Chooses the opset at which the CUDA provider has the most kernels."""

import onnx
import onnx_ir as ir

from ort_trainer._graph import attribute

# Opsets 19 and 20 gave Pad, Equal, Resize, ConstantOfShape and others new versions that long had no CUDA kernel.
_OPSET = 18
# Attributes from after it, each with whether a value leaves the operator as it was.
_NEW_ATTRIBUTES = {"saturate": lambda _: True, "dilations": lambda values: set(values) == {1}}
_NEW_MODES = ("wrap", "half_pixel_symmetric")
_REDEFINED = ("GridSample", "DFT")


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
