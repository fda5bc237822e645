"""Says for which batches a forward graph is right.

A capture takes one side of each branch. Nothing in the ONNX graph enforces that, so these guards do.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_trainer._graph.sizes import Sizes, Term, evaluate, from_json

Shapes = Sequence[Sequence[int]]
ShapesByName = Mapping[str, tuple[int, ...]]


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


@dataclass(frozen=True)
class ProbeGuards:
    """The guards of an ONNX file, whose sizes and branches may depend on values. They judge a run of `model`."""

    model: ir.Model  # has STATE and BATCH inputs. Its last outputs are the conditions of the file's branches
    taken: tuple[bool, ...]  # what those conditions must be
    dims: Mapping[str, tuple[int | str, ...]]  # of the model's values, by name. Equal names must be equal sizes
    conditions: tuple[Term, ...]  # on those sizes
    scored: tuple[str, ...]  # the values that an added loss takes, before the label
    loss: ShapeGuards | None  # the guards of that loss
    follows_shapes: bool  # whether the shapes of a batch alone decide all of this

    def admit(self, shapes: ShapesByName, outputs: Sequence[np.ndarray], label_shapes: Shapes) -> Sizes | None:
        """Returns the value of each size's name in a run, or None if the graph is not right for that batch."""
        if tuple(map(bool, outputs[len(outputs) - len(self.taken) :])) != self.taken:
            return None
        sizes: dict[str, int] = {}
        for name, dims in self.dims.items():
            if len(dims) != len(shapes[name]):
                return None
            for dim, size in zip(dims, shapes[name], strict=True):
                if size != (dim if isinstance(dim, int) else sizes.setdefault(dim, size)):
                    return None
        if not all(evaluate(condition, sizes) for condition in self.conditions):
            return None
        if self.loss is None:
            return sizes
        loss_sizes = self.loss.admit([*(shapes[name] for name in self.scored), *label_shapes])
        return None if loss_sizes is None else {**loss_sizes, **sizes}

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "model": base64.b64encode(ir.to_proto(self.model).SerializeToString()).decode(),
            "loss": None if self.loss is None else vars(self.loss),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ProbeGuards":
        return cls(
            model=ir.from_proto(onnx.load_from_string(base64.b64decode(data["model"]))),
            taken=tuple(data["taken"]),
            dims={name: tuple(dims) for name, dims in data["dims"].items()},
            conditions=tuple(map(from_json, data["conditions"])),
            scored=tuple(data["scored"]),
            loss=None if data["loss"] is None else ShapeGuards.from_json(data["loss"]),
            follows_shapes=data["follows_shapes"],
        )
