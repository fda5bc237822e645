"""Runs a file's graph as it stands. That tells the shapes which files misstate or omit, and whether a batch is good."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._graph import attribute, operands, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._onnx.file import batch_inputs, is_numeric, state_inputs

LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")

Shapes = dict[str, tuple[int, ...]]


class Measurement(NamedTuple):
    shapes: Shapes  # of every tensor of the main graph, by name
    values: list[np.ndarray]


class ProbeError(Exception):
    """The graph cannot run this batch."""


class ShapeProbe:
    def __init__(self, model: ir.Model, wanted: Sequence[ir.Value], state: Mapping[str, Tensor]) -> None:
        """Works on a copy. `wanted` are the values to return."""
        self._state = state
        model = model.clone()
        graph = model.graph
        forget_shapes(graph)
        values = ir.convenience.create_value_mapping(graph)
        measured = [
            v for v in (*graph.inputs, *(v for node in graph for v in node.outputs)) if v.name and is_numeric(v)
        ]
        self._measured = [str(value.name) for value in measured]
        self._inputs = [str(value.name) for value in batch_inputs(graph)]
        self._state_inputs = {str(value.name): name for name, value in state_inputs(graph).items()}
        for value in batch_inputs(graph):
            value.shape = _rank_only(value)
        graph.outputs.clear()
        readings = [("Shape", value) for value in measured] + [("Identity", values[str(v.name)]) for v in wanted]
        for index, (op_type, value) in enumerate(readings):
            graph.append(reading := ir.node(op_type, [value], outputs=[ir.Value(name=f"//reading/{index}")]))
            graph.outputs.append(reading.outputs[0])
        passes.rewrite(model, dict.fromkeys(LOSSES, _keep_labels_in_range))
        self._session = _open(model)

    def run(self, inputs: Sequence[Tensor]) -> Measurement:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        tensors |= {place: self._state[name] for place, name in self._state_inputs.items()}
        try:
            results = self._session.run(None, {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()})
        except Exception as error:
            raise ProbeError(error) from error
        shapes = {name: tuple(shape.tolist()) for name, shape in zip(self._measured, results, strict=False)}
        return Measurement(shapes, results[len(shapes) :])


def forget_shapes(graph: ir.Graph) -> None:
    """Of all that nodes compute. Files often declare what held for the example that they were exported with."""
    # Scan has to be told the ranks of what its body gives.
    scans = [node for node in graph.all_nodes() if node.op_type == "Scan"]
    ranked = {value for scan in scans for value in attribute(scan, "body").outputs}
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = _rank_only(value) if value in ranked else None


def _rank_only(value: ir.Value) -> ir.Shape | None:
    return None if value.shape is None else ir.Shape([None] * len(value.shape))


def brief(error: object) -> str:
    """The runtime's message, without the places in its own source."""
    text = str(error).rpartition("Status Message: ")[2]
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text.strip())
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*? was false\.|.*\)(?: const)?(?: \[with .*?\])?(?= [A-Z])|\w+) ", "", text)
    return " ".join(text.split()).rstrip(".")


def _keep_labels_in_range(op: Builder, node: ir.Node) -> None:
    """Some runtimes would read beyond the scores. The step itself refuses such a label."""
    scores, labels = operands(node, 2)
    classes = op.cast(op.Squeeze(op.Shape(scores, start=1, end=2)), labels.dtype)
    is_valid = op.And(op.GreaterOrEqual(labels, 0), op.Less(labels, classes))
    if (ignored := attribute(node, "ignore_index")) is not None:
        is_valid = op.Or(is_valid, op.Equal(labels, ignored))
    node.replace_input_with(1, op.Where(is_valid, labels, op.constant(0, labels.dtype)))


def _open(model: ir.Model) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # reads each shape early, and frees its tensor
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # it runs seldom, and should hold no memory
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        serialized = ir.serde.serialize_model(model).SerializeToString()
        return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise UnsupportedModelError(f"ONNX Runtime cannot load this model: {brief(error)}.") from error
