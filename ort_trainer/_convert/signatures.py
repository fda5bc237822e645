"""Fits a node to an older version of its operator, by what the two schemas say."""

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ort_trainer._convert.rewriter import Rewriter
from ort_trainer._graph import UnsupportedNodeError, is_used, operands
from ort_trainer._graph.builder import Replacement
from ort_trainer._graph.tensor_types import typed_parameters

# These only concern 8-bit floats, which the check of types catches.
_FLOAT8_ATTRIBUTES = ("saturate", "round_mode")

# Operators that give the same in a wider type, cast back, and those types.
_WIDENABLE = {"Add", "Sub", "Mul", "Div", "CumSum", "IsInf", "Pad", "Range", "ReduceMax", "ReduceMin"}
_WIDER = {
    **dict.fromkeys([ir.DataType[name] for name in ("BOOL", "INT8", "UINT8", "INT16", "UINT16")], ir.DataType.INT32),
    ir.DataType.FLOAT16: ir.DataType.FLOAT,
}


def fit_signature(op: Rewriter, node: ir.Node, newer: OpSchema, older: OpSchema) -> Replacement:
    """Drops new attributes that say nothing. Raises if the node needs anything else that is new."""
    for name in [name for name in node.attributes if name not in older.attributes]:
        if not _is_default(node.attributes[name], newer):
            raise UnsupportedNodeError(f"it has {name}={node.attributes[name].value!r}")
        del node.attributes[name]
    extra_inputs = node.inputs[older.max_input :]
    extra_outputs = node.outputs[older.max_output :]
    if any(extra_inputs) or any(map(is_used, extra_outputs)) or len(node.inputs) < older.min_input:
        raise UnsupportedNodeError("older versions have other inputs or outputs")
    if extra_inputs or extra_outputs:
        return op.like(node.inputs[: older.max_input], outputs=min(len(node.outputs), older.max_output))
    for value, formal in typed_parameters(node, older):
        if value.type is not None and _spelling(value.type) not in formal.types:
            return _widen(op, node, value.type)
    return None


def _is_default(given: ir.Attr, schema: OpSchema) -> bool:
    if given.name in _FLOAT8_ATTRIBUTES or (given.name == "dilations" and set(given.value) == {1}):
        return True
    if given.name not in schema.attributes or not schema.attributes[given.name].default_value.type:
        return False
    default = onnx.helper.get_attribute_value(schema.attributes[given.name].default_value)
    return given.value == (default.decode() if isinstance(default, bytes) else default)


def _widen(op: Rewriter, node: ir.Node, kind: ir.TypeProtocol) -> ir.Value:
    if node.op_type not in _WIDENABLE or kind.dtype not in _WIDER:
        raise UnsupportedNodeError(f"it works on {_spelling(kind)}")
    wide = [op.cast(v, _WIDER[kind.dtype]) if v is not None and v.type == kind else v for v in operands(node)]
    result = op.like(wide)[0]
    if kind.dtype == ir.DataType.BOOL:  # the largest of no integers is negative
        return op.Greater(result, 0)
    return op.cast_like(result, node.outputs[0])


def _spelling(kind: ir.TypeProtocol) -> str:
    """Spells a type as schemas do: `seq(tensor(float))`."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({_spelling(kind.elem_type)})"
    return f"tensor({str(kind.dtype).lower()})"
