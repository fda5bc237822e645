"""A file's graph in one mode, on its way to a forward graph: branches taken, and every size named."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._base.errors import InputError
from ort_trainer._convert import switches_of
from ort_trainer._graph import ORIGIN, operands, origin, passes
from ort_trainer._onnx import modes
from ort_trainer._onnx.branches import take_branches
from ort_trainer._onnx.dependence import decided_by, upstream
from ort_trainer._onnx.file import PLACE, STATE, batch_inputs, state_name
from ort_trainer._onnx.shape_probe import LOSSES, ProbeError, ShapeProbe, Shapes, brief, forget_shapes
from ort_trainer._onnx.sizes import SizeInference
from ort_trainer._torch.capture.eager_run import describe

Sizes = dict[str, int]


class SpecializedGraph:
    """`model` has the outputs `wanted`, then the conditions. What else it keeps serves to judge later batches."""

    def __init__(
        self,
        file: ir.Model,
        wanted: Sequence[str],
        inputs: Sequence[Tensor],
        state: Mapping[str, Tensor],
        statistics: Collection[str],
        training: bool,
    ) -> None:
        self._file, self.wanted = file, list(wanted)
        self.model = model = _working_copy(file, wanted, training)
        graph = model.graph
        self._outputs = [str(value.name) for value in graph.outputs]
        try:
            self.conditions = take_branches(model, inputs, state)
        except ProbeError as error:
            raise bad_batch(file.graph, inputs, error) from error
        passes.prune(model)
        self._probe = ShapeProbe(model, list(graph.outputs), state)
        self._norms = [_names_of(node) for node in graph if training and modes.uses_batch_statistics(node, statistics)]
        self._losses = [_names_of(node) for node in graph if node.op_type in LOSSES]
        self.follows_shapes = self._judge_dependence(statistics, training)
        shapes, self.examples = self.run(inputs)
        _name_input_sizes(batch_inputs(graph), shapes)
        inference = SizeInference(shapes)
        for node in graph:
            inference.visit(node)
        values = (*batch_inputs(graph), *(value for node in graph for value in node.outputs))
        self._dims = {str(v.name): [d if isinstance(d, int) else str(d) for d in v.shape or ()] for v in values}
        self._dims = {name: dims for name, dims in self._dims.items() if name in shapes}
        self.unfinished = model.clone()  # stays as it is, while `model` becomes the forward graph

    def run(self, inputs: Sequence[Tensor]) -> tuple[Shapes, dict[str, Tensor]]:
        """All shapes and the wanted outputs, from the runtime's own kernels. Raises InputError."""
        shapes, values = self._measure(inputs)
        return shapes, dict(zip(self.wanted, map(torch.from_numpy, values), strict=False))

    def sizes_for(self, inputs: Sequence[Tensor]) -> tuple[Sizes, dict[str, tuple[int, ...]]] | None:
        """The value of each size's name, and the outputs' shapes. None if the graph is not right for the batch."""
        try:
            shapes, values = self._measure(inputs)
        except InputError:
            return None  # it may be good for another branch. If not, the new build says so
        if [bool(answer) for answer in values[len(self.wanted) :]] != [taken for _, taken in self.conditions]:
            return None
        sizes: Sizes = {}
        for name, dims in self._dims.items():
            pairs = zip(dims, shapes[name], strict=False)
            expected = tuple(dim if isinstance(dim, int) else sizes.setdefault(dim, size) for dim, size in pairs)
            if expected != shapes[name] or len(dims) != len(expected):
                return None
        return sizes, {name: shapes[own] for name, own in zip(self.wanted, self._outputs, strict=True)}

    def size_names(self) -> set[str]:
        return {dim for dims in self._dims.values() for dim in dims if isinstance(dim, str)}

    def dims_of(self, output: str) -> list[int | str]:
        return self._dims[self._outputs[self.wanted.index(output)]]

    def value_of(self, output: str) -> ir.Value:
        return self.unfinished.graph.outputs[self.wanted.index(output)]

    def _measure(self, inputs: Sequence[Tensor]) -> tuple[Shapes, list[np.ndarray]]:
        try:
            shapes, values = self._probe.run(inputs)
        except ProbeError as error:
            raise bad_batch(self._file.graph, inputs, error) from error
        for place, x, _ in self._norms:
            if shapes[x][0] * math.prod(shapes[x][2:]) < 2:
                reason = f"{place} gets {list(shapes[x])}, and needs more than one value for each channel to train"
                raise bad_batch(self._file.graph, inputs, reason)
        for place, scores, labels in self._losses:
            if labels in shapes and shapes[labels] != (shapes[scores][0], *shapes[scores][2:]):
                reason = f"{place} gets labels {list(shapes[labels])} for scores {list(shapes[scores])}"
                raise bad_batch(self._file.graph, inputs, reason)
        return shapes, values

    def _judge_dependence(self, statistics: Collection[str], training: bool) -> bool:
        """Whether the inputs' shapes alone decide all sizes and branches. Refuses what no earlier run can foresee."""
        graph, conditions = self.model.graph, {condition for condition, _ in self.conditions}
        kinds = (*modes.SAMPLERS, "Dropout") if training else modes.SAMPLERS
        unsteady = [
            node
            for node in graph.all_nodes()
            if node.op_type in kinds or (training and modes.uses_batch_statistics(node, statistics))
        ]
        problems = [
            f"{origin(node)}: it lies inside a loop. Export without that."
            for node in unsteady
            if node.graph is not graph
        ]
        values, shapes = decided_by(graph, [value for node in unsteady for value in node.outputs])
        resized = [value for node in graph for value in node.outputs if value in shapes]
        problems += [
            f"{origin(node)}: dropout, sampling or batch statistics decide its branch or size, which is not built."
            for value in (*(conditions & values), *resized[:1])
            if (node := value.producer()) is not None
        ]
        passes.refuse(problems)
        values, shapes = decided_by(graph, graph.inputs)
        return not shapes and values.isdisjoint(conditions)


def bad_batch(file: ir.Graph, inputs: Sequence[Tensor], error: object) -> InputError:
    """Names the node that failed, if the runtime does, and the inputs that reach it."""
    named = dict(zip(batch_inputs(file), inputs, strict=False))
    found = re.search(r"Name:'(.*?)' Status", str(error))
    node = next((node for node in file.all_nodes() if found and node.name == found[1]), None)
    suspects = [] if node is None else [value for value in node.inputs if value is not None]
    if is_about_indices(error):  # the fault of the indices, not of what they index
        suspects = [value for value in suspects or named if not value.dtype or value.dtype.is_integer()]
    blamed = upstream(suspects).intersection(named) or set(named)
    lines = "".join(f"\n  input {value.name!r} is {_summary(x)}" for value, x in named.items() if value in blamed)
    place = "" if node is None else f" In {node.meta[PLACE]}" if PLACE in node.meta else f" In node {node.name!r}"
    return InputError(f"The model cannot run this batch{f'.{place}' if place else ''}: {brief(error)}.{lines}")


def is_about_indices(error: object) -> bool:
    return re.search(r"out of (data )?(bounds|range)|invalid indi|\blabel\b", brief(error), re.IGNORECASE) is not None


def _summary(tensor: Tensor) -> str:
    has_range = tensor.numel() and tensor.dtype in (torch.int64, torch.int32)
    return describe(tensor) + (f" with values from {tensor.min().item()} to {tensor.max().item()}" if has_range else "")


def _names_of(node: ir.Node) -> tuple[str, str, str]:
    first, second = operands(node, 2)
    return origin(node), first.name, second.name


def _working_copy(file: ir.Model, wanted: Sequence[str], training: bool) -> ir.Model:
    """With the switches set, and under names that no later stage uses."""
    model = file.clone()
    graph, serial = model.graph, itertools.count()
    model.metadata_props.clear()
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    for name in wanted:
        graph.append(
            copy := ir.node("Identity", [values[name]], outputs=[ir.Value(name="copy", type=values[name].type)])
        )
        graph.outputs.append(copy.outputs[0])
    for switch in switches_of(model):
        graph.inputs.remove(switch)
        switch.const_value = ir.tensor(np.full([1] * len(switch.shape or ()), training), name=switch.name)
    for node in graph.all_nodes():
        if PLACE in node.meta:
            node.metadata_props[ORIGIN] = node.meta[PLACE]
    for value in list(_all_values(graph)):
        if (tensor_name := state_name(value)) is not None:
            value.name = f"{STATE}{tensor_name}"
        elif value.name:
            _rename(value, f"file/{next(serial)}")
    for index, value in enumerate(batch_inputs(graph)):
        value.name = f"input/{index}"
    forget_shapes(graph)
    passes.prune(model)
    return model


def _all_values(graph: ir.Graph) -> Iterable[ir.Value]:
    for scope in (graph, *graph.subgraphs()):
        yield from (*scope.inputs, *scope.initializers.values())
        yield from (value for node in scope for value in node.outputs)


def _rename(value: ir.Value, name: str) -> None:
    if value.const_value is not None:  # renaming reaches the tensor, which the file's own graph shares
        value.const_value = ir.tensor(value.const_value.numpy(), dtype=value.const_value.dtype, name=name)
    value.name = name


def _name_input_sizes(inputs: Sequence[ir.Value], shapes: Shapes) -> None:
    """Axes share a name if they are equal in this batch, and are first axes or have one name in the file."""
    names: dict[tuple, str] = {}
    for index, value in enumerate(inputs):
        actual = shapes[str(value.name)]
        declared = list(value.shape) if value.shape is not None else [ir.SymbolicDim(None)] * len(actual)
        dims: list[int | str] = []
        for axis, (dim, size) in enumerate(zip(declared, actual, strict=True)):
            if isinstance(dim, int):
                dims.append(dim)
            else:
                key = (dim.value or (index, axis)) if axis else "first axis"
                dims.append(names.setdefault((key, size), f"axis{len(names)}"))
        value.shape = ir.Shape(dims)
