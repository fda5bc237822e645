"""From a portable graph whose state is an input to a file that holds its weights."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes import common
from torch import Tensor

from ort_trainer._base.errors import CheckpointError, ExportMismatchError, UnsupportedModelError
from ort_trainer._convert import set_opset
from ort_trainer._convert.runtime import newest_opset
from ort_trainer._deploy import portable
from ort_trainer._deploy.portable import TRAINING_MODE, inputs_under
from ort_trainer._engine.snapshot import as_array
from ort_trainer._graph import OPSET
from ort_trainer._graph.files import is_heavy, write_model
from ort_trainer._torch.capture.functional_model import FunctionalModel

# As a share of an output's norm. Another opset's operators differ in rounding only.
_OPSET_TOLERANCE = 1e-3


def host_array(tensor: Tensor) -> np.ndarray:
    return as_array(tensor.detach().cpu().contiguous())


def run_plainly(model: ir.Model, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs the graph in a session such as its user would make, on those of the arrays that it asks for."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    serialized = ir.serde.serialize_model(model).SerializeToString()
    feeds = {name: arrays[name] for name in _required_inputs(model)}
    try:
        session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
        results = session.run(None, feeds)
    except Exception as error:
        raise UnsupportedModelError(
            f"ONNX Runtime cannot run this model in standard operators of opset {model.opset_imports['']}, "
            f"so nothing was written: {error}"
        ) from error
    return {str(value.name): result for value, result in zip(model.graph.outputs, results, strict=True)}


def graph_inputs(functional: FunctionalModel, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """For a captured graph."""
    tensors = {f"state/{name}": tensor for name, tensor in functional.state.items()}
    return tensors | {f"input/{index}": tensor for index, tensor in enumerate(inputs)}


def evaluate(model: ir.Model, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """With dropout off."""
    arrays = {name: host_array(tensor) for name, tensor in tensors.items()} | {TRAINING_MODE: np.array(False)}
    return list(map(torch.from_numpy, run_plainly(model, arrays).values()))


def move_to_opset(model: ir.Model, opset: int, tensors: Mapping[str, Tensor]) -> None:
    """Checks the result against the graph as it was, if `tensors` has all its inputs and one protobuf holds it."""
    if opset == model.opset_imports[""]:
        return
    has_inputs = {*tensors, TRAINING_MODE}.issuperset(_required_inputs(model))
    is_comparable = has_inputs and opset <= newest_opset() and not portable.is_random(model) and not is_heavy(model)
    before = evaluate(model, tensors) if is_comparable else None
    set_opset(model, opset)
    if before is not None and not all(map(_are_close, evaluate(model, tensors), before)):
        raise ExportMismatchError(
            f"In opset {opset} the model gives other results, so nothing was written. Choose opset {OPSET}."
        )


def _required_inputs(model: ir.Model) -> list[str]:
    return [str(value.name) for value in model.graph.inputs if not value.is_initializer()]


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    actual, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= _OPSET_TOLERANCE * expected.norm() + 1e-5)


def write_with_weights(model: ir.Model, functional: FunctionalModel, path: str | os.PathLike[str]) -> None:
    """Afterwards the initializers are the model's tensors, under their own names, and the switch for dropout."""
    graph = model.graph
    _inline_constants(graph)
    for name, value in inputs_under(model, "state/").items():
        graph.inputs.remove(value)
        _initialize(graph, value, name, host_array(functional.state[name]))
    if graph.inputs and graph.inputs[-1].name == TRAINING_MODE:  # an input's initializer is its default
        _initialize(graph, graph.inputs[-1], TRAINING_MODE, np.array(False))
    common.NameFixPass()(model)
    write_file(model, path)


def write_file(model: ir.Model, path: str | os.PathLike[str]) -> None:
    portable.remove_traces(model)
    # Whoever asks for an old opset has an old runtime, which also refuses a later IR version.
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    model.ir_version = onnx.helper.find_min_ir_version_for([opset])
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
