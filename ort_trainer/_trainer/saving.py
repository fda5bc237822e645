"""Writes the forward and loss as a standard ONNX file, with the notes that let it train again in the same way."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir
from torch import Tensor

from ort_trainer._errors import ConfigError, InputError, UnsupportedModelError
from ort_trainer._export.capture import Capture, capture
from ort_trainer._export.rehearsal import rehearsed
from ort_trainer._export.subject import Subject
from ort_trainer._graph import operands, origin
from ort_trainer._lowering import portable
from ort_trainer._lowering.sizes import deciding, enforce_sizes
from ort_trainer._torch_compat import BatchNormBase
from ort_trainer._trainer.check import matches_pytorch
from ort_trainer._trainer.interface import name_interface, output_names
from ort_trainer._trainer.standalone import evaluate, graph_inputs, move_to_opset, write_with_weights
from ort_trainer._validation import warn


def save_trainable(path: str | os.PathLike[str], subject: Subject, inputs: Sequence[Tensor], opset: int) -> None:
    """`subject` is in evaluation mode, which is what the file computes unless `training_mode` is set."""
    captured, obstacles = _capture_both_modes(subject, inputs)
    model, notes = captured.model, captured.model.metadata_props
    if obstacles := obstacles or [*_note_statistics(captured, subject), *_custom_gradients(model)]:
        notes[portable.UNTRAINABLE] = f"It cannot train as the model that it was saved from did: {obstacles[0]}."
    notes[portable.TRAINABLE] = json.dumps(sorted(subject.trainable & portable.inputs_under(model, "state/").keys()))
    enforce_sizes(model, deciding(captured.guards.conditions, captured.guards.branches))
    move_to_opset(model, opset, graph_inputs(subject, inputs))
    names = output_names(subject, captured.layout, captured.loss_index)
    name_interface(model, subject, dict(zip(model.graph.outputs, names, strict=True)))
    if captured.loss_index is not None:
        notes[portable.LOSS] = str(model.graph.outputs[captured.loss_index].name)
    write_with_weights(model, subject, path)


def _capture_both_modes(subject: Subject, inputs: Sequence[Tensor]) -> tuple[Capture, list[str]]:
    """Only a trace in training mode shows every dropout. It serves if it equals evaluation once dropout is off."""
    try:
        captured = _portable(capture(_in_training(subject, inputs), inputs, batch_statistics=False), switched=True)
    except ConfigError:
        return _evaluation_only(subject, inputs), ["it was saved before any batch with a label"]
    kinds = {node.op_type for node in captured.model.graph}
    samples = any(kind.startswith("Random") for kind in kinds)
    if not samples and matches_pytorch(subject, inputs, evaluate(captured.model, graph_inputs(subject, inputs))):
        return captured, []
    if "Dropout" in kinds:
        warn("The model's two modes differ in more than dropout, so the file has evaluation mode only.")
    return _evaluation_only(subject, inputs), ["it has evaluation mode only, and training differs in more than dropout"]


def _in_training(subject: Subject, inputs: Sequence[Tensor]) -> Subject:
    """With the same state, but with what the forward reads in training mode, so that the trace can be undone."""
    training = replace(subject, training=True)
    with contextlib.suppress(InputError, UnsupportedModelError):  # the trace has the last word
        return replace(training, python=rehearsed(training, inputs).python)
    return training


def _evaluation_only(subject: Subject, inputs: Sequence[Tensor]) -> Capture:
    return _portable(capture(subject, inputs), switched=False)


def _portable(captured: Capture, *, switched: bool) -> Capture:
    portable.keep_outputs(captured.model, captured.model.graph.outputs[: captured.output_count])
    portable.make_portable(captured.model, switched=switched)
    return captured


def _custom_gradients(model: ir.Model) -> Iterator[str]:
    for node in model.graph:
        if node.metadata_props.get(portable.GRADIENT) == "custom":
            yield f"{origin(node)} has a custom backward pass, which ONNX cannot hold"


def _note_statistics(captured: Capture, subject: Subject) -> Iterator[str]:
    """Says on each BatchNormalization how it trains. Yields what else training changes, which no file can say."""
    inventory, counters = subject.inventory, set()
    owners = {f"state/{inventory.names.get(id(getattr(m, 'running_mean', None)))}": m for m in inventory.modules}
    with inventory.in_mode(True, subject.keep_eval_mode):
        in_training = {module for module in inventory.modules if module.training}
    for node in captured.model.graph:
        if node.op_type != "BatchNormalization":
            continue
        module = owners.get(operands(node)[3].name)
        if module is not None and module not in in_training:
            node.metadata_props[portable.STATISTICS] = "frozen"
        elif isinstance(module, BatchNormBase) and module.momentum is not None and module.track_running_stats:
            node.attributes["momentum"] = ir.AttrFloat32("momentum", 1 - module.momentum)
            counters.add(inventory.names.get(id(module.num_batches_tracked)))
        else:
            yield f"{origin(node)} keeps statistics in a way that BatchNormalization does not"
    yield from (f"training changes the buffer {name!r}" for name in captured.written if name not in counters)
