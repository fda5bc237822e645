"""An ONNX file as a module that holds its tensors, so that optimizers and checkpoints treat it as any other."""

import copy
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from ort_trainer._convert import working_model
from ort_trainer._convert.reading import read_proto
from ort_trainer._errors import ConfigError, UnsupportedModelError
from ort_trainer._graph import ORIGIN, attribute, is_used, operands, passes
from ort_trainer._import.tensors import assign_roles
from ort_trainer._lowering.portable import LOSS, UNTRAINABLE, keep_outputs
from ort_trainer._torch_compat import own_buffers, own_parameters, unsaved_buffer_names

ModelSource = str | os.PathLike[str] | onnx.ModelProto

STATE = "state/"
# In a node's `meta`: how messages name it.
PLACE = "place"


class FileModule(nn.Module):
    """Its parameters and buffers have the names of the file's initializers, which need not be identifiers.

    In `model`, they are the inputs `state/<name>`. All else has the name that the file gives it.
    """

    def __init__(self, source: ModelSource, *, without_loss: bool = False) -> None:
        """`without_loss` takes off the loss that `save_as_onnx` has put on."""
        super().__init__()
        self.model = model = _read(source)
        self.title = "the ONNX model" if isinstance(source, onnx.ModelProto) else repr(os.fspath(source))
        if reason := model.metadata_props.get(UNTRAINABLE):
            raise UnsupportedModelError(f"Cannot train {self.title}. {reason} Train the model that it was saved from.")
        if without_loss and LOSS in model.metadata_props:
            remove_outputs(model, [model.metadata_props[LOSS]])
        for node in model.graph.all_nodes():
            node.meta[PLACE] = _place_of(node)
        common.NameFixPass()(model)
        _settle_batch_norms(model.graph)
        roles = assign_roles(model)
        passes.refuse(_obstacles(model.graph, roles.weights))
        self.statistics = [str(value.name) for value in roles.statistics]
        for value in roles.weights:
            own_parameters(self)[str(value.name)] = nn.Parameter(_as_tensor(value))
        for value in (*roles.statistics, *roles.fixed):
            own_buffers(self)[str(value.name)] = _as_tensor(value)
        for value in roles.constants:  # known by name, since lists of frozen weights have them
            own_buffers(self)[str(value.name)] = torch.empty(0)
            unsaved_buffer_names(self).add(str(value.name))
        for value in (*roles.weights, *roles.statistics, *roles.fixed):
            _into_input(model.graph, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("An ONNX model runs through ORTTrainer's train_step and eval_step.")


def _read(source: ModelSource) -> ir.Model:
    try:
        return working_model(source)
    except ConfigError:
        # The IR has no type for the maps from class to probability that scikit-learn's classifiers end in.
        proto = copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else read_proto(Path(source))
        if not _unzip_maps(proto.graph):
            raise
    return working_model(proto)


def _unzip_maps(graph: onnx.GraphProto) -> bool:
    """Leaves the matrix that each ZipMap was made of. Returns whether there was any."""
    maps: set[str] = set()
    for node in graph.node:
        if node.op_type == "ZipMap" or (node.op_type == "Identity" and maps.intersection(node.input)):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            maps.update(node.output)
    for value in (*graph.output, *graph.value_info):
        if value.name in maps:
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, [None, None]))
    return bool(maps)


def batch_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that a batch fills: neither state, nor a switch that the trainer sets."""
    return [value for value in graph.inputs if not value.is_initializer() and not str(value.name).startswith(STATE)]


def is_numeric(value: ir.Value) -> bool:
    """Whether it is a tensor of numbers, as far as is known."""
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING)


def _as_tensor(value: ir.Value) -> Tensor:
    assert value.const_value is not None
    array = np.array(value.const_value.numpy(), order="C")
    if value.const_value.dtype == ir.DataType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _into_input(graph: ir.Graph, value: ir.Value) -> None:
    tensor = value.const_value
    assert tensor is not None
    del graph.initializers[str(value.name)]
    state = ir.val(f"{STATE}{value.name}", tensor.dtype, tensor.shape.numpy())
    if value.is_graph_output():
        graph.append(
            passing := ir.node("Identity", [state], outputs=[ir.val(str(value.name), tensor.dtype, state.shape)])
        )
        graph.outputs[graph.outputs.index(value)] = passing.outputs[0]
    value.replace_all_uses_with(state)
    graph.inputs.append(state)


def remove_outputs(model: ir.Model, names: Collection[str | None]) -> bool:
    """Also the inputs that only they need. Returns False, and changes nothing, if no output would be left."""
    graph = model.graph
    if not (kept := [value for value in graph.outputs if value.name not in names]):
        return False
    needed = [value for value in batch_inputs(graph) if is_used(value)]
    keep_outputs(model, kept)
    for label in [value for value in needed if not is_used(value)]:
        graph.inputs.remove(label)
    model.metadata_props.pop(LOSS, None)
    return True


def _settle_batch_norms(graph: ir.Graph) -> None:
    """Brings each to its inference form. The step decides the mode, and keeps the statistics itself."""
    for node in list(graph.all_nodes()):
        if node.op_type != "BatchNormalization" or not attribute(node, "training_mode"):
            continue
        assert node.graph is not None
        for updated, statistic in zip(node.outputs[1:], operands(node)[3:], strict=False):
            if updated.is_graph_output():
                node.graph.outputs.remove(updated)
            updated.replace_all_uses_with(statistic)
        node.resize_outputs(1)
        del node.attributes["training_mode"]


def _obstacles(graph: ir.Graph, weights: list[ir.Value]) -> list[str]:
    # Integers carry no gradient, so the weights before such a node would be left out without a word.
    quantizers = [node for node in graph.all_nodes() if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")]
    problems = [f"{node.meta[PLACE]}: the model is quantized. Train the file it was made from." for node in quantizers]
    others = [value for value in weights if value.dtype != ir.DataType.FLOAT]
    return [
        *problems[:3],
        *(f"{v.name!r} is {v.dtype}, but only float32 trains. Export the model in float32." for v in others[:3]),
        *(f"the input {v.name!r} is not a tensor of numbers." for v in batch_inputs(graph) if not is_numeric(v)),
    ]


def _place_of(node: ir.Node) -> str:
    result = next((value.name for value in node.outputs if value.name), None)
    unnamed = f"the {node.op_type} node that gives {result!r}"
    return node.metadata_props.get(ORIGIN) or (f"node {node.name!r} ({node.op_type})" if node.name else unnamed)
