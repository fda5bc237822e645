"""Keeps the channels of images last from one kernel to the next.

The graph stays valid with channels first: a rewritten node's result is a transpose of its *twin*, which has them last.
Each reader that can takes the twin instead, so the transposes that remain are those at the edges of a network.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.views import channels_first_order, channels_last_order, view_of
from ort_trainer._graph import attribute, constant_of, operands, passes, produced_by, traits
from ort_trainer._graph.builder import Builder, Replacement

_ELEMENTWISE = {
    *traits.ARITHMETIC,
    *traits.COMPARISONS,
    *("Identity", "StopGradient", "Cast", "Choose", "Where", "Mask", "And", "Or", "Not", "Max", "Min", "Sum", "Pow"),
    *("Neg", "Abs", "Sign", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Clip", "Hardtanh", "Tanh"),
    *("Relu", "ReluGrad", "Gelu", "GeluGrad", "GatedUnit", "GatedUnitGrad", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Mish", "Softplus", "Softsign", "Huber"),
}
_ALONG_AN_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1, "SoftmaxGrad": -1}  # with its default
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2")


class Layouts:
    """Knows the twins, during one rewrite of a graph."""

    def __init__(self) -> None:
        self._twins: dict[ir.Value, ir.Value] = {}
        self._plane_sums: dict[ir.Value, ir.Value] = {}  # each with the twin that it sums

    def is_at_hand(self, value: ir.Value) -> bool:
        """Tells whether the value's twin would cost no further transpose."""
        return value in self._twins or produced_by(value, "Transpose") is not None

    def last(self, op: Builder, value: ir.Value) -> ir.Value:
        """Returns the value's twin, and makes one if it has none."""
        if op.rank(value) < 3:
            return value
        if value not in self._twins:
            self._twins[value] = _typed_as_twin(op, self._new_twin(op, value), value)
        return self._twins[value]

    def first(self, op: Builder, twin: ir.Value, like: ir.Value) -> ir.Value:
        """Returns what replaces `like`, given its twin."""
        if op.rank(like) < 3:
            return op.typed_as(twin, like)
        value = op.Transpose(_typed_as_twin(op, twin, like), perm=channels_first_order(op.rank(like)))
        self._twins[value] = twin
        return value

    def rules(self) -> dict[str, passes.Rewrite]:
        """Returns the rewrites of the standard nodes, which follow their inputs."""
        rules = {
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            **dict.fromkeys(_ALONG_AN_AXIS, self._along_an_axis),
            **dict.fromkeys(_REDUCTIONS, self._reduction),
            "GlobalAveragePool": self._global_average,
            "Gather": self._gather,
            "GatherGrad": self._gather,
            "Slice": self._slice,
            "Pad": self._pad,
            "Reshape": self._reshape,
            "Transpose": self._transpose,
        }

        def rewrite(op: Builder, node: ir.Node) -> Replacement:
            if node.op_type == "ReduceSum" and node.inputs[0] in self._plane_sums:
                return self._channel_sum(op, node)
            if not any(value in self._twins for value in node.inputs):
                return None
            has_shapes = all(value is None or value.shape is not None for value in (*node.inputs, *node.outputs))
            return rules[node.op_type](op, node) if has_shapes and all(map(_may_move, node.outputs)) else None

        return dict.fromkeys(rules, rewrite)

    def _new_twin(self, op: Builder, value: ir.Value) -> ir.Value:
        order = channels_last_order(op.rank(value))
        if (node := produced_by(value, "Expand")) and node.inputs[0].shape is not None:  # type: ignore[union-attr]
            x, shape = operands(node)
            if shape.shape == [len(order)]:
                return op.Expand(self._broadcastable(op, x, len(order)), op.Gather(shape, order))
        if (node := produced_by(value, "Reshape")) and _keeps_channels(op, node):
            return op.Reshape(self.last(op, operands(node)[0]), op.Gather(node.inputs[1], order), allowzero=1)
        source, inner = view_of(value)
        return op.transpose(source, [inner[axis] for axis in order])

    def _broadcastable(self, op: Builder, value: ir.Value | None, rank: int) -> ir.Value | None:
        if value is None or (op.rank(value) < rank and all(size == 1 for size in op.dims(value))):
            return value
        missing = rank - op.rank(value)
        return self.last(op, op.Unsqueeze(value, list(range(missing))) if missing else value)

    def _repeated(self, op: Builder, node: ir.Node, inputs: Sequence[Any], **changes: Any) -> list[ir.Value]:
        """Adds the node again on twins, and returns what replaces its results."""
        attributes = {**node.attributes, **changes}
        twins = op.node(node.op_type, inputs, attributes, outputs=len(node.outputs), domain=node.domain)
        twins[0].producer().metadata_props.update(node.metadata_props)  # type: ignore[union-attr]
        return [self.first(op, twin, like) for twin, like in zip(twins, node.outputs, strict=True)]

    def _elementwise(self, op: Builder, node: ir.Node) -> Replacement:
        """Follows a twin that is not broadcast. A smaller one would have the large inputs transposed."""
        if attribute(node, "factor_place"):  # a GatedUnit of two halves of the last axis
            return None
        ones = [size == 1 for size in op.dims(node.outputs[0])]
        if not any(x in self._twins and [size == 1 for size in op.dims(x)] == ones for x in operands(node)):
            return None
        if any(x is not None and x not in self._twins and op.rank(x) and not _may_move(x) for x in node.inputs):
            return None
        return self._repeated(op, node, [self._broadcastable(op, x, len(ones)) for x in node.inputs])

    def _along_an_axis(self, op: Builder, node: ir.Node) -> Replacement:
        (axis,) = _moved(op, node, [attribute(node, "axis", _ALONG_AN_AXIS[node.op_type])])
        return self._repeated(op, node, [x and self.last(op, x) for x in node.inputs], axis=axis)

    def _gather(self, op: Builder, node: ir.Node) -> Replacement:
        x, indices, *shape = operands(node)
        if op.rank(indices) != 1:
            return None
        (axis,) = _moved(op, node, [attribute(node, "axis", 0)])
        moved_shape = [op.Gather(sizes, channels_last_order(op.rank(x))) for sizes in shape]
        return self._repeated(op, node, [self.last(op, x), indices, *moved_shape], axis=axis)

    def _slice(self, op: Builder, node: ir.Node) -> Replacement:
        x, starts, ends, given_axes, steps = operands(node, 5)
        if (axes := constant_of(given_axes)) is None:
            return None
        moved = op.constant(_moved(op, node, axes.tolist()), given_axes.dtype)
        return self._repeated(op, node, [self.last(op, x), starts, ends, moved, steps])

    def _pad(self, op: Builder, node: ir.Node) -> Replacement:
        x, pads, fill, given_axes = operands(node, 4)
        if given_axes is None:
            order = channels_last_order(op.rank(x))
            pads = op.Gather(pads, [*order, *(len(order) + axis for axis in order)])
            return self._repeated(op, node, [self.last(op, x), pads, fill])
        if (axes := constant_of(given_axes)) is None:
            return None
        return self._repeated(op, node, [self.last(op, x), pads, fill, _moved(op, node, axes.tolist())])

    def _reduction(self, op: Builder, node: ir.Node) -> Replacement:
        x, given = operands(node, 2)
        if (known := constant_of(given)) is None or not known.size:
            return None
        axes = sorted(_moved(op, node, known.reshape(-1).tolist()))
        if attribute(node, "keepdims", 1):
            return self._repeated(op, node, [self.last(op, x), axes])
        reduced = op.node(node.op_type, [self.last(op, x), axes], dict(node.attributes))[0]
        if node.op_type == "ReduceSum" and axes == list(range(1, op.rank(x) - 1)):
            self._plane_sums[reduced] = self.last(op, x)
        kept = [axis for place, axis in enumerate(channels_last_order(op.rank(x))) if place not in axes]
        return op.transpose(reduced, [kept.index(axis) for axis in sorted(kept)])

    def _channel_sum(self, op: Builder, node: ir.Node) -> Replacement:
        """Joins the two sums of a bias's gradient into one over the rows of a matrix."""
        x, given = operands(node, 2)
        axes = constant_of(given)
        if axes is None or axes.tolist() != [0] or attribute(node, "keepdims", 1):
            return None
        return op.sum(self._plane_sums[x], range(op.rank(self._plane_sums[x]) - 1))

    def _global_average(self, op: Builder, node: ir.Node) -> Replacement:
        x = operands(node)[0]
        return self.first(op, op.ReduceMean(self.last(op, x), list(range(1, op.rank(x) - 1))), node.outputs[0])

    def _reshape(self, op: Builder, node: ir.Node) -> Replacement:
        result = node.outputs[0]
        return self.first(op, self._new_twin(op, result), result) if _keeps_channels(op, node) else None

    def _transpose(self, op: Builder, node: ir.Node) -> Replacement:
        x, order = view_of(node.outputs[0])
        return op.transpose(self.last(op, x), _moved(op, node, order))


def measure_before_transposing(op: Builder, node: ir.Node) -> ir.Value | None:
    """Rewrites a Shape, which must not be the only reason for a transpose."""
    measured = operands(node)[0]
    if measured.shape is None or not produced_by(measured, "Transpose"):
        return None
    source, order = view_of(measured)
    axes = list(order[attribute(node, "start", 0) : attribute(node, "end")])
    if axes and axes == list(range(axes[0], axes[-1] + 1)):
        return op.Shape(source, start=axes[0], end=axes[-1] + 1)
    return op.Gather(op.Shape(source), axes)


def view_in_place(op: Builder, node: ir.Node) -> ir.Value | None:
    """Rewrites a Transpose that moves only axes of size 1, as behind global pooling, so that it copies nothing."""
    if operands(node)[0].shape is None or node.outputs[0].shape is None:
        return None
    x, order = view_of(node.outputs[0])
    ones = [axis for axis, size in enumerate(op.dims(x)) if size == 1]
    others = [axis for axis in order if axis not in ones]
    if not ones or others != sorted(others):
        return None
    return op.Unsqueeze(op.Squeeze(x, ones), sorted(map(order.index, ones)))


def _typed_as_twin(op: Builder, twin: ir.Value, value: ir.Value) -> ir.Value:
    if twin.producer() is not None:
        dims = op.dims(value)
        twin.type = value.type
        twin.shape = ir.Shape([dims[axis] for axis in channels_last_order(len(dims))])
    return twin


def _may_move(value: ir.Value) -> bool:
    """16-bit tensors are never transposed, since the runtime would drop the casts that round them."""
    if value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        readers = [use.node for use in value.uses()]
        is_widened = all(node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT for node in readers)
        return is_widened and not value.is_graph_output()
    return value.dtype in (ir.DataType.FLOAT, ir.DataType.BOOL)


def _moved(op: Builder, node: ir.Node, axes: Sequence[int]) -> list[int]:
    """Returns where axes of the node's first input lie in its twin."""
    places = channels_first_order(op.rank(operands(node)[0]))
    return [places[axis] for axis in axes]


def _keeps_channels(op: Builder, reshape: ir.Node) -> bool:
    """Tells whether it only joins or splits the axes behind the channels."""
    x, shape = operands(reshape)
    sizes = constant_of(shape)
    copies_no_size = attribute(reshape, "allowzero") or (sizes is not None and sizes.all())
    if x.shape is None or min(op.rank(x), op.rank(reshape.outputs[0])) < 3:
        return False
    return bool(copies_no_size) and op.dims(x)[:2] == op.dims(reshape.outputs[0])[:2]
