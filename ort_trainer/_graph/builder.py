"""Adds nodes to a graph and keeps track of their types and symbolic shapes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_trainer._graph import DOMAIN, OPSET, ORIGIN, UnsupportedNodeError, constant_of, is_floating
from ort_trainer._graph.ports import Role, has_role

Dim = int | ir.SymbolicDim
INT64 = ir.DataType.INT64

# Process-wide, so that builders working on one graph in turn never repeat a name.
_serial = itertools.count()


class Builder:
    """`op.Mul(x, 2.0)` adds a node and returns its output.

    A Python number takes the type of the tensor beside it, and a list becomes an int64 vector. Dimensions with equal
    names are equal at run time, and `op.shape` computes any of them from the first tensor that has it.
    """

    def __init__(self, graph: ir.Graph, *, avoid: frozenset[ir.Node] = frozenset()) -> None:
        """Sizes are never read from the outputs of the nodes in `avoid`."""
        self.graph = graph
        self.cursor: ir.Node | None = None  # new nodes go before it, or at the end
        self.origin: str | None = None
        self._constants: dict[tuple, ir.Value] = {}
        self._sources: dict[str, tuple[ir.Value, int]] = {}
        self._shapes: dict[tuple, ir.Value] = {}
        self._replaced: dict[ir.Value, ir.Value] = {}
        for value in itertools.chain(graph.inputs, *(node.outputs for node in graph if node not in avoid)):
            self._register_dims(value)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
    ) -> Sequence[ir.Value]:
        values = [self._as_value(given, inputs) for given in inputs]
        results = [ir.Value(name=f"{op_type}/{next(_serial)}") for _ in range(outputs)]
        node = ir.node(op_type, values, attributes or {}, domain=domain, outputs=results, name=results[0].name)
        if self.origin is not None:
            node.metadata_props[ORIGIN] = self.origin
        if self.cursor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.cursor, node)
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        elif op_type != "Scan":  # its body reads values that inference for one node cannot see
            _infer_types(node)
        return results

    def high_level(self, op_type: str, *inputs: Any, like: ir.Value, **attributes: Any) -> ir.Value:
        """A node of our own domain, for lowering to turn into kernels. Its result is typed as `like`."""
        return self.typed_as(self.node(op_type, inputs, attributes, domain=DOMAIN)[0], like)

    def constant(self, data: Any, dtype: ir.DataType | None = INT64) -> ir.Value:
        assert dtype is not None
        array = np.asarray(data, dtype=dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"constant/{next(_serial)}"
            value = ir.val(name, dtype, array.shape, const_value=ir.tensor(array, name=name))
            self.graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def output(self, name: str, value: ir.Value) -> None:
        if value.producer() is None or value.is_graph_output():
            value = self.Identity(value)
        value.name = name
        self.graph.outputs.append(value)

    def replace(self, node: ir.Node, values: Sequence[ir.Value | None]) -> None:
        """Gives the node's readers `values` instead. The node stays until dead code is removed."""
        for old, new in zip(node.outputs, values, strict=False):
            if new is None:
                continue
            if old.is_graph_output():
                if new.producer() is None or new.is_graph_output():
                    new = self.Identity(new)
                name, old.name = old.name, f"replaced/{next(_serial)}"
                new.name = name
            if new.producer() is not None and old.shape is not None:
                self.typed_as(new, old)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            self._replaced[old] = new

    @staticmethod
    def typed_as(value: ir.Value, like: ir.Value) -> ir.Value:
        value.type = like.type
        value.shape = None if like.shape is None else like.shape.copy()
        return value

    def dims(self, value: ir.Value) -> list[Dim]:
        if value.shape is None:
            raise UnsupportedNodeError("the rank of one of its tensors is unknown")
        self._register_dims(value)
        return list(value.shape)

    def rank(self, value: ir.Value) -> int:
        return len(self.dims(value))

    def shape(self, dims: Iterable[Dim]) -> ir.Value:
        """The int64 vector of these dimensions."""
        dims = tuple(dims)
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims)
        key = tuple(map(str, dims))
        if key not in self._shapes:
            if len(dims) > 1:
                self._shapes[key] = self.Concat(*(self.shape([dim]) for dim in dims), axis=0)
            else:
                source, axis = self._sources[key[0]]
                while source in self._replaced:
                    source = self._replaced[source]
                self._shapes[key] = self.Shape(source, start=axis, end=axis + 1)
        return self._shapes[key]

    def product(self, dims: Iterable[Dim]) -> Dim:
        dims = list(dims)
        factors: list[Dim] = [dim for dim in dims if not isinstance(dim, int)]
        known = math.prod(dim for dim in dims if isinstance(dim, int))
        if known != 1 or not factors:
            factors.append(known)
        if len(factors) == 1:
            return factors[0]
        name = "*".join(f"({factor})" for factor in factors)
        if (name,) not in self._shapes:
            self._shapes[name,] = functools.reduce(self.Mul, (self.shape([factor]) for factor in factors))
        return ir.SymbolicDim(name)

    def size(self, dim: Dim, dtype: ir.DataType | None = INT64) -> ir.Value:
        """One dimension as a scalar."""
        if isinstance(dim, int):
            return self.constant(dim, dtype)
        return self.cast(self.Squeeze(self.shape([dim])), dtype)

    def positions(self, dim: Dim) -> ir.Value:
        """The vector 0, 1, ..., dim - 1."""
        return _with_dims(self.Range(0, self.size(dim), 1), [dim])

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return value if value.dtype == dtype else self.Cast(value, to=dtype)

    def reshape(self, value: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        if value.shape is not None and list(value.shape) == list(dims):
            return value
        return _with_dims(self.Reshape(value, self.shape(dims), allowzero=1), dims)

    def expand(self, value: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        if value.shape is not None and list(value.shape) == list(dims):
            return value
        return _with_dims(self.Expand(value, self.shape(dims)), dims)

    def zeros(self, dims: Sequence[Dim], dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return _with_dims(self.ConstantOfShape(self.shape(dims), value=ir.tensor([0], dtype=dtype)), dims)

    def zeros_like(self, value: ir.Value) -> ir.Value:
        return self.zeros(self.dims(value), value.dtype)

    def sum(self, value: ir.Value, axes: Iterable[int], *, keep: bool = False) -> ir.Value:
        axes = list(axes)
        return self.ReduceSum(value, axes, keepdims=int(keep)) if axes else value

    def channel_sum(self, value: ir.Value) -> ir.Value:
        # The runtime has fast paths for sums over the last axes and over the first, but not for both at once.
        return self.sum(self.sum(value, range(2, self.rank(value))), [0])

    def along_channels(self, vector: ir.Value, of: ir.Value) -> ir.Value:
        """Shapes a vector so that it broadcasts along axis 1."""
        return self.reshape(vector, [self.dims(of)[1]] + [1] * (self.rank(of) - 2))

    def transpose(self, value: ir.Value, order: Iterable[int]) -> ir.Value:
        order = list(order)
        return value if order == sorted(order) else self.Transpose(value, perm=order)

    def swap(self, value: ir.Value, first: int, second: int) -> ir.Value:
        order = list(range(self.rank(value)))
        order[first], order[second] = order[second], order[first]
        return self.transpose(value, order)

    def _register_dims(self, value: ir.Value) -> None:
        if value.shape is None or value.shape.is_static():
            return
        if any(isinstance(dim, ir.SymbolicDim) and dim.value is None for dim in value.shape):
            value.shape = ir.Shape(
                f"d{next(_serial)}" if isinstance(dim, ir.SymbolicDim) and dim.value is None else dim
                for dim in value.shape
            )
        if value.dtype == ir.DataType.UINT16 and has_role(value, Role.NOISE):
            return  # dropout's bits need not exist at run time, where a kernel draws them itself
        for axis, dim in enumerate(value.shape):
            if not isinstance(dim, int):
                self._sources.setdefault(str(dim), (value, axis))

    def _as_value(self, given: Any, siblings: Sequence[Any]) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, list | tuple):
            return self.constant(given)
        tensors = [value for value in siblings if isinstance(value, ir.Value) and value.dtype != ir.DataType.BOOL]
        if isinstance(given, float):
            return self.constant(given, next((v.dtype for v in tensors if is_floating(v)), ir.DataType.FLOAT))
        return self.constant(given, tensors[0].dtype if tensors else INT64)


def _with_dims(value: ir.Value, dims: Iterable[Dim]) -> ir.Value:
    value.shape = ir.Shape(dims)
    return value


def _infer_types(node: ir.Node) -> None:
    types, data = {}, {}
    for value in node.inputs:
        if value is None:
            continue
        if value.type is None:
            raise UnsupportedNodeError("the type of one of its tensors is unknown")
        name = str(value.name)
        types[name] = ir.serde.serialize_type(value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[name], value.shape)
        array = constant_of(value)
        if array is not None and array.size <= 16:
            data[name] = onnx.numpy_helper.from_array(array, name)
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedNodeError(f"this form of the operation is not built ({error})") from error
    for output in node.outputs:
        if output.name in inferred:
            output.type = ir.serde.deserialize_type_proto_for_type(inferred[output.name])
            output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[output.name])
