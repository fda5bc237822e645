"""Cuts a forward graph down to its predictions."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.validation import warn
from ort_trainer._graph import attribute, dataflow, is_floating, passes, ports
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.ports import Role

_LABEL_NAMES = ("label", "labels", "target", "targets")


def is_scalar(value: ir.Value) -> bool:
    return is_floating(value) and value.shape is not None and list(value.shape) in ([], [1])


def predictions(graph: ir.Graph, inputs: Sequence[str], outputs: Mapping[ir.Value, str]) -> dict[ir.Value, str]:
    """Returns the outputs that are neither scalars, as losses and metrics are, nor computed from the label."""
    kept = {value: name for value, name in outputs.items() if name != "loss" and not is_scalar(value)}
    if not kept:
        raise ConfigError(
            "The model returns only its loss, so there is nothing to export for inference. Have it return its "
            "predictions as well, or use save_as_onnx."
        )
    batch = ports.by_position(graph, Role.BATCH)
    labels = {value: inputs[index] for index, value in batch.items() if inputs[index] in _LABEL_NAMES}
    from_labels = dataflow.downstream(graph, labels, stop_at={"Shape"})
    first = next(iter(kept))
    if first in from_labels:  # as in a decoder that is fed its shifted labels
        label = next(iter(labels.values()))
        warn(
            f"The output {kept[first]!r} is computed from {label!r}, so the file keeps that input. If a decoder is "
            "fed with it, put the decoder's own input into the batches too, such as decoder_input_ids."
        )
        return kept
    return {value: name for value, name in kept.items() if value not in from_labels}


def remove_idle_inputs(model: ir.Model) -> None:
    """Removes the inputs that are not read, or only for a size that another input has too, as a label may be."""
    batch = list(ports.by_position(model.graph, Role.BATCH).values())
    only_measured = [value for value in batch if all(node.op_type == "Shape" for node in value.consumers())]
    known = {str(dim) for value in batch if value not in only_measured for dim in value.shape or ()}

    def has_known_sizes(value: ir.Value) -> bool:
        return all(isinstance(dim, int) or str(dim) in known for dim in value.shape or ())

    idle = [value for value in only_measured if not value.uses() or has_known_sizes(value)]

    def size_from_others(op: Builder, node: ir.Node) -> ir.Value | None:
        source = node.inputs[0]
        if source is None or source not in idle:
            return None
        return op.shape(list(source.shape or ())[attribute(node, "start") : attribute(node, "end")])

    for value in idle:
        model.graph.inputs.remove(value)
    passes.rewrite(model, {"Shape": size_from_others})
