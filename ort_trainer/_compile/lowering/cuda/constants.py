"""Folds small constants, so that sizes are computed on the host.

The runtime keeps a node there if it reads only sizes and initializers. One that reads nothing but initializers goes to
the GPU, with all that follows from it, and a Reshape or Pad further on then has to wait for its operand to come back.
"""

import math

import numpy as np
import onnx_ir as ir

from ort_trainer._graph import constant_of, passes, traits
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.tensor_types import run_node

_SMALL = 64  # elements
_COMPUTING = traits.ARITHMETIC | {"Mod", "Neg", "Min", "Max", "Cast", "Equal", "Less", "Greater", "Not", "Where"}
_MOVING = (traits.REARRANGEMENTS - {"Flatten"}) | {"Concat", "Gather", "Slice", "Expand", "Range"}


def fold_small_constants(model: ir.Model) -> None:
    passes.rewrite(model, dict.fromkeys(_COMPUTING | _MOVING, _folded))


def _is_small(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static() and math.prod(value.shape.numpy()) <= _SMALL


def _folded(op: Builder, node: ir.Node) -> ir.Value | None:
    (result,) = node.outputs
    inputs = [value for value in node.inputs if value is not None]
    if not all(value.is_initializer() for value in inputs) or not all(map(_is_small, [*inputs, result])):
        return None
    arrays = {str(value.name): array for value in inputs if (array := constant_of(value)) is not None}
    if result.is_graph_output() or any(value.name not in arrays for value in inputs):
        return None
    with np.errstate(all="ignore"):
        (array,) = run_node(node, arrays)
    return op.constant(array, result.dtype)
