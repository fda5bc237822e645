"""Grouped products. Those of the backward pass leave out the gradient's rows that are all zero."""

from typing import Any

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel, output_of
from ort_trainer._compile.lowering.native.linear import column_sums
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.marks import Mark, has_mark
from ort_trainer._graph.passes import Rewrite


def _shared_arguments(op: Builder, node: ir.Node) -> dict[str, Any]:
    sparse = attribute(node, "sparse")
    live_rows = None if sparse is None else column_sums(op, operands(node)[sparse]).live_rows
    return {"live_rows": live_rows, "bfloat16": has_mark(node, Mark.MAY_ROUND)}


def _grouped_gemm(op: Builder, node: ir.Node) -> ir.Value:
    x, weights, ends = operands(node)
    options = _shared_arguments(op, node) | {"flip_weights": attribute(node, "flip_weights")}
    return output_of(add_kernel(op, "GroupedGemm", x=x, weights=weights, ends=ends, **options), "y")


def _grouped_outer(op: Builder, node: ir.Node) -> ir.Value:
    left, right, ends = operands(node)
    kernel = add_kernel(op, "GroupedOuter", left=left, right=right, ends=ends, **_shared_arguments(op, node))
    return output_of(kernel, "y")


RULES: dict[str, Rewrite] = {"GroupedGemm": _grouped_gemm, "GroupedOuter": _grouped_outer}
