"""Writes the forward and loss as a standard ONNX file, with the notes that let it train again in the same way."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir
from torch import Tensor

from ort_trainer._base.errors import ConfigError, InputError, UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer._deploy import portable
from ort_trainer._deploy.interface import name_interface, output_names
from ort_trainer._deploy.standalone import evaluate, graph_inputs, move_to_opset, write_with_weights
from ort_trainer._graph import operands, origin
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.size_checks import enforce_sizes
from ort_trainer._torch.capture.eager_run import run_eagerly
from ort_trainer._torch.capture.export import capture
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.check import matches_pytorch
from ort_trainer._torch.compat import BatchNormBase


def save_trainable(
    path: str | os.PathLike[str], functional: FunctionalModel, inputs: Sequence[Tensor], opset: int
) -> None:
    """`subject` is in evaluation mode, which is what the file computes unless `training_mode` is set."""
    captured, obstacles = _capture_both_modes(functional, inputs)
    model, notes = captured.model, captured.model.metadata_props
    if obstacles := obstacles or [*_note_statistics(captured, functional), *_custom_gradients(model)]:
        notes[portable.UNTRAINABLE] = f"It cannot train as the model that it was saved from did: {obstacles[0]}."
    notes[portable.TRAINABLE] = json.dumps(sorted(functional.trainable & portable.inputs_under(model, "state/").keys()))
    enforce_sizes(model, captured.guards.branches)
    move_to_opset(model, opset, graph_inputs(functional, inputs))
    names = output_names(functional, captured.layout, captured.loss_index)
    name_interface(model, functional, dict(zip(model.graph.outputs, names, strict=True)))
    if captured.loss_index is not None:
        notes[portable.LOSS] = str(model.graph.outputs[captured.loss_index].name)
    write_with_weights(model, functional, path)


def _capture_both_modes(functional: FunctionalModel, inputs: Sequence[Tensor]) -> tuple[ForwardGraph, list[str]]:
    """Only a trace in training mode shows every dropout. It serves if it equals evaluation once dropout is off."""
    try:
        captured = _portable(capture(_in_training(functional, inputs), inputs, batch_statistics=False), switched=True)
    except ConfigError:
        return _evaluation_only(functional, inputs), ["it was saved before any batch with a label"]
    kinds = {node.op_type for node in captured.model.graph}
    samples = any(kind.startswith("Random") for kind in kinds)
    if not samples and matches_pytorch(functional, inputs, evaluate(captured.model, graph_inputs(functional, inputs))):
        return captured, []
    if "Dropout" in kinds:
        warn("The model's two modes differ in more than dropout, so the file has evaluation mode only.")
    return _evaluation_only(functional, inputs), [
        "it has evaluation mode only, and training differs in more than dropout"
    ]


def _in_training(functional: FunctionalModel, inputs: Sequence[Tensor]) -> FunctionalModel:
    """With the same state, but with what the forward reads in training mode, so that the trace can be undone."""
    training = replace(functional, training=True)
    with contextlib.suppress(InputError, UnsupportedModelError):  # the trace has the last word
        return replace(training, python=run_eagerly(training, inputs).python)
    return training


def _evaluation_only(functional: FunctionalModel, inputs: Sequence[Tensor]) -> ForwardGraph:
    return _portable(capture(functional, inputs), switched=False)


def _portable(captured: ForwardGraph, *, switched: bool) -> ForwardGraph:
    portable.keep_outputs(captured.model, captured.model.graph.outputs[: captured.output_count])
    portable.make_portable(captured.model, switched=switched)
    return captured


def _custom_gradients(model: ir.Model) -> Iterator[str]:
    for node in model.graph:
        if node.metadata_props.get(portable.GRADIENT) == "custom":
            yield f"{origin(node)} has a custom backward pass, which ONNX cannot hold"


def _note_statistics(captured: ForwardGraph, functional: FunctionalModel) -> Iterator[str]:
    """Says on each BatchNormalization how it trains. Yields what else training changes, which no file can say."""
    module_state, counters = functional.module_state, set()
    owners = {f"state/{module_state.names.get(id(getattr(m, 'running_mean', None)))}": m for m in module_state.modules}
    with module_state.in_mode(True, functional.keep_eval_mode):
        in_training = {module for module in module_state.modules if module.training}
    for node in captured.model.graph:
        if node.op_type != "BatchNormalization":
            continue
        module = owners.get(operands(node)[3].name)
        if module is not None and module not in in_training:
            node.metadata_props[portable.STATISTICS] = "frozen"
        elif isinstance(module, BatchNormBase) and module.momentum is not None and module.track_running_stats:
            node.attributes["momentum"] = ir.AttrFloat32("momentum", 1 - module.momentum)
            counters.add(module_state.names.get(id(module.num_batches_tracked)))
        else:
            yield f"{origin(node)} keeps statistics in a way that BatchNormalization does not"
    yield from (f"training changes the buffer {name!r}" for name in captured.written if name not in counters)
