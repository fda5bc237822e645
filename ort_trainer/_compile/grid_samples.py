"""GridSample as a kernel's composite, or as weighted gathers of whole pixels, whose rules then give the gradients."""

import functools
import itertools
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._graph import Dim, attribute, operands, passes
from ort_trainer._graph.builder import INT64, Builder
from ort_trainer._native.table import Interpolation, Padding

_CUBIC = -0.75  # the coefficient of cubic convolution
_REACH = 4.0  # no pixel this far from a point has any weight


class _Tap(NamedTuple):
    """One neighbour of each point along one axis."""

    offset: ir.Value  # among the pixels of all images
    weight: ir.Value


def replace_grid_samples(model: ir.Model, *, native: bool) -> None:
    """A graph that calls `autograd.grad` gets gathers, since the kernels' gradients have no rules."""
    op_types = {node.op_type for node in model.graph}
    if "GridSample" in op_types:
        passes.rewrite(model, {"GridSample": _for_kernel if native and "Gradients" not in op_types else as_gathers})


def _for_kernel(op: Builder, node: ir.Node) -> ir.Value:
    image, grid = operands(node)
    if not image.dtype == grid.dtype == ir.DataType.FLOAT:
        return as_gathers(op, node)
    mode = Interpolation[attribute(node, "mode").upper()]
    padding = Padding[attribute(node, "padding_mode").upper()]
    settings = {"mode": int(mode), "padding": int(padding), "aligns_corners": attribute(node, "align_corners")}
    return op.high_level("PixelSample", image, grid, like=node.outputs[0], **settings)


def as_gathers(op: Builder, node: ir.Node) -> ir.Value:
    image, grid = operands(node)
    batch, channels, *sizes = op.dims(image)
    places = op.dims(grid)[1:-1]
    count, area, rank = op.product(places), op.product(sizes), len(sizes)
    pixels = op.reshape(op.transpose(image, [0, *range(2, 2 + rank), 1]), [op.product([batch, area]), channels])
    points = op.reshape(op.cast(grid, image.dtype), [batch, count, rank])
    coordinates = op.node("Split", [points], {"axis": 2, "num_outputs": rank}, outputs=rank)
    taps = [
        _Axis(op, node, size, op.product(sizes[axis + 1 :])).taps(op.reshape(coordinates[-1 - axis], [batch, count]))
        for axis, size in enumerate(sizes)
    ]
    starts = op.reshape(op.Mul(op.positions(batch), op.size(area)), [batch, 1])
    terms = []
    for corner in itertools.product(*taps):
        rows = functools.reduce(op.Add, (tap.offset for tap in corner), starts)
        weights = functools.reduce(op.Mul, (tap.weight for tap in corner))
        terms.append(op.Mul(op.Gather(pixels, op.reshape(rows, [batch, count])), op.Unsqueeze(weights, [2])))
    return op.reshape(op.swap(functools.reduce(op.Add, terms), 1, 2), [batch, channels, *places])


class _Axis:
    def __init__(self, op: Builder, node: ir.Node, size: Dim, stride: Dim) -> None:
        self._op = op
        self._mode = attribute(node, "mode", "linear")
        self._padding = attribute(node, "padding_mode", "zeros")
        self._aligns_corners = attribute(node, "align_corners", 0)
        self._dtype = operands(node)[0].dtype
        self._size = op.size(size, self._dtype)
        self._last = op.Sub(self._size, 1.0)
        self._stride = op.size(stride)

    def taps(self, coordinate: ir.Value) -> list[_Tap]:
        op = self._op
        x = self._in_pixels(coordinate)
        if self._padding == "zeros":
            x = op.Clip(x, -_REACH, op.Add(self._last, _REACH))
        elif self._mode != "cubic":  # whose neighbours are moved inside one by one
            x = self._inside(x)
        if self._mode == "nearest":
            nearest = op.Round(x)
            return [self._tap(nearest, op.Add(op.Mul(nearest, 0.0), 1.0))]  # so the grid's gradient is zeros
        below = op.high_level("StopGradient", op.Floor(x), like=x)
        fraction = op.Sub(x, below)
        rest = op.Sub(1.0, fraction)
        weights = {0: rest, 1: fraction}
        if self._mode == "cubic":
            weights = {-1: _far(op, fraction), 0: _near(op, fraction), 1: _near(op, rest), 2: _far(op, rest)}
        return [self._tap(op.Add(below, float(step)), weight) for step, weight in weights.items()]

    def _in_pixels(self, coordinate: ir.Value) -> ir.Value:
        """Rounds as PyTorch does, since a point on a pixel gets the slope of the side that it is rounded to."""
        op = self._op
        shifted = op.Add(coordinate, 1.0)
        if self._aligns_corners:
            return op.Mul(shifted, op.Mul(self._last, 0.5))
        exact = op.Mul(op.cast(shifted, ir.DataType.DOUBLE), op.cast(op.Mul(self._size, 0.5), ir.DataType.DOUBLE))
        return op.cast(op.Sub(exact, 0.5), self._dtype)

    def _inside(self, x: ir.Value) -> ir.Value:
        """Reflects or clamps. A point on the border passes no gradient."""
        op = self._op
        if self._padding == "reflection":
            margin = 0.0 if self._aligns_corners else 0.5
            span = op.Max(self._last, 1.0) if self._aligns_corners else self._size
            period = op.Mul(span, 2.0)
            distance = op.Abs(op.Add(x, margin))
            periods = op.high_level("StopGradient", op.Floor(op.Div(distance, period)), like=x)
            distance = op.Sub(distance, op.Mul(periods, period))
            x = op.Sub(op.Where(op.Less(distance, span), distance, op.Sub(period, distance)), margin)
        return op.Where(op.LessOrEqual(x, 0.0), 0.0, op.Where(op.GreaterOrEqual(x, self._last), self._last, x))

    def _tap(self, position: ir.Value, weight: ir.Value) -> _Tap:
        op = self._op
        if self._padding == "zeros":
            is_inside = op.And(op.GreaterOrEqual(position, 0.0), op.LessOrEqual(position, self._last))
            weight = op.Mul(weight, op.cast(is_inside, self._dtype))
        elif self._mode == "cubic":
            position = self._inside(position)
        index = op.Clip(op.cast(position, INT64), 0, op.cast(self._last, INT64))  # afterwards, for the sake of a NaN
        return _Tap(op.Mul(index, self._stride), weight)


def _near(op: Builder, distance: ir.Value) -> ir.Value:
    """Returns the weight of a pixel at a distance of at most 1."""
    return op.Add(op.Mul(op.Sub(op.Mul(distance, _CUBIC + 2), _CUBIC + 3), op.Mul(distance, distance)), 1.0)


def _far(op: Builder, beyond: ir.Value) -> ir.Value:
    """Returns the weight of a pixel at the distance 1 + `beyond`."""
    rest = op.Sub(1.0, beyond)
    return op.Mul(op.Mul(beyond, _CUBIC), op.Mul(rest, rest))
