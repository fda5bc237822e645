"""Sampling at a grid, and distances. A step has these composites only if it has their kernels."""

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import operands
from ort_trainer._graph.builder import Builder


@gradient_rule("PixelSample")
def _pixel_sample(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    image, grid = operands(node)
    return [
        op.high_level("PixelSampleImageGrad", grad, image, grid, like=image, **node.attributes),
        op.high_level("PixelSampleGridGrad", grad, image, grid, like=grid, **node.attributes),
    ]


@gradient_rule("Distances")
def _distances(op: Builder, node: ir.Node, grad: ir.Value) -> Gradients:
    left, right = operands(node)
    inputs = grad, left, right, node.outputs[0]
    return [
        op.high_level("DistancesGrad", *inputs, like=left, is_for_left=1),
        op.high_level("DistancesGrad", *inputs, like=right, is_for_left=0),
    ]
