"""Writes what `model.eval()` computes, without label or loss."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._base import nesting
from ort_trainer._base.errors import ConfigError, ExportMismatchError
from ort_trainer._base.nesting import Constant, Container
from ort_trainer._base.validation import warn
from ort_trainer._deploy import portable
from ort_trainer._deploy.interface import has_label, name_interface, output_names, parts_of, with_parts
from ort_trainer._deploy.standalone import evaluate, graph_inputs, move_to_opset, write_with_weights
from ort_trainer._graph import attribute, is_floating, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.size_checks import enforce_sizes
from ort_trainer._graph.sizes import symbols
from ort_trainer._torch.capture.export import capture
from ort_trainer._torch.capture.functional_model import Call, FunctionalModel, Result
from ort_trainer._torch.check import matches_pytorch

_Batch = tuple[Call, list[Tensor]]

_NONE = Constant(type(None), None)
_LABEL_NAMES = ("label", "labels", "target", "targets")


def without_labels(functional: FunctionalModel, inputs: Sequence[Tensor]) -> _Batch:
    """The batch as it is at inference, as far as the model can be called so."""
    call, inputs = functional.call, list(inputs)
    if has_label(call):
        count = len(inputs) - _count_leaves(parts_of(call)[2])
        return with_parts(call, parts_of(call)[:2], call.names[:count]), inputs[:count]
    if functional.loss_fn is not None or not (losses := _losses(functional, (call, inputs))):
        return call, inputs
    # The label is the argument without which the model runs, but gives no loss. Of several, the graph has to tell.
    trials = [_omit((call, inputs), *place) for place in _arguments(call)]
    found = [batch for batch in trials if _is_gone(losses, _losses(functional, batch))]
    return found[0] if len(found) == 1 else (call, inputs)


def export(
    path: str | os.PathLike[str], functional: FunctionalModel, inputs: Sequence[Tensor], opset: int, check: bool
) -> None:
    """`subject` is in evaluation mode."""
    undescribed = replace(functional, desc=None)
    captured = capture(undescribed, inputs)
    model = captured.model
    portable.keep_outputs(model, model.graph.outputs[: captured.output_count])
    portable.make_portable(model, switched=False)
    if check and not portable.is_random(model):
        _check(model, undescribed, inputs)
    outputs = dict(zip(model.graph.outputs, _names(captured, functional), strict=True))
    if functional.loss_fn is None:
        outputs = _without_losses(model, functional, outputs)
    portable.keep_outputs(model, list(outputs))
    _remove_idle_inputs(model)
    dims = {str(dim) for value in model.graph.inputs for dim in value.shape or ()}
    conditions = captured.guards.branches
    enforce_sizes(model, [term for term in conditions if dims.issuperset(symbols(term))])
    move_to_opset(model, opset, graph_inputs(functional, inputs))
    name_interface(model, functional, dict(zip(model.graph.outputs, outputs.values(), strict=True)))
    write_with_weights(model, functional, path)


def _check(model: ir.Model, functional: FunctionalModel, inputs: Sequence[Tensor]) -> None:
    if not matches_pytorch(functional, inputs, evaluate(model, graph_inputs(functional, inputs))):
        raise ExportMismatchError(
            "The exported model disagrees with model.eval(), so nothing was written. eval_step tells in which outputs. "
            "If the difference is one you accept, set the option debug.check_model_export to False."
        )


def _count_leaves(layout: nesting.Layout) -> int:
    return len(list(nesting.leaf_paths(layout, "")))


def _containers(call: Call) -> list[Container]:
    return [part for part in parts_of(call) if isinstance(part, Container)]


def _arguments(call: Call) -> Iterator[tuple[int, int]]:
    """The place of each argument that holds tensors: positional or keyword, and which."""
    for kind, part in enumerate(_containers(call)):
        yield from ((kind, index) for index, child in enumerate(part.children) if _count_leaves(child))


def _omit(batch: _Batch, kind: int, index: int) -> _Batch:
    """Passes None for that argument."""
    (call, inputs), parts = batch, _containers(batch[0])
    children = parts[kind].children
    start = sum(map(_count_leaves, (*parts[:kind], *children[:index])))
    end = start + _count_leaves(children[index])
    parts[kind] = parts[kind]._replace(children=(*children[:index], _NONE, *children[index + 1 :]))
    return with_parts(call, parts, call.names[:start] + call.names[end:]), inputs[:start] + inputs[end:]


def _losses(functional: FunctionalModel, batch: _Batch) -> list[str] | None:
    """The outputs that may be the loss. None if the model cannot run this batch, or returns nothing for it."""
    functional = replace(functional, call=batch[0], desc=None)
    if (result := _try(functional, batch[1])) is None or not result.outputs:
        return None
    named = zip(output_names(functional, result.layout, None), map(torch.as_tensor, result.outputs), strict=True)
    return [name for name, output in named if name == "loss" or (output.is_floating_point() and not output.dim())]


def _is_gone(losses: list[str], remaining: list[str] | None) -> bool:
    return remaining is not None and ("loss" not in remaining if "loss" in losses else not remaining)


def _try(functional: FunctionalModel, inputs: Sequence[Tensor]) -> Result | None:
    with torch.no_grad(), torch.random.fork_rng(devices=[]), functional.sandbox():
        try:
            return functional.run(functional.stand_ins(), inputs)
        except Exception:
            return None


def _names(captured: ForwardGraph, functional: FunctionalModel) -> list[str]:
    """Those of model_desc go to the model's outputs in order, unless it returns them by name."""
    names = output_names(replace(functional, desc=None), captured.layout, None)
    if functional.desc is None:
        return names
    has_loss = functional.loss_fn is None and any(map(_is_scalar, captured.model.graph.outputs))
    described = [output.name for output in functional.desc.outputs if has_loss or not output.is_loss]
    return names if set(described) <= set(names) else (described + names[len(described) :])[: len(names)]


def _is_scalar(value: ir.Value) -> bool:
    return is_floating(value) and value.shape is not None and list(value.shape) in ([], [1])


def _without_losses(model: ir.Model, functional: FunctionalModel, outputs: dict[ir.Value, str]) -> dict[ir.Value, str]:
    """Scalars go, since they are losses and metrics, and so does what else is computed from the label."""
    kept = {value: name for value, name in outputs.items() if name != "loss" and not _is_scalar(value)}
    if not kept:
        raise ConfigError(
            "The model returns only its loss, so there is nothing to export for inference. Have it return its "
            "predictions as well, or use save_as_onnx."
        )
    names = {
        value: functional.call.names[int(index)] for index, value in portable.inputs_under(model, "input/").items()
    }
    labels = [value for value, name in names.items() if name in _LABEL_NAMES]
    labelled = _computed_from(model.graph, labels)
    if (first := next(iter(kept))) in labelled:  # as in a decoder that is fed its shifted labels
        warn(f"The output {kept[first]!r} is computed from {names[labels[0]]!r}, so the file keeps that input.")
        return kept
    return {value: name for value, name in kept.items() if value not in labelled}


def _computed_from(graph: ir.Graph, sources: list[ir.Value]) -> set[ir.Value]:
    found = set(sources)
    for node in graph:
        if node.op_type != "Shape" and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _remove_idle_inputs(model: ir.Model) -> None:
    """Also those that are only asked for a size which another input has too, as a label is for the batch size."""
    batch = list(portable.inputs_under(model, "input/").values())
    measured = [value for value in batch if all(node.op_type == "Shape" for node in value.consumers())]
    known = {str(dim) for value in batch if value not in measured for dim in value.shape or ()}
    idle = [v for v in measured if not v.uses() or all(isinstance(d, int) or str(d) in known for d in v.shape or ())]

    def size_from_others(op: Builder, node: ir.Node) -> ir.Value | None:
        if (source := node.inputs[0]) not in idle or source is None:
            return None
        return op.shape(list(source.shape or ())[attribute(node, "start") : attribute(node, "end")])

    for value in idle:
        model.graph.inputs.remove(value)
    passes.rewrite(model, {"Shape": size_from_others})
