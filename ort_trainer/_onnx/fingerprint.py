"""Identifies an ONNX model by its nodes and weights."""

import hashlib
from collections.abc import Iterator

import onnx_ir as ir

from ort_trainer._convert import all_graphs


def fingerprint_of(model: ir.Model) -> str:
    """Returns a hash that is the same wherever the file and its weights are stored, and whatever its notes say.

    Run folders keep it, so it must never change. That is why it is taken before the model is converted.
    """
    digest = hashlib.sha256()
    for part in _parts(model):
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()


def _parts(model: ir.Model) -> Iterator[bytes]:
    for graph in all_graphs(model):
        yield repr([value.name for value in graph.outputs]).encode()
        for name, value in sorted(graph.initializers.items()):
            yield name.encode()
            if value.const_value is not None:
                yield from _tensor_parts(value.const_value)
        for node in graph:
            names = [value and value.name for value in (*node.inputs, *node.outputs)]
            yield repr([node.domain, node.op_type, *names]).encode()
            for name, found in sorted(node.attributes.items()):
                yield name.encode()
                if found.type == ir.AttributeType.TENSOR and not found.is_ref():
                    yield from _tensor_parts(found.as_tensor())
                elif found.type != ir.AttributeType.GRAPH and not found.is_ref():
                    yield ir.serde.serialize_attribute(found).SerializeToString()


def _tensor_parts(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    yield repr([int(tensor.dtype), *tensor.shape.numpy()]).encode()
    if tensor.dtype == ir.DataType.STRING:
        yield from ir.serde.serialize_tensor(tensor).string_data
    else:
        yield tensor.tobytes()
