"""Finds attention and its gradient among the nodes around a softmax, and makes one kernel of each.

It is left as it is if anything else reads the scores or the weights, such as the gradient of a learned bias.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import FLOAT, kernel, noise_keys, noise_site
from ort_trainer._compile.lowering.products import scaled
from ort_trainer._compile.lowering.views import View, has_shape_of, view_of
from ort_trainer._graph import attribute, operands, passes, produced_by, scalar_of
from ort_trainer._graph.builder import Builder

_PLAIN, _POSITIONS_FIRST, _FLIPPED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)


@dataclass
class _Attention:
    q: View
    k: View
    scale: float
    masking: list[tuple[ir.Node, ir.Value]]  # each node that masks, with the scores that it takes
    inner: list[ir.Value]  # what the kernels never store, ending with the weights that are applied
    v: View = field(init=False)
    result: ir.Value = field(init=False)
    drop: ir.Node | None = None
    factors: ir.Value | None = None
    result_grad: ir.Value | None = None
    first_backward: list[ir.Node] = field(default_factory=list)  # the readers of the result's gradient
    grads: list[ir.Node | None] = field(default_factory=lambda: [None] * 3)  # of q, k flipped, and v


def fuse(model: ir.Model) -> None:
    softmaxes = [node for node in model.graph if node.op_type == "Softmax" and attribute(node, "axis", -1) in (-1, 3)]
    op, places = Builder(model.graph), {node: index for index, node in enumerate(model.graph)}
    for softmax in softmaxes:
        # One at a time, since a fusion may replace what the next one reads.
        if found := _match(softmax):
            _emit(op, found, min(found.first_backward, key=places.__getitem__, default=None))
    passes.prune(model)


def _is_heads(value: ir.Value) -> bool:
    has_rank = value.shape is not None and value.shape.rank() == 4 and view_of(value)[0].shape is not None
    return value.dtype == FLOAT and has_rank


def _flipped(view: View) -> View:
    return view[0], tuple(view[1][axis] for axis in _FLIPPED)


def _dims(view: View) -> list[int | ir.SymbolicDim]:
    assert view[0].shape is not None
    return [view[0].shape[axis] for axis in view[1]]


def _reader(value: ir.Value, op_type: str, index: int, test: Callable[[ir.Node], bool] = bool) -> ir.Node | None:
    return next((node for node, at in value.uses() if node.op_type == op_type and at == index and test(node)), None)


def _product(value: ir.Value, index: int, other: View) -> ir.Node | None:
    """The MatMul of `value` as operand `index` with `other`."""
    return _reader(value, "MatMul", index, lambda node: _is_view(operands(node)[1 - index], other))


def _is_view(value: ir.Value, view: View) -> bool:
    return _is_heads(value) and view_of(value) == view


def _scores(value: ir.Value, masks_allowed: int = 4) -> _Attention | None:
    node = value.producer()
    if node is None or not _is_heads(value):
        return None
    if node.op_type in ("Add", "Where") and masks_allowed:
        sides = operands(node)[-2:]
        for scores, other in (sides, sides[::-1]):
            is_mask = other.shape is not None and (node.op_type == "Add" or scalar_of(other) == -math.inf)
            if is_mask and has_shape_of(scores, value) and (found := _scores(scores, masks_allowed - 1)):
                found.masking.append((node, scores))
                found.inner.append(value)
                return found
    bare, scale = scaled(node) or (value, 1.0)
    product = produced_by(bare, "MatMul")
    if product is None or not all(map(_is_heads, operands(product))):
        return None
    q, k = map(view_of, operands(product))
    return _Attention(q, _flipped(k), scale, [], [bare, value])


def _match(softmax: ir.Node) -> _Attention | None:
    found, probabilities = _scores(operands(softmax)[0]), softmax.outputs[0]
    if found is None:
        return None
    found.drop = _reader(probabilities, "Drop", 0, lambda node: noise_site(node.inputs[1]) is not None)
    weights = found.drop.outputs[0] if found.drop else probabilities
    found.inner += [probabilities, weights]
    mixing = _reader(weights, "MatMul", 0, lambda node: _is_heads(operands(node)[1]))
    if mixing is None or not _is_heads(mixing.outputs[0]):
        return None
    found.v, found.result = view_of(operands(mixing)[1]), mixing.outputs[0]
    q, k, v = map(_dims, (found.q, found.k, found.v))
    if q[:2] != k[:2] or q[:2] != v[:2] or not all(isinstance(size, int) and size for size in (q[3], v[3])):
        return None
    _match_backward(found, probabilities, weights)
    known = {mixing, *found.grads, *(value.producer() for value in found.inner)}
    if any(value.is_graph_output() or not known.issuperset(value.consumers()) for value in found.inner):
        return None
    _match_factors(found)
    return found


def _match_backward(found: _Attention, probabilities: ir.Value, weights: ir.Value) -> None:
    """Takes in what is as the gradient rules write it. Anything else remains a reader that the match does not know."""
    flip = _reader(weights, "Transpose", 0, lambda node: view_of(node.outputs[0])[1] == _FLIPPED)
    if flip and (grad_v := _reader(flip.outputs[0], "MatMul", 0, lambda node: _is_result_grad(found, node, 1))):
        found.inner.append(flip.outputs[0])
        found.grads[2], found.result_grad, found.first_backward = grad_v, grad_v.inputs[1], [grad_v]
    if (softmax_grad := _reader(probabilities, "SoftmaxGrad", 1)) is None:
        return
    chain = [operands(softmax_grad)[0], softmax_grad.outputs[0]]
    if found.drop:
        drop = produced_by(chain[0], "Drop")
        if drop is None or drop.inputs[1] is not found.drop.inputs[1]:
            return
        chain.insert(0, operands(drop)[0])
    start = produced_by(chain[0], "MatMul")
    if not start or not _is_result_grad(found, start, 0) or not _is_view(operands(start)[1], _flipped(found.v)):
        return
    steps = ["Mask" for node, _ in found.masking if node.op_type == "Where"]
    for op_type in steps:
        if (step := _reader(chain[-1], op_type, 0)) is None:
            return
        chain.append(step.outputs[0])
    if found.scale != 1:
        step = next((node for node in chain[-1].consumers() if scaled(node) == (chain[-1], found.scale)), None)
        if step is None:
            return
        chain.append(step.outputs[0])
    found.inner += chain
    found.grads[:2] = _product(chain[-1], 0, found.k), _product(chain[-1], 1, _flipped(found.q))
    found.result_grad = start.inputs[0]
    found.first_backward.append(start)


def _is_result_grad(found: _Attention, node: ir.Node, index: int) -> bool:
    value = operands(node)[index]
    return has_shape_of(value, found.result) and found.result_grad in (None, value)


def _match_factors(found: _Attention) -> None:
    """The factor that zeroes the rows which see no key."""
    scaling = _reader(found.result, "Mul", 0)
    if scaling is None or len(found.result.uses()) > 1 or found.result.is_graph_output():
        return
    factors, backward = operands(scaling)[1], produced_by(found.result_grad, "Mul")
    if not factors.shape or factors.shape[-1] != 1 or not has_shape_of(scaling.outputs[0], found.result):
        return
    if found.result_grad is not None:
        if not backward or backward.inputs[1] is not factors or not has_shape_of(operands(backward)[0], found.result):
            return
        found.result_grad = backward.inputs[0]
    found.factors, found.result = factors, scaling.outputs[0]


def _mask(op: Builder, found: _Attention) -> ir.Value | None:
    terms = []
    for node, scores in found.masking:
        if node.op_type == "Where":
            terms.append(op.Where(node.inputs[0], *(0.0 if x is scores else -math.inf for x in node.inputs[1:])))
        else:
            terms.append(operands(node)[node.inputs[0] is scores])
    if not terms:
        return None
    mask, keys = functools.reduce(op.Add, terms), _dims(found.k)[2]
    return mask if op.dims(mask)[-1:] == [keys] else op.Expand(mask, op.shape([keys]))


def _emit(op: Builder, found: _Attention, first_backward: ir.Node | None) -> None:
    last = op.cursor = found.result.producer()
    assert last is not None
    views = [found.q, found.k, found.v]
    orders: list[tuple[int, ...]] = [_POSITIONS_FIRST if order == _POSITIONS_FIRST else _PLAIN for _, order in views]
    heads = [x if order == kept else op.transpose(x, order) for (x, order), kept in zip(views, orders, strict=True)]
    site, threshold, kept_scale, keys = -1, 0, 1.0, op.constant([], ir.DataType.UINT64)
    if drop := found.drop:
        site, keys = noise_site(drop.inputs[1]) or 0, noise_keys(op.graph)
        threshold, kept_scale = attribute(drop, "threshold"), attribute(drop, "scale")
    inputs = [*heads, _mask(op, found), found.factors, keys]
    ints, floats = [*(order != _PLAIN for order in orders), site, threshold], [found.scale, kept_scale]

    result = kernel(op, "Attention", [*inputs, None], ints=ints, floats=floats)[0]
    result.shape = ir.Shape([op.dims(found.result)[axis] for axis in _POSITIONS_FIRST])
    op.replace(last, [op.transpose(result, _POSITIONS_FIRST)])
    if found.result_grad is None:
        return
    op.cursor = first_backward
    result_grad = op.transpose(found.result_grad, _POSITIONS_FIRST)
    grads = kernel(op, "AttentionGrad", [*inputs, result_grad], 3, ints=ints, floats=floats)
    orders[1] = tuple(orders[1][axis] for axis in _FLIPPED)
    for node, grad, x, order in zip(found.grads, grads, heads, orders, strict=True):
        op.typed_as(grad, x)
        if node is not None:
            op.replace(node, [op.transpose(grad, order)])
