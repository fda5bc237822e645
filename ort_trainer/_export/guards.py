"""The input shapes for which a captured graph is right.

A trace takes one side of each branch on a shape and records why. Nothing in the ONNX graph enforces that, so we do.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch.export import ExportedProgram

from ort_trainer._torch_compat import tree_leaves

LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent))

Sizes = dict[sympy.Symbol, sympy.Integer]


class ShapeGuards:
    follows_shapes = True  # what holds for one batch holds for all of the same shapes

    def __init__(self, program: ExportedProgram, input_count: int, example: Sequence[Sequence[int]]) -> None:
        """The batch's tensors are the program's last `input_count` inputs."""
        placeholders = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
        inputs = placeholders[len(placeholders) - input_count :]
        self._example = [tuple(shape) for shape in example]
        self.shapes = [[_expression(dim) for dim in tensor.shape] for tensor in inputs]
        self._symbols = {dim for shape in self.shapes for dim in shape if dim.is_Symbol}
        values = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
        dims: list[Any] = [dim for value in values if isinstance(value, torch.Tensor) for dim in value.shape]
        symbolic = {dim.node.expr: dim for dim in dims if isinstance(dim, torch.SymInt)}
        self._dims = {str(dim.node): expression for expression, dim in symbolic.items()}
        self.conditions: list[sympy.Basic] = []
        self.branches: list[sympy.Basic] = []  # the conditions that the model's own code asked about
        if symbolic:
            self._read_conditions(next(iter(symbolic.values())).node.shape_env)

    def _read_conditions(self, environment: Any) -> None:
        checks = [check for group in environment.deferred_runtime_asserts.values() for check in group]
        conditions = [environment.replace(guard.expr) for guard in (*environment.guards, *checks)]
        for symbol in self._symbols:
            bounds = environment.var_to_range[symbol]
            conditions += [sympy.Ge(symbol, bounds.lower, evaluate=False)] if bounds.lower > 0 else []
            conditions += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
        # Sizes that depend on data cannot be judged before the run.
        self.conditions = [
            condition
            for condition in dict.fromkeys(conditions)
            if condition is not sympy.true and all(s in environment.backed_var_to_val for s in condition.free_symbols)
        ]
        asked = {environment.replace(guard.expr) for guard in environment.guards if _is_from_model(guard)}
        self.branches = [condition for condition in self.conditions if condition in asked]

    def admit(self, shapes: Sequence[Sequence[int]]) -> Sizes | None:
        """The value of each size symbol, or None if the graph is not right for these shapes."""
        pairs = [
            pair for dims, shape in zip(self.shapes, shapes, strict=True) for pair in zip(dims, shape, strict=True)
        ]
        sizes = {dim: sympy.Integer(size) for dim, size in pairs if dim.is_Symbol}
        if [tuple(shape) for shape in shapes] == self._example:
            return sizes
        try:
            fits = all(dim.xreplace(sizes) == size for dim, size in pairs)
            return sizes if fits and all(c.xreplace(sizes) is sympy.true for c in self.conditions) else None
        except ZeroDivisionError:
            return None

    def is_known(self, dims: Iterable[int | ir.SymbolicDim]) -> bool:
        """Whether these dimensions follow from the input shapes alone."""
        names = [str(dim) for dim in dims if not isinstance(dim, int)]
        return all(name in self._dims and self._dims[name].free_symbols <= self._symbols for name in names)

    def evaluate(self, dims: Iterable[int | ir.SymbolicDim], sizes: Sizes) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else int(self._dims[str(dim)].xreplace(sizes)) for dim in dims)


def _is_from_model(guard: Any) -> bool:
    """Other guards come from PyTorch's operators, and mostly concern memory layouts that ONNX does not have."""
    place = guard.sloc.framework_loc
    file, function = getattr(place, "filename", str(place)), getattr(place, "name", "")
    return function == "_squeeze" or not file.startswith(LIBRARY_FOLDERS)


def _expression(dim: int | torch.SymInt) -> sympy.Expr:
    return dim.node.expr if isinstance(dim, torch.SymInt) else sympy.Integer(dim)
