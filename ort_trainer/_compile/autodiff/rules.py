"""The rule table, and the few helpers that rules of several families use."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer._graph import UnsupportedNodeError, constant_of
from ort_trainer._graph.builder import Builder

Gradients = Sequence[ir.Value | None]

# rule(op, node, one gradient per output) gives one gradient per input; trailing ones may be left out. A rule may
# compute gradients that nobody needs, since dead code is removed.
Rule = Callable[..., Gradients]
RULES: dict[str, Rule] = {}

# Their rules return gradients shaped like the broadcast result, which the driver sums back down.
BROADCASTING: set[str] = set()

# No gradient passes through these, although their results are floating.
NOT_DIFFERENTIABLE = {"StopGradient", "Cotangent", "Draws", "RandomUniformLike", "RandomNormalLike", "EyeLike"}
NOT_DIFFERENTIABLE.add("ChannelStatistics")  # the rule of the Normalize that reads them accounts for them


def gradient_rule(*op_types: str, broadcasts: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        if broadcasts:
            BROADCASTING.update(op_types)
        return rule

    return register


def derivative(op_type: str, slope: Callable[[Builder, ir.Value, ir.Value], Any]) -> None:
    """Registers a one-input elementwise operator by `slope(op, x, y)`, its dy/dx."""
    RULES[op_type] = lambda op, node, grad: [op.Mul(grad, slope(op, node.inputs[0], node.outputs[0]))]


def masked(op: Builder, grad: ir.Value, keep: ir.Value) -> ir.Value:
    """Returns `grad` where `keep` holds and exactly zero elsewhere, even where `grad` is not finite."""
    return op.high_level("Mask", grad, keep, like=grad)


def sign(op: Builder, x: ir.Value) -> ir.Value:
    """Returns the sign, which is 0 for NaN as in PyTorch. So an absolute error trains on labels with masked gaps."""
    return op.Sub(op.cast(op.Greater(x, 0.0), x.dtype), op.cast(op.Less(x, 0.0), x.dtype))


def constant_axes(op: Builder, axes: ir.Value, of: ir.Value) -> list[int]:
    array = constant_of(axes)
    if array is None:
        raise UnsupportedNodeError("its axes are computed at run time")
    return [int(axis) % max(op.rank(of), 1) for axis in array.reshape(-1)]


def unbroadcast(op: Builder, grad: ir.Value, target: ir.Value) -> ir.Value:
    """Sums a gradient over the axes along which `target` was broadcast."""
    wanted, given = op.dims(target), op.dims(grad)
    extra = len(given) - len(wanted)
    aligned = [1] * extra + wanted
    differing = [axis for axis, dim in enumerate(aligned) if dim != given[axis]]
    if wanted == given[extra:]:
        return op.sum(grad, range(extra))
    grad = op.sum(grad, [axis for axis in differing if aligned[axis] == 1], keep=True)
    # A symbolic size that is not known to equal the result's may be 1 in one batch and not in the next.
    undecided = [axis for axis in differing if not isinstance(aligned[axis], int)]
    if undecided:
        is_one = op.Equal(op.shape(aligned[axis] for axis in undecided), 1)
        # A new first axis is always among them: ONNX Runtime 1.19 takes no axes of an empty tensor for all of them.
        axes = op.Concat([0], op.Compress([axis + 1 for axis in undecided], is_one), axis=0)
        summed = op.ReduceSum(op.Unsqueeze(grad, [0]), axes, keepdims=1)
        summed.shape = ir.Shape([1, *aligned])
        return op.reshape(summed, wanted)
    return op.reshape(grad, wanted) if extra else grad
