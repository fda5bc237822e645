"""Types, shapes and constant values, worked out node by node.

Inference over a whole model would need it in one protobuf and at one opset. A model under conversion is neither: each
node carries its own opset in `node.version`.
"""

import functools
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ort_trainer._graph import attribute, constant_of, operands

# Axes, pads and shapes are small. Larger constants are weights, and are never read here.
_SMALL = 256
_MAX_DEPTH = 32
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@functools.cache
def schema_at(op_type: str, version: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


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
                yield value, formals[min(index, len(formals) - 1)]


def is_random(node: ir.Node) -> bool:
    return node.op_type.startswith(_RANDOM)


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def evaluate(value: ir.Value | None, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """The content of a small tensor that is the same in every run."""
    if value is None or (known := _small_constant(value)) is not None:
        return None if value is None else known
    node = value.producer()
    if node is None or not depth or node.domain or is_random(node) or subgraphs_of(node):
        return None
    shape = None if (first := operands(node, 1)[0]) is None else first.shape
    if node.op_type == "Shape" and shape is not None:
        dims = list(shape)[attribute(node, "start") : attribute(node, "end")]
        return np.array(dims, np.int64) if all(isinstance(dim, int) for dim in dims) else None
    if node.op_type == "Size" and shape is not None:
        return np.array(np.prod(shape.numpy()), np.int64) if shape.is_static() else None
    if value.shape is None or not value.shape.is_static() or np.prod(value.shape.numpy()) > _SMALL:
        return None
    feeds = {}
    for operand in filter(None, node.inputs):
        if (array := evaluate(operand, depth - 1)) is None:
            return None
        feeds[str(operand.name)] = array
    return _run(node, feeds)[value.index() or 0]


def _run(node: ir.Node, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    assert node.graph is not None
    version = node.version or node.graph.opset_imports.get("") or onnx.defs.onnx_opset_version()
    inputs = [onnx.helper.make_empty_tensor_value_info(name) for name in feeds]
    outputs = [onnx.helper.make_empty_tensor_value_info(str(value.name)) for value in node.outputs]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "constant", inputs, outputs)
    return [np.asarray(result) for result in ReferenceEvaluator(graph, opsets={"": version}).run(None, feeds)]


def _small_constant(value: ir.Value) -> np.ndarray | None:
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return constant_of(value) if tensor is not None and tensor.size <= _SMALL else None


def _infer_with_onnx(node: ir.Node, schema: OpSchema) -> bool:
    types, data = {}, {}
    for value in filter(None, node.inputs):
        if value.type is None:
            return False
        name = str(value.name)
        types[name] = ir.serde.serialize_type(value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[name], value.shape)
        if value.dtype != ir.DataType.STRING and (array := _small_constant(value)) is not None:
            data[name] = onnx.numpy_helper.from_array(array, name)
    opsets = [onnx.helper.make_opsetid(node.domain, schema.since_version)]
    try:
        proto = ir.serde.serialize_node(node)
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False  # a later check of the whole model says what is wrong
    for output in node.outputs:
        if output.name in inferred:
            found = inferred[output.name]
            shape = ir.serde.deserialize_type_proto_for_shape(found)
            _merge(output, ir.serde.deserialize_type_proto_for_type(found), shape)
    return all(output.type is not None for output in node.outputs)


def _infer_from_signature(node: ir.Node, schema: OpSchema) -> None:
    """Values that share a type variable share their type."""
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
    results = [graph.outputs[node.op_type == "Loop" :] for graph in subgraphs_of(node)]
    for output, *inner in zip(node.outputs, *results, strict=False):
        same_rank = node.op_type == "If" and len({rank_of(value) for value in inner}) == 1
        rank = rank_of(inner[0]) if same_rank else None
        _merge(output, inner[0].type, None if rank is None else ir.Shape([None] * rank))


def _merge(value: ir.Value, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> None:
    """A declared name of a dimension stays, for it may say more than inference can."""
    if kind is not None and kind.dtype != ir.DataType.UNDEFINED:
        value.type = kind
    if shape is None:
        return
    if value.shape is not None and len(value.shape) == len(shape):
        shape = ir.Shape(map(_merge_dim, value.shape, shape))
    value.shape = shape


def _merge_dim(declared: int | ir.SymbolicDim, inferred: int | ir.SymbolicDim) -> int | ir.SymbolicDim:
    if isinstance(declared, int):  # stale, where the batch axis was made free on the inputs only
        return inferred if isinstance(inferred, int) or inferred.value is not None else declared
    return inferred if declared.value is None else declared
