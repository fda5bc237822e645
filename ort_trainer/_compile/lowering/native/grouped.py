"""Grouped products. Those of the backward pass leave out the gradient's rows that are all zero."""

import onnx_ir as ir

from ort_trainer._compile.lowering.native.kernels import add_kernel, output_of
from ort_trainer._compile.lowering.native.linear import column_sums
from ort_trainer._graph import attribute, operands
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.passes import Rewrite


def _live_rows(op: Builder, node: ir.Node) -> ir.Value | None:
    sparse = attribute(node, "sparse")
    return None if sparse is None else column_sums(op, operands(node)[sparse]).live_rows


def _grouped_gemm(op: Builder, node: ir.Node) -> ir.Value:
    x, weights, ends = operands(node)
    options = {"live_rows": _live_rows(op, node), "flip_weights": attribute(node, "flip_weights")}
    return output_of(add_kernel(op, "GroupedGemm", x=x, weights=weights, ends=ends, **options), "y")


def _grouped_outer(op: Builder, node: ir.Node) -> ir.Value:
    left, right, ends = operands(node)
    kernel = add_kernel(op, "GroupedOuter", left=left, right=right, ends=ends, live_rows=_live_rows(op, node))
    return output_of(kernel, "y")


RULES: dict[str, Rewrite] = {"GroupedGemm": _grouped_gemm, "GroupedOuter": _grouped_outer}
