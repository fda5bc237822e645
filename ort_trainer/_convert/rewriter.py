"""Replaces one node by others, in any subgraph and at any opset, and keeps the names that the model knows."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ort_trainer._graph import OPSET, ORIGIN, UnsupportedNodeError, is_used
from ort_trainer._graph.builder import INT64, Builder, Replacement
from ort_trainer._graph.names import Names
from ort_trainer._graph.tensor_types import evaluate, infer_node, rank_of

END = 2**63 - 1  # of a slice that runs to the end

Rule = Callable[["Rewriter", ir.Node], Replacement]


class Rewriter(Builder):
    """A builder for the nodes that replace one node of a user's file.

    They are named after the old node, and their types may stay unknown. Constants are nodes, so that no trainer takes
    them for weights. `op.like` makes the old node's successor, at `opset`. All other nodes are of opset 20.
    """

    def __init__(self, node: ir.Node, names: Names, opset: int = OPSET) -> None:
        assert node.graph is not None
        super().__init__(node.graph, names=names, find_sizes=False)
        self.cursor = node
        self.origin = node.metadata_props.get(ORIGIN)
        self.opset = opset
        self.successor: ir.Node | None = None
        self._old = node
        self._added: list[ir.Node] = []

    def like(self, inputs: Sequence[Any], *, outputs: int | None = None, **changes: Any) -> Sequence[ir.Value]:
        """Adds the old node with other inputs, and with some attributes changed."""
        old = self._old
        attributes = {**old.attributes, **changes}
        results = self.node(old.op_type, inputs, attributes, outputs=outputs or len(old.outputs), opset=self.opset)
        self.successor = self._added[-1]
        return results

    def add(self, node: ir.Node) -> None:
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        node.version = node.version or OPSET
        super().add(node)
        self._added.append(node)

    def constant(self, data: Any, dtype: ir.DataType | None = INT64) -> ir.Value:
        assert dtype is not None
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

    def folded(self, value: ir.Value) -> ir.Value:
        """Returns a single constant if the value is the same in every run, and otherwise the value."""
        array = evaluate(value)
        return value if array is None else self.Constant(value=ir.tensor(array))

    def axis_size(self, value: ir.Value, axis: int) -> ir.Value:
        """Returns the length of one axis, as a scalar."""
        return self.Gather(self.Shape(value), self.constant(axis))

    def integers(self, value: ir.Value | None, what: str) -> list[int] | None:
        """Returns the elements of an input that has to become an attribute."""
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

    def finish(self, result: ir.Value | Sequence[ir.Value | None]) -> list[ir.Node]:
        """Puts the result in the old node's place, and removes all that only it needed. Returns the new nodes."""
        old = self._old
        results = [result] if isinstance(result, ir.Value) else list(result)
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
            heir.name = old.name or heir.name
            heir.doc_string = old.doc_string
            heir.metadata_props.update(old.metadata_props)
        sources = list(old.inputs)
        self.graph.remove(old, safe=True)
        release([*sources, *(output for node in self._added for output in node.outputs)], keep=(heir, last))
        return [node for node in self._added if node.graph is not None]

    def _hand_over(self, before: ir.Value, after: ir.Value, renamed: set[ir.Value]) -> None:
        """Gives `after` the readers of `before`. A new value also takes its name and notes, once."""
        is_new = after.producer() in self._added and after not in renamed
        if not is_new and before.is_graph_output():
            after = self.Identity(after)
            is_new = True
        if is_new:
            after.name = before.name
            after.doc_string = before.doc_string
            after.type = after.type or before.type
            after.shape = after.shape if before.shape is None else before.shape
            after.metadata_props.update(before.metadata_props)
            renamed.add(after)
        before.replace_all_uses_with(after, replace_graph_outputs=True)

    def _name(self, node: ir.Node) -> None:
        stem = (self._old.name or self._old.outputs[0].name or "").partition("//")[0]
        node.name = self.names.new(f"{stem}//{node.op_type}")
        for output in node.outputs:
            output.name = self.names.new(f"{node.name}:{output.index()}")

    def _infer(self, node: ir.Node) -> None:
        infer_node(node, node.version or OPSET)

    def _number(self, number: float, beside: Sequence[ir.Value]) -> ir.Value:
        return self.constant_like(number, beside[0]) if beside else self.constant(number)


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
