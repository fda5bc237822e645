"""The batches for which a forward graph made from a file is right."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ort_trainer._export.guards import ShapeGuards
from ort_trainer._import.draft import Draft, Sizes
from ort_trainer._import.head import Head


class FileGuards(ShapeGuards):
    """A file's sizes and branches may depend on values, so a batch is judged by a run: `observe` it, then `admit`."""

    def __init__(self, draft: Draft, input_count: int, head: Head | None, head_guards: ShapeGuards | None) -> None:
        self.draft, self.input_count, self.head, self._head_guards = draft, input_count, head, head_guards
        self.follows_shapes = draft.follows_shapes
        self.conditions, self.branches = [], []
        self.returned: list[str | None] = []  # the file's name for each output of a step; None for the head's loss
        self._sizes: tuple[Sizes, Any] | None = None

    def adopt_conditions(self, graph: ir.Graph) -> None:
        """Those of the head that the finished graph has the sizes for, so that an export can enforce them."""
        if (head := self._head_guards) is not None:
            values = (*graph.inputs, *(value for node in graph for value in node.outputs))
            present = {str(dim) for value in values for dim in value.shape or ()}
            self.conditions = [term for term in head.conditions if present.issuperset(map(str, term.free_symbols))]
            self.branches = [term for term in head.branches if term in self.conditions]

    def observe(self, inputs: Sequence[Tensor]) -> None:
        self._sizes = None
        if (found := self.draft.sizes_for(inputs[: self.input_count])) is None:
            return
        sizes, shapes = found
        if self.head is None or self._head_guards is None:
            self._sizes = sizes, None
            return
        given = [*(shapes[name] for name in self.head.outputs), *(tuple(x.shape) for x in inputs[self.input_count :])]
        if (head_sizes := self._head_guards.admit(given)) is not None:
            self._sizes = sizes, head_sizes

    def admit(self, shapes: Sequence[Sequence[int]]) -> Any:
        return self._sizes

    def is_known(self, dims: Iterable[int | ir.SymbolicDim]) -> bool:
        others = [dim for dim in dims if not isinstance(dim, int) and not self.draft.knows(str(dim))]
        return not others or (self._head_guards is not None and self._head_guards.is_known(others))

    def evaluate(self, dims: Iterable[int | ir.SymbolicDim], sizes: Any) -> tuple[int, ...]:
        own, head_sizes = sizes
        dims = [own.get(str(dim), dim) for dim in dims]
        return tuple(dims) if self._head_guards is None else self._head_guards.evaluate(dims, head_sizes)
