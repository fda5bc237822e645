"""Writes the forward and loss as a standard ONNX file."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor

from ort_trainer import _nesting
from ort_trainer._atomic import atomic_write
from ort_trainer._errors import CheckpointError, ConfigError
from ort_trainer._export.capture import Capture, capture
from ort_trainer._export.subject import Subject
from ort_trainer._lowering.portable import TRAINING_MODE, enforce_sizes, make_portable
from ort_trainer._runtime.session import Session, SessionSettings
from ort_trainer._trainer.check import matches_pytorch
from ort_trainer._trainer.snapshot import as_array
from ort_trainer._validation import warn

# A protobuf holds less than 2 GiB. Heavier weights go into a file beside it.
_MAX_EMBEDDED_BYTES = 1800 << 20


def save_forward(path: str | os.PathLike[str], subject: Subject, inputs: Sequence[Tensor]) -> None:
    """`subject` is in evaluation mode, which is what the file computes unless `training_mode` is set."""
    captured = _capture_both_modes(subject, inputs)
    model = captured.model
    enforce_sizes(model, captured.guards.branches)
    _name_interface(captured, subject)
    weights = [value for value in model.graph.inputs if str(value.name).startswith("state/")]
    for value in weights:
        model.graph.inputs.remove(value)
        value.name = str(value.name).removeprefix("state/")
        value.const_value = ir.tensor(as_array(subject.state[value.name].contiguous()), name=value.name)
        model.graph.register_initializer(value)
    flag = model.graph.inputs[-1]
    flag.const_value = ir.tensor(False, name=TRAINING_MODE)  # an input's initializer is its default
    model.graph.register_initializer(flag)
    common.NameFixPass()(model)
    try:
        _write(model, Path(path), sum(value.const_value.nbytes for value in weights if value.const_value))
    except OSError as error:
        raise CheckpointError(f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.") from error


def _capture_both_modes(subject: Subject, inputs: Sequence[Tensor]) -> Capture:
    """Only a trace in training mode shows every dropout. It serves if it equals evaluation once dropout is off."""
    drops = False
    with contextlib.suppress(ConfigError):  # a batch without a label gives no loss to train on
        captured = _portable(capture(replace(subject, training=True), inputs, batch_statistics=False))
        kinds = {node.op_type for node in captured.model.graph}
        drops = "Dropout" in kinds
        samples = any(kind.startswith("Random") for kind in kinds)
        if not samples and matches_pytorch(subject, inputs, _evaluate(captured, subject, inputs)):
            return captured
    if drops:
        warn("The model's two modes differ in more than dropout, so the file has evaluation mode only.")
    return _portable(capture(subject, inputs))


def _portable(captured: Capture) -> Capture:
    graph = captured.model.graph
    while len(graph.outputs) > captured.output_count:
        graph.outputs.pop()
    make_portable(captured.model)
    return captured


def _evaluate(captured: Capture, subject: Subject, inputs: Sequence[Tensor]) -> list[Tensor]:
    feeds = {f"state/{name}": tensor.detach().contiguous() for name, tensor in subject.state.items()}
    feeds |= {f"input/{index}": tensor for index, tensor in enumerate(inputs)} | {TRAINING_MODE: torch.tensor(False)}
    graph = captured.model.graph
    session = Session(captured.model, SessionSettings(torch.get_num_threads()))
    for name in (str(value.name) for value in graph.inputs):
        session.bind_input(name, feeds[name].data_ptr(), feeds[name].shape)
    for value in graph.outputs:
        session.request_output(str(value.name))
    session.run()
    return list(map(torch.from_numpy, session.requested_outputs(len(graph.outputs))))


def _name_interface(captured: Capture, subject: Subject) -> None:
    graph, desc = captured.model.graph, subject.desc
    described = {entry.name: entry.shape for entry in desc.inputs} if desc else {}
    axes: dict[str, int | str] = {}
    batch = [value for value in graph.inputs if str(value.name).startswith("input/")]
    for value, name in zip(batch, subject.call.names, strict=True):
        value.name = name
        for axis, dim in enumerate(value.shape or ()):
            given = described[name][axis] if name in described else f"{name}_axis{axis}"
            if str(dim).isidentifier():
                axes.setdefault(str(dim), given)
    for value, name in zip(graph.outputs, _output_names(captured, subject), strict=True):
        value.name = name
    for value in (*batch, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(dim if isinstance(dim, int) else axes.get(str(dim)) for dim in value.shape)


def _output_names(captured: Capture, subject: Subject) -> list[str]:
    layout, count = captured.layout, captured.output_count
    has_label = isinstance(call := subject.call.layout, _nesting.Container) and len(call.children) > 2
    if subject.desc is not None and (has_label or subject.loss_fn is None):
        return [output.name for output in subject.desc.outputs]
    if isinstance(layout, _nesting.Container) and layout.keys is not None:
        pairs = zip(layout.keys, layout.children, strict=True)
        return [path for key, child in pairs for path in _nesting.leaf_paths(child, str(key))]
    names = ["output"] if count - (captured.loss_index is not None) == 1 else [f"output_{i}" for i in range(count)]
    if captured.loss_index is not None:
        names.insert(captured.loss_index, "loss")
    return names[:count]


def _write(model: ir.Model, path: Path, weight_bytes: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, overwrite=True) as temporary:
        external = f"{path.name}.data" if weight_bytes > _MAX_EMBEDDED_BYTES else None
        ir.save(model, temporary, format="protobuf", external_data=external)
