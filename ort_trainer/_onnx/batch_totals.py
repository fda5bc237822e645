"""Judges whether a loss, or another number for a whole batch, stays right when the batch size is freed.

No run can verify that: a sum that is divided by a batch size of 2 is the same graph as half a sum.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ort_trainer._graph import operands, traits
from ort_trainer._graph.tensor_types import evaluate
from ort_trainer._onnx.file import PLACE
from ort_trainer._onnx.scores import tail_of


@dataclass
class BatchTotal:
    """An output in which the samples are summed or averaged."""

    value: ir.Value
    size: int  # of the batch that the file was exported for
    is_sum: bool  # it changes when each sample is given twice
    per_sample: Collection[ir.Value]  # the graph's tensors that have a batch axis
    from_batch: Collection[ir.Value]  # those, and all that is computed from them
    sample_shapes: Collection[tuple[int, ...]]  # of what is reduced, for one sample

    def built_in_size(self) -> str | None:
        """Describes a constant on the way to the output that may have been computed from the batch size."""
        for node, number in self._constants():
            if self._may_hold_size(node, number):
                place = node.meta.get(PLACE, f"node {node.name!r}")
                return f"The constant {number:g} of {place} may stand for the batch size in {self.value.name!r}"
        return None

    def is_scaled_sum(self) -> bool:
        """Tells whether it is a sum with a factor, in which a batch size could hide."""
        return self.is_sum and any(node.outputs[0] not in self.per_sample for node, _ in self._constants())

    def _constants(self) -> Iterator[tuple[ir.Node, float]]:
        for value in sorted(tail_of(self.value), key=lambda value: str(value.name)):
            node = value.producer()
            if node is None or node.op_type not in traits.ARITHMETIC or value not in self.from_batch:
                continue
            for array in map(evaluate, operands(node)):
                if array is not None and array.size == 1 and array.item() and math.isfinite(array.item()):
                    yield node, abs(float(array.item()))

    def _may_hold_size(self, node: ir.Node, number: float) -> bool:
        kind = node.op_type
        size = self.size
        is_reduced = node.outputs[0] not in self.per_sample
        if not self.is_sum:
            if size == 1 or not is_reduced:
                return False
            return (kind == "Div" and number == size) or (kind == "Mul" and self._is_count(number))
        if kind == "Mul":
            return self._is_count(1 / number) or (size > 1 and is_reduced and self._is_count(number))
        if kind == "Div" and is_reduced:
            return number % size == 0 or _is_among(number, (size - 1, math.sqrt(size)))
        if kind == "Div":
            return self._is_count(number)
        return is_reduced and size > 1 and self._is_count(number)

    def _is_count(self, number: float) -> bool:
        """Tells whether it is the batch size, alone or times other sizes of what is reduced."""
        shapes = (*self.sample_shapes, ())
        parts = (part for shape in shapes for n in range(len(shape) + 1) for part in itertools.combinations(shape, n))
        return _is_among(number, [self.size * math.prod(part) for part in parts])


def _is_among(number: float, candidates: Collection[float]) -> bool:
    return any(math.isclose(number, candidate, rel_tol=1e-5) for candidate in candidates)
