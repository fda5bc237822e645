"""Says for which input shapes a forward graph is right.

A capture takes one side of each branch on a shape. Nothing in the ONNX graph enforces that, so these guards do.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ort_trainer._graph.sizes import Sizes, Term, evaluate, from_json

Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class ShapeGuards:
    shapes: tuple[tuple[Term, ...], ...] = ()  # of each tensor of the batch
    example: tuple[tuple[int, ...], ...] = ()  # the shapes that were captured
    # The graph gives PyTorch's results only where all of these hold.
    branches: tuple[Term, ...] = ()
    # These only chose memory layouts, or cannot be computed in a graph. Steps test them, but exported files do not.
    precautions: tuple[Term, ...] = ()
    # The graph's named dimensions that are known before a run.
    dims: Mapping[str, Term] = field(default_factory=dict)

    def admit(self, shapes: Shapes, *, cautious: bool = True) -> Sizes | None:
        """Returns the value of each symbol, or None if the graph is not right for these shapes."""
        pairs = [
            pair for terms, shape in zip(self.shapes, shapes, strict=True) for pair in zip(terms, shape, strict=True)
        ]
        sizes = {term: size for term, size in pairs if isinstance(term, str)}
        if tuple(map(tuple, shapes)) == self.example:
            return sizes
        conditions = self.branches + self.precautions if cautious else self.branches
        try:
            if any(evaluate(term, sizes) != size for term, size in pairs):
                return None
            return sizes if all(evaluate(condition, sizes) for condition in conditions) else None
        except (ArithmeticError, ValueError, KeyError):
            return None

    def knows(self, dims: Iterable[int | ir.SymbolicDim]) -> bool:
        """Tells whether these dimensions are known before a run."""
        return all(isinstance(dim, int) or str(dim) in self.dims for dim in dims)

    def shape_of(self, dims: Iterable[int | ir.SymbolicDim], sizes: Sizes) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else int(evaluate(self.dims[str(dim)], sizes)) for dim in dims)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ShapeGuards":
        """Restores guards from the JSON of their fields."""
        return cls(
            shapes=tuple(tuple(map(from_json, shape)) for shape in data["shapes"]),
            example=tuple(map(tuple, data["example"])),
            branches=tuple(map(from_json, data["branches"])),
            precautions=tuple(map(from_json, data["precautions"])),
            dims={name: from_json(term) for name, term in data["dims"].items()},
        )
