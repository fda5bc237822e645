"""What every stage shares about graphs: versions, our operator domain and small queries."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

# The newest versions that onnxruntime-training 1.19.2 loads are IR 10 and opset 21.
OPSET = 20
IR_VERSION = 10

# The domain of composite nodes, which exist only between export and lowering.
DOMAIN = "ort_trainer"
CONTRIB_DOMAIN = "com.microsoft"

# Node metadata: where in the user's model a node comes from.
ORIGIN = "ort_trainer.origin"
# In an origin, this comes before the name of the activation checkpoint around the node. Every rewrite keeps origins.
IN_CHECKPOINT = ", in checkpoint "

Dim = int | ir.SymbolicDim


def new_model() -> ir.Model:
    graph = ir.Graph([], [], nodes=[], name="ort_trainer", opset_imports={"": OPSET})
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="ort_trainer")


def add_input(graph: ir.Graph, name: str, dtype: ir.DataType, dims: Iterable[Dim | str]) -> ir.Value:
    value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(dims))
    graph.inputs.append(value)
    return value


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """Returns the content of an initializer or a Constant. An input's default is no constant."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar_of(value: ir.Value | None) -> float | None:
    """Returns the content of a constant with one element."""
    array = constant_of(value)
    return array.item() if array is not None and array.size == 1 else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def operands(node: ir.Node, count: int | None = None) -> list[Any]:
    """Returns the node's inputs, cut or padded with None to `count`."""
    return list(node.inputs) if count is None else [*node.inputs, *[None] * count][:count]


def produced_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """Returns the value's node, if it is of this type."""
    producer = None if value is None else value.producer()
    return producer if producer is not None and producer.op_type == op_type else None


def is_floating(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def origin(node: ir.Node) -> str:
    """Says where in the user's model the node comes from, for a message."""
    return node.metadata_props.get(ORIGIN, f"node {node.name!r}").partition(IN_CHECKPOINT)[0]


def checkpoint_of(node: ir.Node) -> str | None:
    """Names the activation checkpoint around the node. It is empty outside all, and None for a node without origin."""
    noted = node.metadata_props.get(ORIGIN)
    return None if noted is None else noted.partition(IN_CHECKPOINT)[2]


class UnsupportedNodeError(Exception):
    """Raised by a rule with its reason. Drivers gather these and report them together."""
