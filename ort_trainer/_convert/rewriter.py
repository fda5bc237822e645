"""Replaces one node by others, in any subgraph and at any opset, and keeps the names that the model knows."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ort_trainer._convert.tensor_types import evaluate, infer_node, rank_of
from ort_trainer._graph import OPSET, ORIGIN, UnsupportedNodeError, is_used

END = 2**63 - 1  # of a slice that runs to the end

# A rule returns what replaces the node's outputs, or None if the node can stay.
Result = ir.Value | Sequence[ir.Value | None] | None
Rule = Callable[["Rewriter", ir.Node], Result]


class Names:
    """Hands out names that no value or node of the model has. The same model always gets the same ones."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = {node.name for node in model.graph.all_nodes()}
        for graph in model.graphs():
            values = itertools.chain(graph.inputs, graph.initializers.values(), *(node.outputs for node in graph))
            self._taken.update(value.name for value in values)
        self._counts: dict[str, int] = {}

    def new(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class Rewriter:
    """`op.Mul(x, 2.0)` adds a node of opset 20 before the old one, whatever the model's opset is.

    A Python number takes the type of the tensor beside it, and a list becomes an int64 vector. Constants are nodes, so
    that no trainer takes them for weights. `op.like` makes the old node's successor, at opset `version`.
    """

    def __init__(self, node: ir.Node, names: Names, version: int = OPSET) -> None:
        assert node.graph is not None
        self.names, self.version = names, version
        self._old, self._graph = node, node.graph
        self._added: list[ir.Node] = []
        self.successor: ir.Node | None = None

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int = 1, version: int = OPSET
    ) -> Sequence[ir.Value]:
        """Attributes that are None are left out."""
        values = [self._as_value(given, inputs) for given in inputs]
        while values and values[-1] is None:
            values.pop()
        given = {name: value for name, value in attributes.items() if value is not None}
        node = ir.node(op_type, values, given, num_outputs=outputs, version=version)
        self.add(node)
        return node.outputs

    def like(self, inputs: Sequence[Any], *, outputs: int | None = None, **changes: Any) -> Sequence[ir.Value]:
        """The old node with other inputs, and with some attributes changed."""
        old = self._old
        results = self.node(
            old.op_type, inputs, {**old.attributes, **changes}, outputs or len(old.outputs), self.version
        )
        self.successor = self._added[-1]
        return results

    def add(self, node: ir.Node) -> None:
        """Takes in a node that belongs to no graph, and names it."""
        stem = (self._old.name or self._old.outputs[0].name or "").partition("//")[0]
        node.name = self.names.new(f"{stem}//{node.op_type}")
        for output in node.outputs:
            output.name = self.names.new(f"{node.name}:{output.index()}")
        if ORIGIN in self._old.metadata_props:
            node.metadata_props[ORIGIN] = self._old.metadata_props[ORIGIN]
        self._graph.insert_before(self._old, node)
        self._added.append(node)
        infer_node(node, node.version or OPSET)

    def constant(self, data: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        if dtype.is_floating_point():  # float32's extremes stand for "no limit" in float16 models too
            limit = float(ml_dtypes.finfo(dtype.numpy()).max)
            data = np.where(np.isinf(data), data, np.clip(np.asarray(data, np.float64), -limit, limit))
        return self.Constant(value=ir.tensor(np.asarray(data, dtype.numpy())))

    def constant_like(self, data: Any, like: ir.Value) -> ir.Value:
        if like.dtype is None:
            return self.CastLike(self.constant(data, ir.DataType.FLOAT), like)
        return self.constant(data, like.dtype)

    def cast_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        return self.CastLike(value, like) if like.dtype is None else self.cast(value, like.dtype)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.Cast(value, to=dtype)

    def folded(self, value: ir.Value) -> ir.Value:
        """A single constant, if the value is one."""
        array = evaluate(value)
        return value if array is None else self.Constant(value=ir.tensor(array))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of one axis, as a scalar."""
        return self.Gather(self.Shape(value), self.constant(axis))

    def integers(self, value: ir.Value | None, what: str) -> list[int] | None:
        """For an input that has to become an attribute."""
        if value is None:
            return None
        if value.is_graph_input() and value.is_initializer():  # some exporters list every constant as an input
            assert value.graph is not None
            value.graph.inputs.remove(value)
        if (array := evaluate(value)) is None:
            raise UnsupportedNodeError(f"its {what} are computed at run time")
        return [int(item) for item in array.ravel()]

    def rank(self, value: ir.Value) -> int:
        if (rank := rank_of(value)) is None:
            raise UnsupportedNodeError(f"the number of axes of {value.name!r} is not known")
        return rank

    def replace(self, result: ir.Value | Sequence[ir.Value | None]) -> list[ir.Node]:
        """Removes the old node and all that only it needed. Returns the new nodes."""
        old, results = self._old, [result] if isinstance(result, ir.Value) else list(result)
        pairs = list(itertools.zip_longest(old.outputs, results[: len(old.outputs)]))
        for before, after in pairs:
            if after is None and is_used(before):
                raise UnsupportedNodeError(f"nothing stands for its output {before.name!r}")
        last = results[0].producer() if results[0] is not None else None
        heir = self.successor or (last if last in self._added else None)
        renamed: set[ir.Value] = set()
        for before, after in pairs:
            if after is not None and before.name:
                self._hand_over(before, after, renamed)
        if heir is not None:
            heir.name, heir.doc_string = old.name or heir.name, old.doc_string
            heir.metadata_props.update(old.metadata_props)
        sources = list(old.inputs)
        self._graph.remove(old, safe=True)
        release([*sources, *(output for node in self._added for output in node.outputs)], keep=(heir, last))
        return [node for node in self._added if node.graph is not None]

    def _hand_over(self, before: ir.Value, after: ir.Value, renamed: set[ir.Value]) -> None:
        is_new = after.producer() in self._added and after not in renamed
        if not is_new and before.is_graph_output():
            after, is_new = self.Identity(after), True
        if is_new:
            after.name, after.doc_string = before.name, before.doc_string
            after.type = after.type or before.type
            after.shape = after.shape if before.shape is None else before.shape
            after.metadata_props.update(before.metadata_props)
            renamed.add(after)
        before.replace_all_uses_with(after, replace_graph_outputs=True)

    def _as_value(self, given: Any, siblings: Sequence[Any]) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, list):
            return self.constant(given)
        tensors = [value for value in siblings if isinstance(value, ir.Value) and value.dtype != ir.DataType.BOOL]
        return self.constant_like(given, tensors[0]) if tensors else self.constant(given)


def release(values: Iterable[ir.Value | None], keep: Sequence[ir.Node | None] = ()) -> None:
    """Removes those of the values that nothing reads, and what only they needed. Other dead code is the user's."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or is_used(value) or value.is_graph_input():
            continue
        node = value.producer()
        if value.is_initializer() and value.graph is not None:
            del value.graph.initializers[str(value.name)]
        elif node is not None and node.graph is not None and node not in keep and not any(map(is_used, node.outputs)):
            pending.extend(node.inputs)
            node.graph.remove(node, safe=True)
