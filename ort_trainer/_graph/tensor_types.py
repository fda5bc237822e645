"""Infers types, shapes and constant values, node by node.

Inference over a whole model would need it in one protobuf and at one opset. A model under conversion is neither: each
node carries its own opset in `node.version`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ort_trainer._graph import Dim, UnsupportedNodeError, attribute, operands, traits
from ort_trainer._graph.dataflow import read_by, subgraphs_of

# Axes, pads and shapes are small. Larger constants are weights, and are never read here.
_SMALL = 256
_MAX_DEPTH = 32


class Inferred(NamedTuple):
    type: ir.TypeProtocol | None
    shape: ir.Shape | None


@functools.cache
def schema_at(op_type: str, version: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def small_constant(value: ir.Value, limit: int = _SMALL) -> np.ndarray | None:
    """Returns the content of a constant that has at most `limit` elements."""
    if value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.size <= limit else None


def infer_outputs(
    node: ir.Node, schema: OpSchema, content: Callable[[ir.Value], np.ndarray | None] = small_constant
) -> dict[ir.Value, Inferred]:
    """Returns what ONNX infers for the node's outputs, without setting it. Raises UnsupportedNodeError.

    `content` gives the elements of the inputs that are known, such as axes and shapes.
    """
    types = {}
    data = {}
    for value in read_by(node, subgraphs=False):
        if value.type is None:
            raise UnsupportedNodeError("the type of one of its tensors is unknown")
        name = str(value.name)
        types[name] = ir.serde.serialize_type(value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[name], value.shape)
        if value.dtype != ir.DataType.STRING and (array := content(value)) is not None:
            data[name] = onnx.numpy_helper.from_array(array, name)
    proto = ir.serde.serialize_node(node)
    opsets = [onnx.helper.make_opsetid(node.domain, schema.since_version)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedNodeError(f"this form of the operation is not built ({error})") from error
    return {value: _deserialized(found[value.name]) for value in node.outputs if value.name in found}


def _deserialized(proto: onnx.TypeProto) -> Inferred:
    return Inferred(ir.serde.deserialize_type_proto_for_type(proto), ir.serde.deserialize_type_proto_for_shape(proto))


def infer_types(model: ir.Model) -> None:
    """Fills in missing types and shapes, and corrects declared ones that contradict the graph."""

    def walk(graph: ir.Graph) -> None:
        for node in graph:
            for subgraph in enter_subgraphs(node):
                walk(subgraph)
            infer_node(node, model.opset_imports.get(node.domain, 1))

    walk(model.graph)


def enter_subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    """Yields each subgraph, with the element types of its inputs known."""
    for subgraph in subgraphs_of(node):
        if node.op_type in ("Loop", "Scan"):
            for inner, outer in zip(reversed(subgraph.inputs), reversed(node.inputs), strict=False):
                if inner.type is None and outer is not None:
                    inner.type = outer.type
        yield subgraph


def infer_node(node: ir.Node, version: int) -> None:
    """Sets as much of the outputs' types and shapes as can be known. A malformed node is no error here."""
    schema = schema_at(node.op_type, version, node.domain)
    if schema is None:
        return
    if subgraphs_of(node):
        _infer_from_subgraphs(node)
    elif node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
        _merge(node.outputs[0], ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy()))
    elif not _infer_with_onnx(node, schema):
        _infer_from_signature(node, schema)


def typed_parameters(node: ir.Node, schema: OpSchema) -> Iterator[tuple[ir.Value, OpSchema.FormalParameter]]:
    """Pairs each input and output with its place in the schema."""
    for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values):
            if value is not None and formals:
                yield value, formals[min(index, len(formals) - 1)]  # the last one may repeat


def _infer_with_onnx(node: ir.Node, schema: OpSchema) -> bool:
    """Returns whether each output has a type afterwards."""
    try:
        inferred = infer_outputs(node, schema)
    except (UnsupportedNodeError, ValueError):
        return False  # a later check of the whole model says what is wrong
    for output, found in inferred.items():
        _merge(output, found.type, found.shape)
    return all(output.type is not None for output in node.outputs)


def _infer_from_signature(node: ir.Node, schema: OpSchema) -> None:
    """Gives one type to the values that share a type variable."""
    pairs = list(typed_parameters(node, schema))
    bound = {formal.type_str: value.type for value, formal in pairs if value.type is not None}
    for value, formal in pairs:
        if value.type is None and formal.is_homogeneous:
            value.type = bound.get(formal.type_str)
    if node.op_type == "Cast" and attribute(node, "to") in list(ir.DataType):
        node.outputs[0].dtype = ir.DataType(attribute(node, "to"))


def _infer_from_subgraphs(node: ir.Node) -> None:
    if node.op_type not in ("If", "Loop", "Scan"):
        return
    first = 1 if node.op_type == "Loop" else 0  # a loop's body gives its condition first
    results = [graph.outputs[first:] for graph in subgraphs_of(node)]
    for output, *inner in zip(node.outputs, *results, strict=False):
        rank = rank_of(inner[0])
        shape = None
        if node.op_type == "If" and rank is not None and all(rank_of(value) == rank for value in inner):
            shape = ir.Shape([None] * rank)
        _merge(output, inner[0].type, shape)


def _merge(value: ir.Value, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> None:
    """Adds what was inferred to what the value declares."""
    if kind is not None and kind.dtype != ir.DataType.UNDEFINED:
        value.type = kind
    if shape is None:
        return
    if value.shape is not None and len(value.shape) == len(shape):
        shape = ir.Shape(map(_merge_dim, value.shape, shape))
    value.shape = shape


def _merge_dim(declared: Dim, inferred: Dim) -> Dim:
    if isinstance(declared, int):  # stale, where the batch axis was made free on the inputs only
        is_known = isinstance(inferred, int) or inferred.value is not None
        return inferred if is_known else declared
    return inferred if declared.value is None else declared  # a declared name may say more than inference can


def evaluate(value: ir.Value | None, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """Returns the content of a small tensor that is the same in every run."""
    if value is None:
        return None
    if (known := small_constant(value)) is not None:
        return known
    node = value.producer()
    if node is None or not depth or node.domain or node.op_type in traits.RANDOM or subgraphs_of(node):
        return None
    (first,) = operands(node, 1)
    if node.op_type in traits.SIZE_READERS and first is not None and first.shape is not None:
        return _static_sizes(node, first.shape)
    if value.shape is None or not value.shape.is_static() or np.prod(value.shape.numpy()) > _SMALL:
        return None
    feeds = {}
    for operand in read_by(node):
        if (array := evaluate(operand, depth - 1)) is None:
            return None
        feeds[str(operand.name)] = array
    return run_node(node, feeds)[value.index() or 0]


def _static_sizes(node: ir.Node, shape: ir.Shape) -> np.ndarray | None:
    """Returns the result of a Shape or Size node, if the sizes that it reads are numbers."""
    if node.op_type == "Size":
        return np.array(np.prod(shape.numpy()), np.int64) if shape.is_static() else None
    dims = list(shape)[attribute(node, "start") : attribute(node, "end")]
    return np.array(dims, np.int64) if all(isinstance(dim, int) for dim in dims) else None


def run_node(node: ir.Node, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Computes a standard node's outputs in NumPy, from its inputs by name."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    assert node.graph is not None
    version = node.version or node.graph.opset_imports.get("") or onnx.defs.onnx_opset_version()
    inputs = [onnx.helper.make_empty_tensor_value_info(name) for name in feeds]
    outputs = [onnx.helper.make_empty_tensor_value_info(str(value.name)) for value in node.outputs]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "constant", inputs, outputs)
    return [np.asarray(result) for result in ReferenceEvaluator(graph, opsets={"": version}).run(None, feeds)]
