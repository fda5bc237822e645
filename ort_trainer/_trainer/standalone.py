"""From a portable graph whose state is an input to a file that holds its weights."""

import os
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes import common
from torch import Tensor

from ort_trainer._errors import CheckpointError
from ort_trainer._export.subject import Subject
from ort_trainer._graph.files import write_model
from ort_trainer._lowering.portable import TRAINING_MODE, inputs_under
from ort_trainer._trainer.snapshot import as_array


def host_array(tensor: Tensor) -> np.ndarray:
    return as_array(tensor.detach().cpu().contiguous())


def evaluate(model: ir.Model, subject: Subject, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Runs the graph with dropout off, in a session such as its user would make."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    serialized = ir.serde.serialize_model(model).SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    tensors = {f"state/{name}": tensor for name, tensor in subject.state.items()}
    tensors |= {f"input/{index}": tensor for index, tensor in enumerate(inputs)} | {TRAINING_MODE: torch.tensor(False)}
    feeds = {value.name: host_array(tensors[str(value.name)]) for value in model.graph.inputs}
    return list(map(torch.from_numpy, session.run(None, feeds)))


def write_with_weights(model: ir.Model, subject: Subject, path: str | os.PathLike[str], opset: int) -> None:
    """Afterwards the initializers are the model's tensors, under their own names, and the switch for dropout."""
    graph = model.graph
    _inline_constants(graph)
    for name, value in inputs_under(model, "state/").items():
        graph.inputs.remove(value)
        _initialize(graph, value, name, host_array(subject.state[name]))
    if graph.inputs and graph.inputs[-1].name == TRAINING_MODE:  # an input's initializer is its default
        _initialize(graph, graph.inputs[-1], TRAINING_MODE, np.array(False))
    common.NameFixPass()(model)
    try:
        write_model(model, path)
    except OSError as error:
        raise CheckpointError(f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.") from error


def _inline_constants(graph: ir.Graph) -> None:
    """Other tools take every floating initializer for a weight."""
    for value in list(graph.initializers.values()):
        del graph.initializers[str(value.name)]
        constant = ir.node("Constant", [], {"value": value.const_value})
        graph.insert_before(graph[0], constant)
        result = constant.outputs[0]
        result.name, result.type, result.shape = value.name, value.type, value.shape
        value.replace_all_uses_with(result, replace_graph_outputs=True)


def _initialize(graph: ir.Graph, value: ir.Value, name: str, array: np.ndarray) -> None:
    value.name, value.const_value = name, ir.tensor(array, name=name)
    graph.register_initializer(value)
