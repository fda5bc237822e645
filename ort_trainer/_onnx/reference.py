"""What a step should compute for a file: its own nodes in the runtime's own kernels, with the step's pinned noise."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ort_trainer._graph import attribute, is_floating, operands, passes, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.dataflow import decided_by
from ort_trainer._graph.noise import Distribution
from ort_trainer._graph.notes import GRADIENT
from ort_trainer._graph.tensor_types import evaluate
from ort_trainer._onnx import modes
from ort_trainer._onnx.file import is_numeric, mark_as_state, state_inputs
from ort_trainer._onnx.shape_probe import Feeds, ShapeProbe
from ort_trainer._onnx.specialized_graph import SpecializedGraph
from ort_trainer._runtime.noise import pinned_noise

_STEPWISE = ("Floor", "Ceil", "Round", "Sign")
# A mask this low rounds away small changes of the scores that it is added to.
_SWAMPING_MASK = -1e3


class Reference:
    """The file on one batch, as a smooth function of its trained weights.

    Whatever no gradient passes through keeps its present value when the weights move: comparisons, indices, rounded
    numbers, the side that each ReLU is on, and the stop-gradients of a saved file.
    """

    def __init__(self, specialized: SpecializedGraph, feeds: Feeds, trainable: Collection[str]) -> None:
        """Raises InputError and ProbeError."""
        self._state = dict(feeds.state)  # and the values that `_feed` adds
        self._feeds = feeds._replace(state=self._state)
        self._model = specialized.model.clone()
        self._names = specialized.wanted
        graph = self._model.graph
        passes.keep_outputs(self._model, graph.outputs[: len(self._names)])
        self._pin_noise(specialized)
        self._use_batch_statistics(specialized.statistics)
        passes.rewrite(self._model, {"Relu": _relu_by_mask, "Gather": _stop_at_padding})
        weights = {name: value for name, value in state_inputs(graph).items() if name in trainable}
        self.weights = {name: feeds.state[name] for name in weights}
        moving, _ = decided_by(graph, weights.values())
        held = [value for node in graph for value in node.outputs if value in moving and _stops_gradients(value)]
        peaks = _lowest_peaks(graph)
        results = iter(ShapeProbe(self._model, [*graph.outputs, *held, *peaks]).run(self._feeds).values)
        self.outputs = {name: next(results) for name in self._names}
        for value in held:
            value.replace_all_uses_with(self._feed(next(results)), replace_graph_outputs=True)
        # PyTorch, too, passes a gradient through a row that is wholly masked, though its result does not move.
        self.swallows_changes = any(bool(peak < _SWAMPING_MASK) for peak in results)
        passes.prune(self._model)
        self._probe: ShapeProbe | None = None

    def outputs_with(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Runs with these in the place of some weights. Raises ProbeError."""
        self._probe = self._probe or ShapeProbe(self._model, self._model.graph.outputs)
        moved = {name: np.asarray(weight) for name, weight in weights.items()}  # arithmetic gives scalars for rank 0
        values = self._probe.run(self._feeds._replace(state=self._state | moved)).values
        return dict(zip(self._names, values, strict=True))

    def _feed(self, array: np.ndarray) -> ir.Value:
        """Adds an input that always has this value."""
        name = f"//fed/{len(self._state)}"
        value = ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
        mark_as_state(value, name)
        self._model.graph.inputs.append(value)
        self._state[name] = array
        return value

    def _pin_noise(self, specialized: SpecializedGraph) -> None:
        if not any(node.op_type in traits.SAMPLERS or _may_drop(node) for node in self._model.graph):
            return
        shapes, _ = specialized.run(self._feeds)

        def draw(op: Builder, op_type: str, like: ir.Value) -> ir.Value:
            shape = shapes[str(like.name)]
            distribution: Distribution = "normal" if op_type == "RandomNormalLike" else "uniform"
            return self._feed(np.array(pinned_noise(distribution, math.prod(shape)), np.float32).reshape(shape))

        def dropout(op: Builder, node: ir.Node) -> list[ir.Value] | None:
            if not _may_drop(node):
                return None
            x, ratio, mode = operands(node)
            ratio = op.Mul(op.cast(ratio, ir.DataType.FLOAT), op.cast(mode, ir.DataType.FLOAT))
            return modes.drop(op, x, ratio, draw(op, "RandomUniformLike", node.outputs[0]))

        samplers = dict.fromkeys(traits.SAMPLERS, lambda op, node: modes.sample(op, node, draw))
        passes.rewrite(self._model, {"Dropout": dropout, **samplers})

    def _use_batch_statistics(self, statistics: Collection[str]) -> None:
        def batch_norm(op: Builder, node: ir.Node) -> ir.Value | None:
            if not modes.uses_batch_statistics(node, statistics):
                return None
            x, scale, bias = operands(node, 3)
            axes = [0, *range(2, op.rank(x))]
            per_channel = [-1] + [1] * (op.rank(x) - 2)
            # Long sums in float32 would be noisier than the differences that are taken of the outputs.
            wide = op.Cast(x, to=ir.DataType.DOUBLE)
            centered = op.Sub(wide, op.ReduceMean(wide, axes))
            variance = op.ReduceMean(op.Mul(centered, centered), axes)
            normal = op.Div(centered, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5))))
            scaled = op.Mul(op.Cast(normal, to=x.dtype), op.Reshape(scale, per_channel))
            return op.Add(scaled, op.Reshape(bias, per_channel))

        passes.rewrite(self._model, {"BatchNormalization": batch_norm})


def _may_drop(node: ir.Node) -> bool:
    if node.op_type != "Dropout":
        return False
    is_on = evaluate(operands(node)[2])
    return is_on is None or bool(is_on)


def _relu_by_mask(op: Builder, node: ir.Node) -> ir.Value | None:
    (x,) = operands(node)
    return op.Where(op.LessOrEqual(x, 0.0), 0.0, x) if x.dtype == ir.DataType.FLOAT else None


def _stop_at_padding(op: Builder, node: ir.Node) -> ir.Value | None:
    kind, _, number = node.metadata_props.get(GRADIENT, "").partition("=")
    if kind != "padding_idx":
        return None
    table, ids = operands(node)
    rows = op.Gather(table, ids)
    stopped = op.Identity(rows)
    copy = stopped.producer()
    assert copy is not None
    copy.metadata_props[GRADIENT] = "none"
    return op.Where(op.Unsqueeze(op.Equal(ids, int(number)), [-1]), stopped, rows)


def _stops_gradients(value: ir.Value) -> bool:
    node = value.producer()
    assert node is not None
    if value.type is None or not value.uses() or not is_numeric(value):
        return False
    return not is_floating(value) or node.op_type in _STEPWISE or node.metadata_props.get(GRADIENT) == "none"


def _lowest_peaks(graph: ir.Graph) -> list[ir.Value]:
    """Adds nodes that give, for each Softmax, the lowest of the highest scores of its rows."""
    op = Builder(graph)
    softmaxes = [node for node in graph if node.op_type in ("Softmax", "LogSoftmax")]
    peaks = [op.ReduceMax(node.inputs[0], [attribute(node, "axis", -1)]) for node in softmaxes]
    return [op.ReduceMin(peak, keepdims=0) for peak in peaks]
