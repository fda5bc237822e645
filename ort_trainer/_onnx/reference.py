"""What a step should compute for a file: its own nodes in the runtime's own kernels, with the step's pinned noise."""

import math
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ort_trainer._convert.tensor_types import evaluate
from ort_trainer._deploy.portable import GRADIENT, keep_outputs
from ort_trainer._graph import attribute, is_floating, operands, passes
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.noise import Distribution
from ort_trainer._onnx import modes
from ort_trainer._onnx.dependence import decided_by
from ort_trainer._onnx.file import is_numeric, mark_as_state, state_inputs
from ort_trainer._onnx.shape_probe import ShapeProbe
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

    def __init__(
        self,
        draft: SpecializedGraph,
        inputs: Sequence[Tensor],
        state: Mapping[str, Tensor],
        statistics: Collection[str],
        trainable: Collection[str],
    ) -> None:
        """`statistics` are those that the batch's own stand in for. Raises InputError and ProbeError."""
        self._inputs = inputs
        self._fed: dict[str, Tensor] = {}
        self._moved: dict[str, Tensor] = {}
        self._state = ChainMap(self._moved, self._fed, dict(state))
        self._model = draft.unfinished.clone()
        self._names = draft.wanted
        graph = self._model.graph
        keep_outputs(self._model, graph.outputs[: len(draft.wanted)])
        self._pin_noise(draft)
        self._use_batch_statistics(statistics)
        passes.rewrite(self._model, {"Relu": _relu_by_mask, "Gather": _stop_at_padding})
        weights = {name: value for name, value in state_inputs(graph).items() if name in trainable}
        self.weights = {name: state[name].detach().cpu() for name in weights}
        moving, _ = decided_by(graph, weights.values())
        held = [value for node in graph for value in node.outputs if value in moving and _stops_gradients(value)]
        peaks = _lowest_peaks(graph)
        values = ShapeProbe(self._model, [*graph.outputs, *held, *peaks], self._state).run(inputs).values
        results = iter(map(torch.from_numpy, values))
        self.outputs = {name: next(results) for name in self._names}
        for value in held:
            value.replace_all_uses_with(self._feed(next(results)), replace_graph_outputs=True)
        # PyTorch, too, passes a gradient through a row that is wholly masked, though its result does not move.
        self.swallows_changes = any(bool(peak < _SWAMPING_MASK) for peak in results)
        passes.prune(self._model)
        self._probe: ShapeProbe | None = None

    def outputs_with(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Runs with these in the place of some weights. Raises ProbeError."""
        self._probe = self._probe or ShapeProbe(self._model, list(self._model.graph.outputs), self._state)
        self._moved.update(weights)
        try:
            values = self._probe.run(self._inputs).values
        finally:
            self._moved.clear()
        return dict(zip(self._names, map(torch.from_numpy, values), strict=True))

    def _feed(self, tensor: Tensor) -> ir.Value:
        """Adds an input that always has this value."""
        name = f"//fed/{len(self._fed)}"
        value = ir.val(name, ir.DataType.from_numpy(tensor.numpy().dtype), list(tensor.shape))
        mark_as_state(value, name)
        self._model.graph.inputs.append(value)
        self._fed[name] = tensor
        return value

    def _pin_noise(self, draft: SpecializedGraph) -> None:
        sites = [node for node in self._model.graph if node.op_type in modes.SAMPLERS or _may_drop(node)]
        if not sites:
            return
        shapes, _ = draft.run(self._inputs)

        def draw(op: Builder, op_type: str, like: ir.Value) -> ir.Value:
            shape = shapes[str(like.name)]
            distribution: Distribution = "normal" if op_type == "RandomNormalLike" else "uniform"
            noise = np.array(pinned_noise(distribution, math.prod(shape)), np.float32)
            return self._feed(torch.from_numpy(noise.reshape(shape)))

        def dropout(op: Builder, node: ir.Node) -> list[ir.Value] | None:
            if not _may_drop(node):
                return None
            x, ratio, mode = operands(node)
            ratio = op.Mul(op.cast(ratio, ir.DataType.FLOAT), op.cast(mode, ir.DataType.FLOAT))
            keep = op.GreaterOrEqual(draw(op, "RandomUniformLike", node.outputs[0]), ratio)
            return [op.Where(keep, op.Div(x, op.cast(op.Sub(1.0, ratio), x.dtype)), 0.0), keep]

        samplers = dict.fromkeys(modes.SAMPLERS, lambda op, node: modes.sample(op, node, draw))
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
    """For each Softmax, the lowest of the highest scores of its rows."""
    op = Builder(graph)
    softmaxes = [node for node in graph if node.op_type in ("Softmax", "LogSoftmax")]
    peaks = [op.ReduceMax(node.inputs[0], [attribute(node, "axis", -1)]) for node in softmaxes]
    return [op.ReduceMin(peak, keepdims=0) for peak in peaks]
