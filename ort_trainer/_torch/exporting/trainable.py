"""Exports the forward pass and the loss, with the notes that let the file train again in the same way."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir
from torch import Tensor

from ort_trainer._base.errors import ConfigError, InputError, UnsupportedModelError
from ort_trainer._base.validation import warn
from ort_trainer._deploy import portable
from ort_trainer._deploy.source import PortableModel
from ort_trainer._graph import notes, operands, origin, ports, traits
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.ports import Role
from ort_trainer._graph.size_checks import enforce_sizes
from ort_trainer._torch.capture.eager_run import run_eagerly
from ort_trainer._torch.capture.export import capture
from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.compat import BatchNormBase
from ort_trainer._torch.exporting.ports import computes_evaluation, feeds_of, interface_of, output_names


def export(functional: FunctionalModel, inputs: Sequence[Tensor], threads: int) -> PortableModel:
    """`functional` is in evaluation mode, which is what the file computes unless `training_mode` is set."""
    graph, obstacles = _capture_both_modes(functional, inputs, threads)
    model = graph.model
    if obstacles := obstacles or [*_note_statistics(graph, functional), *_custom_gradients(model)]:
        model.metadata_props[notes.UNTRAINABLE] = (
            f"It cannot train as the model that it was saved from did: {obstacles[0]}."
        )
    model.metadata_props[notes.TRAINABLE] = json.dumps(
        sorted(functional.trainable & ports.by_name(model.graph, Role.STATE).keys())
    )
    enforce_sizes(model, graph.guards.branches)
    interface = interface_of(functional, output_names(functional, graph.layout, graph.loss_index))
    return PortableModel(model, feeds_of(functional, inputs), interface, graph.loss_index)


def _capture_both_modes(
    functional: FunctionalModel, inputs: Sequence[Tensor], threads: int
) -> tuple[ForwardGraph, list[str]]:
    """Returns a portable graph, and the reasons for which it cannot train.

    Only a trace in training mode shows every dropout. It serves if it equals evaluation once dropout is off.
    """
    try:
        training = _in_training(functional, inputs)
        graph = capture(training, inputs, batch_statistics=False)
    except ConfigError:
        return _evaluation_only(functional, inputs), ["it was saved before any batch with a label"]
    functional.python.halves = training.python.halves  # so that evaluation rounds no more than this graph
    portable.make_portable(graph.model, switched=True)
    kinds = {node.op_type for node in graph.model.graph}
    samples = not kinds.isdisjoint(traits.NOISE_SOURCES)
    if not samples and computes_evaluation(graph.model, functional, inputs, threads):
        return graph, []
    if "Dropout" in kinds:
        warn("The model's two modes differ in more than dropout, so the file has evaluation mode only.")
    reason = "it has evaluation mode only, and training differs in more than dropout"
    return _evaluation_only(functional, inputs), [reason]


def _in_training(functional: FunctionalModel, inputs: Sequence[Tensor]) -> FunctionalModel:
    """Switches the mode. It adds what the forward reads in training mode, so that the trace can be undone."""
    training = replace(functional, training=True)
    with contextlib.suppress(InputError, UnsupportedModelError):  # the trace has the last word
        return replace(training, python=run_eagerly(training, inputs).python)
    return training


def _evaluation_only(functional: FunctionalModel, inputs: Sequence[Tensor]) -> ForwardGraph:
    graph = capture(functional, inputs)
    portable.make_portable(graph.model, switched=False)
    return graph


def _custom_gradients(model: ir.Model) -> Iterator[str]:
    for node in model.graph:
        if node.metadata_props.get(notes.GRADIENT) == "custom":
            yield f"{origin(node)} has a custom backward pass, which ONNX cannot hold"


def _note_statistics(graph: ForwardGraph, functional: FunctionalModel) -> Iterator[str]:
    """Notes on each BatchNormalization how it trains. Yields what else training changes, which no file can say."""
    module_state = functional.module_state
    names = {value: name for name, value in ports.by_name(graph.model.graph, Role.STATE).items()}
    owners = {
        module_state.names.get(id(module.running_mean)): module
        for module in module_state.modules
        if getattr(module, "running_mean", None) is not None
    }
    with module_state.in_mode(True, functional.keep_eval_mode):
        in_training = {module for module in module_state.modules if module.training}
    counters = set()
    for node in graph.model.graph:
        if node.op_type != "BatchNormalization":
            continue
        module = owners.get(names.get(operands(node)[3], ""))
        if module is not None and module not in in_training:
            node.metadata_props[notes.STATISTICS] = "frozen"
        elif isinstance(module, BatchNormBase) and module.momentum is not None and module.track_running_stats:
            node.attributes["momentum"] = ir.AttrFloat32("momentum", 1 - module.momentum)
            counters.add(module_state.names.get(id(module.num_batches_tracked)))
        else:
            yield f"{origin(node)} keeps statistics in a way that BatchNormalization does not"
    yield from (f"training changes the buffer {name!r}" for name in graph.written if name not in counters)
