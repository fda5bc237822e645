"""Rewrites a step's graph onto our own kernels, which are for float32 only."""

import onnx_ir as ir

from ort_trainer._compile.lowering import views
from ort_trainer._compile.lowering.native import attention, finishes, joined_heads, linear, live_rows, nodes, recurrent
from ort_trainer._compile.lowering.native.kernels import drop_absent_inputs, for_float32, kernel
from ort_trainer._graph import passes

__all__ = ["kernel", "rewrite"]


def rewrite(model: ir.Model) -> None:
    views.simplify(model)
    attention.fuse(model)
    views.simplify(model)
    joined_heads.read_in_place(model)
    passes.rewrite(model, for_float32({**nodes.RULES, **recurrent.RULES, **linear.rules(model.graph)}))
    passes.deduplicate(model)  # a gradient's rule repeats the forward kernel whose by-products it needs
    finishes.absorb(model)
    live_rows.skip_dead_rows(model)
    drop_absent_inputs(model.graph)
