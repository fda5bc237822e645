"""The batches for which a forward graph made from a file is right."""

from collections.abc import Sequence

import onnx_ir as ir
from torch import Tensor

from ort_trainer._graph.guards import ShapeGuards
from ort_trainer._graph.sizes import Sizes, symbols
from ort_trainer._onnx.specialized_graph import SpecializedGraph
from ort_trainer._torch.loss_graph import LossGraph


class FileGuards:
    """A file's sizes and branches may depend on values, so a batch is judged by a run."""

    def __init__(
        self, draft: SpecializedGraph, input_count: int, head: LossGraph | None, head_guards: ShapeGuards | None
    ) -> None:
        self.draft, self.input_count, self.head, self._head_guards = draft, input_count, head, head_guards
        self.returned: list[str | None] = []  # the file's name for each output of a step; None for the head's loss

    def for_graph(self, graph: ir.Graph) -> ShapeGuards:
        """With the head's conditions that the finished graph has the sizes for, so that an export can enforce them."""
        head = self._head_guards or ShapeGuards()
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        present = {str(dim) for value in values for dim in value.shape or ()}
        branches = tuple(term for term in head.branches if present.issuperset(symbols(term)))
        return ShapeGuards(branches=branches, dims={**head.dims, **{name: name for name in self.draft.size_names()}})

    def sizes_for(self, inputs: Sequence[Tensor]) -> Sizes | None:
        if (found := self.draft.sizes_for(inputs[: self.input_count])) is None:
            return None
        sizes, shapes = found
        if self.head is None or self._head_guards is None:
            return sizes
        given = [*(shapes[name] for name in self.head.outputs), *(tuple(x.shape) for x in inputs[self.input_count :])]
        head_sizes = self._head_guards.admit(given)
        return None if head_sizes is None else {**head_sizes, **sizes}
