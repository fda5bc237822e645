"""The reasons why a row is live, and the nodes that turn them into a flag for each row when the graph runs."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import FLOAT, add_kernel, is_kernel
from ort_trainer._graph import Dim, dataflow
from ort_trainer._graph.builder import Builder

# The numbers of some reasons, in ascending order. A row is live if any of them holds.
Reasons = tuple[int, ...]


class RowFlags:
    """Hands out reasons, and adds nodes only for those whose flags are asked for."""

    def __init__(self, graph: ir.Graph, readers: Collection[str]) -> None:
        """`readers` are the kernels that will be given flags, which therefore cannot depend on one of them."""
        self._graph = graph
        self._readers = readers
        self._numbers: dict[Hashable, int] = {}
        self._recipes: list[Callable[[], ir.Value]] = []
        self._flags: dict[Reasons, ir.Value | None] = {}

    def given(self, flags: ir.Value) -> Reasons:
        """The graph has these flags already."""
        return self._reason(flags, lambda: flags)

    def position(self, batch: Dim, length: Dim, position: int) -> Reasons:
        """One position of each sample is read."""

        def add() -> ir.Value:
            op = self._op
            is_read = op.Equal(op.positions(length), op.Mod(position, op.size(length)))
            return op.Reshape(op.Expand(op.cast(is_read, FLOAT), op.shape([batch, length])), [-1])

        return self._reason(("position", batch, length, position), add)

    def indexed(self, batch: Dim, length: Dim, indices: ir.Value) -> Reasons:
        """Pairs of a sample and a position are read."""

        def add() -> ir.Value:
            op = self._op
            ones = op.Expand(op.constant(1, FLOAT), op.Shape(indices, end=-1))
            return op.Reshape(op.ScatterND(op.zeros([batch, length], FLOAT), indices, ones), [-1])

        return self._reason(("indexed", batch, length, indices), add)

    def unmasked(self, dims: Sequence[Dim], mask: ir.Value) -> Reasons:
        """The rows, which have these dimensions, are multiplied by a mask, as before a mean over positions."""

        def add() -> ir.Value:
            op = self._op
            return op.Reshape(op.Expand(op.Abs(op.cast(mask, FLOAT)), op.shape([*dims, 1])), [-1])

        return self._reason(("unmasked", tuple(dims), mask), add)

    def labelled(self, labels: ir.Value, ignore_index: int) -> Reasons:
        """A loss reads the rows whose labels it does not ignore."""

        def add() -> ir.Value:
            return self._op.cast(self._op.Not(self._op.Equal(labels, ignore_index)), FLOAT)

        return self._reason(("labelled", labels, ignore_index), add)

    def visible(self, key_ranges: ir.Value, sizes: tuple[Dim, Dim, Dim], queries: Reasons | None) -> Reasons:
        """Attention reads the keys that its live queries see. `sizes` are the batch's, the queries' and the keys'."""

        def add() -> ir.Value:
            live = None if queries is None else self.flags(queries)
            arguments = {"key_ranges": key_ranges, "sizes": self._op.shape(sizes), "live_queries": live}
            return add_kernel(self._op, "VisibleKeys", last_output="live_rows", **arguments).outputs[0]

        return self._reason(("visible", key_ranges, sizes, queries), add)

    def flags(self, reasons: Reasons) -> ir.Value | None:
        """Returns a vector of flags, or None if they come too late. Its nodes go to the end of the graph."""
        if reasons not in self._flags:
            self._flags[reasons] = self._combined(reasons) if len(reasons) > 1 else self._single(reasons[0])
        return self._flags[reasons]

    @functools.cached_property
    def _op(self) -> Builder:
        return Builder(self._graph)

    def _reason(self, key: Hashable, recipe: Callable[[], ir.Value]) -> Reasons:
        if key not in self._numbers:
            self._numbers[key] = len(self._recipes)
            self._recipes.append(recipe)
        return (self._numbers[key],)

    def _single(self, reason: int) -> ir.Value | None:
        flags = self._recipes[reason]()
        sources = dataflow.producers(dataflow.upstream([flags]))
        return None if any(is_kernel(node, *self._readers) for node in sources) else flags

    def _combined(self, reasons: Reasons) -> ir.Value | None:
        # Each layer adds a reason to those of the next, so all but the last have been combined before.
        parts = [self.flags(reasons[:-1]), self.flags(reasons[-1:])]
        return None if None in parts else self._op.Max(*parts)
