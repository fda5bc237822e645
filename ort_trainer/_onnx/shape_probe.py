"""Runs a file's graph as it stands. That tells the shapes which files misstate or omit, and whether a batch is good."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._graph import attribute, operands, passes, ports
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.guards import ProbeGuards, Shapes, ShapesByName
from ort_trainer._graph.sizes import Sizes
from ort_trainer._onnx.file import batch_inputs, is_numeric, mark_as_state, state_inputs
from ort_trainer._runtime.opening import open_session, session_options

LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


class Feeds(NamedTuple):
    """What a probe runs with."""

    inputs: Sequence[np.ndarray]
    state: Mapping[str, np.ndarray]
    threads: int


class Measurement(NamedTuple):
    shapes: ShapesByName  # of every tensor of the main graph
    values: list[np.ndarray]


class ProbeError(Exception):
    """The graph cannot run this batch."""


class ShapeProbe:
    def __init__(self, model: ir.Model, wanted: Sequence[ir.Value] = ()) -> None:
        """Works on a copy. `wanted` are the values to return."""
        self._model = model.clone()
        self._session: ort.InferenceSession | None = None
        graph = self._model.graph
        forget_shapes(graph)
        values = ir.convenience.create_value_mapping(graph)
        measured = [value for value in values_of(graph) if value.name and is_numeric(value)]
        self._measured = [str(value.name) for value in measured]
        self._inputs = [str(value.name) for value in batch_inputs(graph)]
        self._state_inputs = {name: str(value.name) for name, value in state_inputs(graph).items()}
        for value in batch_inputs(graph):
            value.shape = _rank_only(value)
        graph.outputs.clear()
        readings = [("Shape", value) for value in measured]
        readings += [("Identity", values[str(value.name)]) for value in wanted]
        for index, (op_type, value) in enumerate(readings):
            reading = ir.Value(name=f"//reading/{index}")
            graph.append(ir.node(op_type, [value], outputs=[reading]))
            graph.outputs.append(reading)
        passes.rewrite(self._model, dict.fromkeys(LOSSES, _keep_labels_in_range))

    @classmethod
    def for_guards(cls, guards: ProbeGuards) -> "ShapeProbe":
        """Returns the probe whose runs the guards judge."""
        graph = guards.model.graph
        for name, value in ports.by_name(graph, ports.Role.STATE).items():
            mark_as_state(value, name)  # serializing drops the marks
        return cls(guards.model, graph.outputs)

    def run(self, feeds: Feeds) -> Measurement:
        """Raises ProbeError, and UnsupportedModelError if the runtime cannot load the graph."""
        if self._session is None:
            self._session = _open(self._model, feeds.threads)
            del self._model
        arrays = dict(zip(self._inputs, feeds.inputs, strict=True))
        arrays |= {place: feeds.state[name] for name, place in self._state_inputs.items()}
        try:
            results = self._session.run(None, arrays)
        except Exception as error:
            raise ProbeError(error) from error
        shapes = {name: tuple(shape.tolist()) for name, shape in zip(self._measured, results, strict=False)}
        return Measurement(shapes, results[len(shapes) :])

    def admit(self, guards: ProbeGuards, feeds: Feeds, label_shapes: Shapes) -> Sizes | None:
        """Returns the value of each size's name, or None if the guarded graph is not right for the batch."""
        try:
            shapes, values = self.run(feeds)
        except ProbeError:
            return None  # the batch may be good for another branch. If not, the new build says so
        return guards.admit(shapes, values, label_shapes)


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields the graph's inputs and the results of its nodes, but not those of its subgraphs."""
    yield from graph.inputs
    for node in graph:
        yield from node.outputs


def forget_shapes(graph: ir.Graph) -> None:
    """Clears the shapes of all that nodes compute. Files often declare what held for their example only."""
    # Scan has to be told the ranks of what its body gives.
    scans = [node for node in graph.all_nodes() if node.op_type == "Scan"]
    ranked = {value for scan in scans for value in attribute(scan, "body").outputs}
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = _rank_only(value) if value in ranked else None


def brief(error: object) -> str:
    """Returns the runtime's message, without the places in its own source."""
    text = str(error).rpartition("Status Message: ")[2]
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text.strip())
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*? was false\.|.*\)(?: const)?(?: \[with .*?\])?(?= [A-Z])|\w+) ", "", text)
    return " ".join(text.split()).rstrip(".")


def _rank_only(value: ir.Value) -> ir.Shape | None:
    return None if value.shape is None else ir.Shape([None] * len(value.shape))


def _keep_labels_in_range(op: Builder, node: ir.Node) -> None:
    """Replaces the labels for which some runtimes would read beyond the scores. The step itself refuses those."""
    scores, labels = operands(node, 2)
    classes = op.cast(op.Squeeze(op.Shape(scores, start=1, end=2)), labels.dtype)
    is_valid = op.And(op.GreaterOrEqual(labels, 0), op.Less(labels, classes))
    if (ignored := attribute(node, "ignore_index")) is not None:
        is_valid = op.Or(is_valid, op.Equal(labels, ignored))
    node.replace_input_with(1, op.Where(is_valid, labels, op.constant(0, labels.dtype)))


def _open(model: ir.Model, threads: int) -> ort.InferenceSession:
    options = session_options(threads=threads)
    options.enable_cpu_mem_arena = False  # it runs seldom, and should hold no memory
    options.enable_mem_pattern = False
    try:
        return open_session(model, options)
    except Exception as error:
        raise UnsupportedModelError(f"ONNX Runtime cannot load this model: {brief(error)}.") from error
