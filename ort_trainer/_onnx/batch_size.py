"""Frees the batch size of a file that was exported for one size only, as most are that nobody meant to train."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_trainer._base.validation import warn
from ort_trainer._graph import attribute, is_floating, operands, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.dataflow import decided_by, read_by, upstream
from ort_trainer._graph.guards import ShapesByName
from ort_trainer._onnx.batch_errors import bad_batch, check_shapes
from ort_trainer._onnx.batch_totals import BatchTotal
from ort_trainer._onnx.file import OnnxFile, batch_inputs, is_numeric
from ort_trainer._onnx.shape_probe import Feeds, ProbeError, ShapeProbe, forget_shapes
from ort_trainer._onnx.sizes import SizeInference, Term

_BATCH = "batch"


class BuiltInSizeError(Exception):
    """Says why a file keeps to its batch size."""

    def __init__(self, reason: str = "That batch size is built into its graph") -> None:
        super().__init__(reason)


def fit_batch_size(file: OnnxFile, feeds: Feeds, *, trusts_losses: bool = False) -> None:
    """Frees the file's batch size if this batch needs that. Raises BuiltInSizeError and InputError."""
    if not (freed := check_shapes(file.model.graph, [array.shape for array in feeds.inputs])):
        return
    try:
        file.model = _with_free_batch(file.model, freed, feeds, trusts_losses)
    except ProbeError as error:
        raise bad_batch(file.model.graph, feeds.inputs, error) from error


def _with_free_batch(model: ir.Model, freed: Sequence[int], feeds: Feeds, trusts_losses: bool) -> ir.Model:
    """Returns a copy in which the first axis of the inputs `freed` may have any size. Raises ProbeError.

    A double batch must give, for each half, what the file gives for that half alone.
    """
    declared = batch_inputs(model.graph)[freed[0]].shape
    assert declared is not None
    size = int(str(declared[0]))
    halves = [feeds._replace(inputs=inputs) for inputs in _two_batches(feeds.inputs, freed, size)]
    free = model.clone()
    repair = _Repair(free.graph, freed, ShapeProbe(model).run(halves[0]).shapes)
    ends = repair.run()
    totals = repair.totals()
    reference = ShapeProbe(model, [*ends, *totals])
    expected = [reference.run(half).values for half in halves]
    candidate = ShapeProbe(free, [*ends, *totals])

    def run_together(first: Feeds, second: Feeds) -> list[np.ndarray]:
        double = list(first.inputs)
        for index in freed:
            double[index] = np.concatenate([first.inputs[index], second.inputs[index]])
        try:
            return candidate.run(feeds._replace(inputs=double)).values
        except ProbeError:
            raise BuiltInSizeError from None

    for end, joint, *parts in zip(ends, run_together(*halves), *expected, strict=False):
        outer = repair.elements_before_batch(end)
        wanted = np.concatenate([part.reshape(outer, -1) for part in parts], axis=1).astype(np.float64)
        room = 1e-3 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if joint.size != wanted.size or not np.allclose(joint.reshape(wanted.shape), wanted, 0, room, equal_nan=True):
            raise BuiltInSizeError
    if totals and not trusts_losses:
        repeated = run_together(halves[0], halves[0])[len(ends) :]
        for total, once, twice in zip(totals, expected[0][len(ends) :], repeated, strict=True):
            is_sum = not np.allclose(twice, once, 1e-4, 0, equal_nan=True)
            _judge(repair.describe(total, is_sum), is_exported=bool(model.producer_name))
    repair.declare_shapes()
    return free


def _two_batches(inputs: Sequence[np.ndarray], freed: Sequence[int], size: int) -> list[list[np.ndarray]]:
    """Returns two batches of the file's own size. They always differ, or a mix-up of the two would not show."""
    rows = [np.arange(start, start + size) % len(inputs[freed[0]]) for start in (0, size)]
    first, second = ([x[taken] if index in freed else x for index, x in enumerate(inputs)] for taken in rows)
    if all(map(np.array_equal, first, second)):
        for index in freed:
            x = second[index]
            second[index] = x * 0.75 if x.dtype.kind == "f" else np.flip(x, -1).copy()
    return [first, second]


def _judge(total: BatchTotal, *, is_exported: bool) -> None:
    name = total.value.name
    if reason := total.built_in_size():
        raise BuiltInSizeError(reason)
    if total.is_sum and total.size == 1 and is_exported:
        raise BuiltInSizeError(f"{name!r} sums over the batch, and exporters drop a division by a batch size of 1")
    if total.is_scaled_sum():
        warn(
            f"{name!r} sums over the batch, and has constants that were fixed for a batch of {total.size}. If the "
            "model computed one from its batch size, export it with a dynamic batch axis."
        )


class _Repair:
    """Follows the batch through the graph, and rewrites the constants that have its old size in them."""

    def __init__(self, graph: ir.Graph, freed: Sequence[int], measured: ShapesByName) -> None:
        self._graph = graph
        self._measured = measured
        inputs = batch_inputs(graph)
        self._size = measured[str(inputs[freed[0]].name)][0]
        self._declared = {value: value.shape for value in (*inputs, *graph.outputs)}
        forget_shapes(graph)
        for index, value in enumerate(inputs):
            shape = measured[str(value.name)]
            value.shape = ir.Shape([_BATCH, *shape[1:]] if index in freed else shape)
        self._sizes = SizeInference(measured)
        self._op = Builder(graph)
        self._batch = self._sizes.term(ir.SymbolicDim(_BATCH))
        # For a size that holds the batch and more, how many batches lie in it one after the other.
        self._repeats: dict[Term, int] = {}
        self._visited: set[ir.Node] = set()

    def run(self) -> list[ir.Value]:
        """Returns the last tensors that have samples: outputs, and what is summed up. Raises BuiltInSizeError."""
        for node in list(self._graph):
            self._op.cursor = node
            repeats = self._mend(node)
            self._visit(node)
            if repeats and (axis := self._axis(node.outputs[0])) is not None:
                self._repeats[self._terms(node.outputs[0])[axis]] = repeats
        outputs = [value for value in self._graph.outputs if is_numeric(value)]
        if any(self._axis(value) is None and math.prod(self._measured[str(value.name)]) > 1 for value in outputs):
            raise BuiltInSizeError
        return list(dict.fromkeys([*(v for v in outputs if self._axis(v) is not None), *self._reduced_tensors()]))

    def totals(self) -> list[ir.Value]:
        """Returns the floating outputs that have no samples, such as a loss."""
        return [v for v in self._graph.outputs if is_numeric(v) and is_floating(v) and self._axis(v) is None]

    def describe(self, output: ir.Value, is_sum: bool) -> BatchTotal:
        sources = upstream([output])
        sample_shapes = []
        for value in sources.intersection(self._reduced_tensors()):
            shape = enumerate(self._measured[str(value.name)])
            axis = self._axis(value)
            sample_shapes.append(tuple(size // self._size if at == axis else size for at, size in shape))
        per_sample = {value for value in sources if self._axis(value) is not None}
        from_batch, _ = decided_by(self._graph, per_sample)
        return BatchTotal(output, self._size, is_sum, per_sample, from_batch, sample_shapes)

    def _reduced_tensors(self) -> list[ir.Value]:
        reducing = [n for n in self._graph if n.op_type != "Shape" and all(self._axis(v) is None for v in n.outputs)]
        read = [value for node in reducing for value in read_by(node)]
        return [value for value in read if self._axis(value) is not None and value.name in self._measured]

    def elements_before_batch(self, value: ir.Value) -> int:
        axis = self._axis(value) or 0
        return math.prod(self._measured[str(value.name)][:axis]) * self._repeats.get(self._terms(value)[axis], 1)

    def declare_shapes(self) -> None:
        """Leaves shapes on the inputs and outputs only: the file's own, but for the batch."""
        axes = {value: self._axis(value) for value in self._declared}
        terms = {value: self._terms(value) for value in self._declared}
        forget_shapes(self._graph)
        for value, shape in self._declared.items():
            value.shape = None if shape is None else shape.copy()
            if (axis := axes[value]) is not None and value.shape is not None and axis < len(value.shape):
                value.shape[axis] = _BATCH if terms[value][axis] == self._batch else None

    def _visit(self, node: ir.Node) -> None:
        """Infers the node's sizes, after those of the new nodes that it reads."""
        if node not in self._visited:
            self._visited.add(node)
            for earlier in node.predecessors():
                self._visit(earlier)
            self._sizes.visit(node)

    def _terms(self, value: ir.Value | None) -> list[Term]:
        return self._sizes.sizes(value) or []

    def _axis(self, value: ir.Value | None) -> int | None:
        return next((axis for axis, term in enumerate(self._terms(value)) if term.has(self._batch)), None)

    def _mend(self, node: ir.Node) -> int | None:
        """Rewrites the node's constants. For a Reshape, returns how many batches lie in the size with the batch."""
        inputs = operands(node)
        kind = node.op_type
        carrier = next((value for value in inputs if self._axis(value) is not None), None)
        if carrier is None or (axis := self._axis(carrier)) is None:
            return None
        if kind == "Reshape" and carrier is inputs[0]:
            axis, repeats = self._place_in_reshaped(carrier, node.outputs[0])
            self._scale_element(node, 1, axis)
            return repeats
        if kind == "Resize" and len(inputs) > 3 and not attribute(node, "axes"):
            self._scale_element(node, 3, axis)
        elif kind == "Concat" and attribute(node, "axis") % len(self._terms(carrier)) != axis:
            for index in range(len(inputs)):
                self._repeat(node, index, axis)
        elif kind in traits.RECURRENCES:
            for index in range(4, min(len(inputs), 7)):
                self._repeat(node, index, int(index > 4))
        return None

    def _place_in_reshaped(self, source: ir.Value, result: ir.Value) -> tuple[int, int]:
        """Returns the axis of the result that holds the batch, and how many batches lie in it."""
        after = self._measured[str(result.name)]
        outer = self.elements_before_batch(source)
        starts = [math.prod(after[:index]) for index in range(len(after))]
        fitting = [
            i for i, start in enumerate(starts) if not outer % start and not start * after[i] % (outer * self._size)
        ]
        if not fitting:
            return 0, 1
        # With a batch of 1, several axes fit. Take one that is the batch alone. Else [T, 1, E] is becoming [T * B, E]
        # if the result is a matrix, and [T, B * H, D] if not.
        alone = (index for index in fitting if after[index] == self._size and starts[index] == outer)
        chosen = next(alone, fitting[0] if len(after) == 2 else fitting[-1])
        return chosen, outer // starts[chosen]

    def _scale_element(self, node: ir.Node, index: int, position: int) -> None:
        """Makes one number of a constant shape grow with the batch."""
        op = self._op
        vector = operands(node)[index]
        content = self._sizes.content(vector) or []
        if position >= len(content) or content[position] is None or not content[position].is_Integer:
            return
        if (number := int(content[position])) > 0 and number % self._size == 0:
            slope = [number // self._size * (at == position) for at in range(len(content))]
            others = op.Mul(vector, [int(at != position) for at in range(len(content))])
            node.replace_input_with(index, op.Add(others, op.Mul(op.shape([ir.SymbolicDim(_BATCH)]), slope)))

    def _repeat(self, node: ir.Node, index: int, axis: int) -> None:
        """Gives each sample the first one's row of a constant, such as a class token or a state of zeros."""
        op = self._op
        value = operands(node)[index]
        terms = self._terms(value)
        if axis < len(terms) and terms[axis] == self._size and self._axis(value) is None:
            shape = op.shape(ir.SymbolicDim(_BATCH) if at == axis else 1 for at in range(len(terms)))
            node.replace_input_with(index, op.Expand(op.Gather(value, [0], axis=axis), shape))
