"""The names that an exported graph's inputs, outputs and axes have for its user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ort_trainer._base import nesting
from ort_trainer._base.nesting import Container, Layout
from ort_trainer._deploy.portable import inputs_under
from ort_trainer._torch.capture.functional_model import Call, FunctionalModel


def parts_of(call: Call) -> tuple[Layout, ...]:
    """The layouts of the positional arguments, the keywords and, if there is one, the label for loss_fn."""
    assert isinstance(call.layout, Container)
    return call.layout.children


def with_parts(call: Call, parts: Sequence[Layout], names: Sequence[str]) -> Call:
    assert isinstance(call.layout, Container)
    return replace(call, layout=call.layout._replace(children=tuple(parts)), names=tuple(names))


def has_label(call: Call) -> bool:
    return len(parts_of(call)) > 2


def output_names(functional: FunctionalModel, layout: Layout, loss_index: int | None) -> list[str]:
    """For all that a step returns, given its layout."""
    if functional.desc is not None and (has_label(functional.call) or functional.loss_fn is None):
        return [output.name for output in functional.desc.outputs]
    if isinstance(layout, Container) and layout.keys is not None:
        pairs = zip(layout.keys, layout.children, strict=True)
        return [path for key, child in pairs for path in nesting.leaf_paths(child, str(key))]
    count = len(list(nesting.leaf_paths(layout, ""))) - (loss_index is not None)
    names = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    if loss_index is not None:
        names.insert(loss_index, "loss")
    return names


def name_interface(model: ir.Model, functional: FunctionalModel, outputs: Mapping[ir.Value, str]) -> None:
    """Axes of equal size share a name, and one whose size is not that of an input's axis has none."""
    described = {entry.name: entry.shape for entry in functional.desc.inputs} if functional.desc else {}
    axes: dict[str, int | str] = {}
    batch = inputs_under(model, "input/")
    for index, value in batch.items():
        name = value.name = functional.call.names[int(index)]
        for axis, dim in enumerate(value.shape or ()):
            if str(dim).isidentifier():
                axes.setdefault(str(dim), described[name][axis] if name in described else f"{name}_axis{axis}")
    taken = {value.name for value in model.graph.inputs} | functional.state.keys()
    for value, name in outputs.items():
        value.name = f"{name}_output" if name in taken else name
    for value in (*batch.values(), *(output for node in model.graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(dim if isinstance(dim, int) else axes.get(str(dim)) for dim in value.shape)
