"""Adds nodes to a graph and keeps track of their types and symbolic shapes."""

import copy
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_trainer._graph import DOMAIN, OPSET, ORIGIN, Dim, UnsupportedNodeError, is_floating
from ort_trainer._graph.names import Names, names_of
from ort_trainer._graph.ports import Role, has_role
from ort_trainer._graph.tensor_types import Inferred, infer_outputs, small_constant

INT64 = ir.DataType.INT64

# What replaces the outputs of a node, or None to leave the node alone.
Replacement = ir.Value | Sequence[ir.Value | None] | None

_MAX_SHAPE_ELEMENTS = 16  # inference reads constants up to this size, such as axes and pads
_PLAIN_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT, ir.AttributeType.STRING)


class Builder:
    """Adds nodes to a graph: `op.Mul(x, 2.0)` adds one of opset 20 and returns its output.

    A Python number takes the type of the tensor beside it, and a list becomes an int64 vector. Dimensions with equal
    names are equal at run time, and `op.shape` computes any of them from the first tensor that has it.
    """

    def __init__(
        self, graph: ir.Graph, *, avoid: Collection[ir.Node] = (), names: Names | None = None, find_sizes: bool = True
    ) -> None:
        """With `find_sizes`, looks through the graph for tensors to read sizes from, except the outputs of `avoid`."""
        self.graph = graph
        self.names = names or names_of(graph)
        self.cursor: ir.Node | None = None  # new nodes go before it, or at the end
        self.origin: str | None = None
        self._constants: dict[Hashable, ir.Value] = {}
        self._inferred: dict[Hashable, list[Inferred]] = {}
        self._dim_sources: dict[str, tuple[ir.Value, int]] = {}
        self._shapes: dict[tuple[str, ...], ir.Value] = {}
        self._replaced: dict[ir.Value, ir.Value] = {}
        if find_sizes:
            results = [value for node in graph if node not in avoid for value in node.outputs]
            for value in (*graph.inputs, *results):
                self._register_dims(value)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
        opset: int | None = None,
    ) -> Sequence[ir.Value]:
        """Adds a node and returns all its outputs. Attributes that are None are left out."""
        values = [self._as_value(given, inputs) for given in inputs]
        attributes = {name: _as_attribute(name, given) for name, given in (attributes or {}).items()}
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, version=opset)
        self.add(node)
        return node.outputs

    def add(self, node: ir.Node) -> None:
        """Takes in a node that belongs to no graph. Names it, and sets the types of its outputs."""
        self._name(node)
        if self.origin is not None:
            node.metadata_props[ORIGIN] = self.origin
        elif self.cursor is not None and ORIGIN in self.cursor.metadata_props:
            node.metadata_props.setdefault(ORIGIN, self.cursor.metadata_props[ORIGIN])
        if self.cursor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.cursor, node)
        self._infer(node)

    def subgraph(self, name: str, inputs: Sequence[ir.Value] = ()) -> "Builder":
        """Returns the builder of a new body or branch, whose names differ from those of this graph."""
        return Builder(ir.Graph(inputs, [], nodes=[], name=name), names=self.names)

    def high_level(self, op_type: str, *inputs: Any, like: ir.Value, **attributes: Any) -> ir.Value:
        """Adds a node of our own domain, for lowering to turn into kernels. Its result is typed as `like`."""
        return self.typed_as(self.node(op_type, inputs, attributes, domain=DOMAIN)[0], like)

    def constant(self, data: Any, dtype: ir.DataType | None = INT64) -> ir.Value:
        assert dtype is not None
        array = np.asarray(data, dtype=dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self.names.numbered("constant/")
            value = ir.val(name, dtype, array.shape, const_value=ir.tensor(array, name=name))
            self.graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def output(self, name: str, value: ir.Value) -> None:
        """Makes the value the graph's next output."""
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
                name = old.name
                old.name = self.names.numbered("replaced/")
                new.name = name
            if new.producer() is not None and old.shape is not None:
                self.typed_as(new, old)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            self._replaced[old] = new

    @staticmethod
    def typed_as(value: ir.Value, like: ir.Value) -> ir.Value:
        """Gives the value the type and shape of `like`, and returns it."""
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
        """Returns the int64 vector of these dimensions."""
        dims = tuple(dims)
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims)
        key = tuple(map(str, dims))
        if key not in self._shapes:
            if len(dims) > 1:
                self._shapes[key] = self.Concat(*(self.shape([dim]) for dim in dims), axis=0)
            else:
                source, axis = self._dim_sources[key[0]]
                while source in self._replaced:
                    source = self._replaced[source]
                self._shapes[key] = self.Shape(source, start=axis, end=axis + 1)
        return self._shapes[key]

    def product(self, dims: Iterable[Dim]) -> Dim:
        """Returns the dimension that these multiply to, which `shape` and `size` can compute."""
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
        """Returns one dimension as a scalar."""
        if isinstance(dim, int):
            return self.constant(dim, dtype)
        return self.cast(self.Squeeze(self.shape([dim])), dtype)

    def positions(self, dim: Dim) -> ir.Value:
        """Returns the vector 0, 1, ..., dim - 1."""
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
        """Sums over all axes but axis 1."""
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

    def _name(self, node: ir.Node) -> None:
        for output in node.outputs:
            output.name = self.names.numbered(f"{node.op_type}/")
        node.name = node.outputs[0].name

    def _infer(self, node: ir.Node) -> None:
        if node.domain:
            self.graph.opset_imports.setdefault(node.domain, 1)
            return
        if node.op_type in ("Scan", "Loop"):  # its body reads values that inference for one node cannot see
            return
        key = _inference_key(node)
        if key is None or key not in self._inferred:
            schema = onnx.defs.get_schema(node.op_type, node.version or OPSET)
            found = infer_outputs(node, schema, _shape_constant)
            self._inferred[key] = [found.get(output, Inferred(None, None)) for output in node.outputs]
        for output, (kind, shape) in zip(node.outputs, self._inferred[key], strict=True):
            output.type = copy.copy(kind)
            output.shape = None if shape is None else shape.copy()

    def _register_dims(self, value: ir.Value) -> None:
        """Names the value's unknown dimensions, and notes it as the source of those that have none yet."""
        if (shape := value.shape) is None:
            return
        for axis, dim in enumerate(shape.dims):
            if isinstance(dim, int) or (name := dim.value) in self._dim_sources:
                continue
            if name is None:
                name = self.names.dimension()
                value.shape = shape = ir.Shape([*shape.dims[:axis], name, *shape.dims[axis + 1 :]])
            if not _may_be_absent(value):
                self._dim_sources[name] = (value, axis)

    def _as_value(self, given: Any, siblings: Sequence[Any]) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, list | tuple):
            return self.constant(given)
        tensors = [value for value in siblings if isinstance(value, ir.Value) and value.dtype != ir.DataType.BOOL]
        return self._number(given, tensors)

    def _number(self, number: float, beside: Sequence[ir.Value]) -> ir.Value:
        if isinstance(number, float):
            floating = (value.dtype for value in beside if is_floating(value))
            return self.constant(number, next(floating, ir.DataType.FLOAT))
        return self.constant(number, beside[0].dtype if beside else INT64)


def _as_attribute(name: str, given: Any) -> Any:
    """Types a list of integers, which onnx_ir would first test against several slow protocols."""
    is_integers = isinstance(given, list | tuple) and given and all(type(item) is int for item in given)
    return ir.AttrInt64s(name, given) if is_integers else given


def _with_dims(value: ir.Value, dims: Iterable[Dim]) -> ir.Value:
    value.shape = ir.Shape(dims)
    return value


def _may_be_absent(value: ir.Value) -> bool:
    """Tells whether it is noise that a kernel may draw itself, or an input that the forward pass does not have yet."""
    return has_role(value, Role.COTANGENT) or (value.dtype == ir.DataType.UINT16 and has_role(value, Role.NOISE))


def _shape_constant(value: ir.Value) -> np.ndarray | None:
    return small_constant(value, _MAX_SHAPE_ELEMENTS)


def _inference_key(node: ir.Node) -> Hashable | None:
    """Returns all that inference reads from the node, unless a tensor or a graph is among its attributes."""
    key: list[object] = [node.op_type, node.version, len(node.outputs)]
    for name, found in node.attributes.items():
        if found.type not in _PLAIN_ATTRIBUTES:
            return None
        key.append((name, repr(found.value)))
    for value in node.inputs:
        if value is None:
            key.append(None)
            continue
        dims = None if value.shape is None else value.shape.dims
        content = _shape_constant(value)
        key.append((type(value.type), value.dtype, dims, None if content is None else content.tobytes()))
    return tuple(key)
