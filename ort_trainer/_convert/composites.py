"""Standard operators in simpler ones, for opsets that do not have them yet."""

import functools
import math
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir.passes import common

from ort_trainer._convert.rewriter import Rewriter, Rule
from ort_trainer._graph import UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Replacement
from ort_trainer._graph.dataflow import subgraphs_of

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def plus(op: Rewriter, value: ir.Value, *terms: ir.Value | None) -> ir.Value:
    """Adds the optional inputs that are there."""
    for term in filter(None, terms):
        value = op.Add(value, term)
    return value


def rms_norm(op: Rewriter, data: ir.Value, scale: ir.Value, axis: int, epsilon: float) -> list[ir.Value]:
    """Returns the normalized data, and the reciprocal of the root."""
    normalized, root = _divide_by_root(op, _widened(op, data), _axes_from(op, data, axis), epsilon)
    return [op.Mul(op.cast_like(normalized, scale), scale), op.Reciprocal(root)]


def _widened(op: Rewriter, data: ir.Value) -> ir.Value:
    """Casts half precision to float32, since its squares overflow early."""
    return op.cast(data, ir.DataType.FLOAT) if data.dtype in _HALVES else data


def _axes_from(op: Rewriter, data: ir.Value, axis: int) -> list[int]:
    return list(range(axis if axis < 0 else axis - op.rank(data), 0))


def _divide_by_root(op: Rewriter, data: ir.Value, axes: list[int], epsilon: float) -> tuple[ir.Value, ir.Value]:
    # In this order of nodes, runtimes know the pattern and fuse it again.
    root = op.Sqrt(op.Add(op.ReduceMean(op.Pow(data, 2.0), axes), epsilon))
    return op.Div(data, root), root


def _standardize(op: Rewriter, data: ir.Value, axes: list[int], epsilon: float) -> tuple[ir.Value, ir.Value, ir.Value]:
    wide = _widened(op, data)
    mean = op.ReduceMean(wide, axes)
    normalized, root = _divide_by_root(op, op.Sub(wide, mean), axes, epsilon)
    return normalized if wide is data else op.cast_like(normalized, data), mean, root


def _layer_norm(op: Rewriter, node: ir.Node) -> Replacement:
    data, scale, bias = operands(node, 3)
    axes = _axes_from(op, data, attribute(node, "axis", -1))
    normalized, mean, root = _standardize(op, data, axes, attribute(node, "epsilon", 1e-5))
    stash = ir.DataType(attribute(node, "stash_type", 1))
    return plus(op, op.Mul(normalized, scale), bias), op.cast(mean, stash), op.cast(op.Reciprocal(root), stash)


def expand_rms_norm(op: Rewriter, node: ir.Node) -> Replacement:
    data, scale = operands(node, 2)
    return rms_norm(op, data, scale, attribute(node, "axis", -1), attribute(node, "epsilon", 1e-5))


def _group_norm(op: Rewriter, node: ir.Node) -> Replacement:
    data, scale, bias = operands(node, 3)
    groups = attribute(node, "num_groups")
    normalized, _, _ = _standardize(op, op.Reshape(data, [0, groups, -1]), [-1], attribute(node, "epsilon", 1e-5))
    if (node.version or 0) >= 21:  # scale and bias are for each channel, and at opset 18 for each group
        normalized = op.Reshape(normalized, op.Concat(op.Shape(data, end=2), [-1], axis=0))
    return op.Reshape(op.Add(op.Mul(normalized, op.Unsqueeze(scale, [1])), op.Unsqueeze(bias, [1])), op.Shape(data))


def _gelu(op: Rewriter, node: ir.Node) -> Replacement:
    (x,) = operands(node, 1)
    if attribute(node, "approximate") == "tanh":
        curve = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(curve, 1.0)), 0.5)


def _trilu(op: Rewriter, node: ir.Node) -> Replacement:
    data, offset = operands(node, 2)
    rows, columns = (op.Range(0, op.axis_size(data, axis), 1) for axis in (-2, -1))
    diagonal = plus(op, op.Unsqueeze(rows, [1]), offset)
    dropped = op.Less(columns, diagonal) if attribute(node, "upper", 1) else op.Greater(columns, diagonal)
    if data.dtype == ir.DataType.BOOL:
        return op.And(op.Not(dropped), data)
    return op.Where(dropped, 0, data)


def _cast_like(op: Rewriter, node: ir.Node) -> Replacement:
    data, like = operands(node, 2)
    if like.dtype is None:
        raise UnsupportedNodeError(f"the type of {like.name!r} is not known")
    return op.Cast(data, to=like.dtype, **node.attributes)


RULES: dict[str, Rule] = {
    "CastLike": _cast_like,
    "Gelu": _gelu,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": expand_rms_norm,
    "Trilu": _trilu,
}


def rule_for(schema: Any) -> Rule | None:
    """Returns the rule that expands an operator. `schema` is an OpSchema, whose stubs leave out function bodies."""
    if schema.name in RULES:
        return RULES[schema.name]
    defined = schema.has_function or schema.has_context_dependent_function
    return functools.partial(_expand_definition, schema=schema) if defined else None


def _expand_definition(op: Rewriter, node: ir.Node, schema: OpSchema) -> Replacement:
    """Expands an operator that the standard defines as a function of simpler ones."""
    definition = _definition(node, schema)
    # The body leaves out the optional outputs that the node does not have.
    formals = list(definition.output)
    made = {name for inner in definition.node for name in inner.output}
    definition.output[:] = [name for name in formals if name in made]
    function = ir.serde.deserialize_function(definition)
    function.domain = "definition"
    defaults = [spec.default_value for spec in schema.attributes.values() if spec.default_value.type]
    attributes = {default.name: ir.serde.deserialize_attribute(default) for default in defaults} | {**node.attributes}
    call = ir.Node(function.domain, function.name, node.inputs, attributes, num_outputs=len(function.outputs))
    scratch = ir.Graph([], call.outputs, nodes=[call])
    common.InlinePass()(ir.Model(scratch, ir_version=onnx.IR_VERSION, functions=[function]))
    results = dict(zip(definition.output, scratch.outputs, strict=True))
    body = list(scratch)
    scratch.outputs.clear()
    scratch.remove(body)
    for inner in body:
        _adopt(op, inner, function.opset_imports[""])
        op.add(inner)
    return [results.get(name) for name in formals]


def _adopt(op: Rewriter, node: ir.Node, version: int) -> None:
    """Marks a node of a definition with its opset, and gives the values of its subgraphs names of their own."""
    node.version = version
    for graph in subgraphs_of(node):
        for value in (*graph.inputs, *(output for inner in graph for output in inner.outputs)):
            value.name = op.names.new(str(value.name))
        for inner in graph:
            _adopt(op, inner, version)


def _definition(node: ir.Node, schema: Any) -> onnx.FunctionProto:
    if schema.has_function:
        content = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        types = [onnx.TypeProto() if v is None else ir.serde.serialize_value(v).type for v in node.inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            ir.serde.serialize_node(node).SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    if not content:
        raise UnsupportedNodeError("the standard does not spell out this form of it")
    return onnx.FunctionProto.FromString(content)
