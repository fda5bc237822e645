"""The composites whose kernels take the same inputs and attributes."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel
from ort_trainer._graph import is_used
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite
from ort_trainer._native.table import KERNELS


def _kernel(op: Builder, node: ir.Node, **flags: Any) -> Sequence[ir.Value]:
    arguments: dict[str, Any] = dict(zip(KERNELS[node.op_type].inputs, node.inputs, strict=False))
    arguments |= {name: found.value for name, found in node.attributes.items()}
    return add_kernel(op, node.op_type, **arguments, **flags).outputs


RULES: dict[str, Rewrite] = {
    **dict.fromkeys(("GatedUnit", "GatedUnitGrad", "RmsNorm", "Rotary"), _kernel),
    **dict.fromkeys(("PixelSample", "PixelSampleImageGrad", "PixelSampleGridGrad"), _kernel),
    **dict.fromkeys(("Distances", "DistancesGrad"), _kernel),
    "RmsNormGrad": lambda op, node: _kernel(op, node, learns_scale=is_used(node.outputs[1])),
}
