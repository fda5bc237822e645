"""Rewrites high-level nodes into the kernels that a runtime has. Never imports torch.

Each has a form in standard operators, which serves wherever no better kernel does.
"""

import onnx_ir as ir

from ort_trainer._compile.lowering import (
    convolution,
    cuda_kernels,
    elementwise,
    indexing,
    losses,
    normalization,
    precision,
    products,
    sums,
)
from ort_trainer._compile.lowering import cuda as cuda_forms
from ort_trainer._compile.lowering import native as native_kernels
from ort_trainer._graph import DOMAIN, passes
from ort_trainer._graph.target import Target

_STANDARD = {**elementwise.RULES, **normalization.RULES, **convolution.RULES, **indexing.RULES, **losses.RULES}


def lower(model: ir.Model, target: Target) -> bool:
    """Rewrites the model in place. Returns whether any mask multiplies, as `Target.exact_masks` explains."""
    passes.prune(model)
    if target.half is not None:
        precision.round_products(model, target.half, lambda *kind: target.cuda and cuda_kernels.has_kernel(*kind))
    if target.native:
        native_kernels.rewrite(model)
    has_masks = any(node.op_type in elementwise.FAST_MASKS and node.domain == DOMAIN for node in model.graph)
    masks = elementwise.EXACT_MASKS if target.exact_masks else elementwise.FAST_MASKS
    passes.rewrite(model, _STANDARD | masks | (sums.FOR_GPUS if target.cuda else sums.FOR_CPUS))
    if target.cuda:
        cuda_forms.adapt(model, contrib=target.contrib)
    products.tidy(model, contrib=target.contrib)
    passes.deduplicate(model)
    model.opset_imports.pop(DOMAIN, None)
    return has_masks and not target.exact_masks
