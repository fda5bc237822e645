"""Rewrites high-level nodes into the kernels that a runtime has. Never imports torch.

Each has a form in standard operators, which serves wherever no better kernel does.
"""

import onnx_ir as ir

from ort_trainer._graph import DOMAIN, passes
from ort_trainer._lowering import (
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
from ort_trainer._lowering import cuda as cuda_forms
from ort_trainer._lowering import native as native_kernels

_STANDARD = {**elementwise.RULES, **normalization.RULES, **convolution.RULES, **indexing.RULES, **losses.RULES}


def lower(
    model: ir.Model,
    *,
    native: bool = False,
    contrib: bool = False,
    exact_masks: bool = False,
    half: ir.DataType | None = None,
    cuda: bool = False,
) -> bool:
    """`native` admits our own kernels, and `contrib` the runtime's non-standard ones.

    `half` is the 16-bit type for the products that `precision` has marked. With `cuda`, the graph is for a GPU.

    Selecting with `Where` takes some twenty times as long as multiplying by 0 and 1, and gives the same unless a
    masked element is not finite. So masks multiply unless `exact_masks` is set. Returns whether any mask does.
    """
    passes.prune(model)
    if half is not None:
        precision.round_products(model, half, lambda *kind: cuda and cuda_kernels.has_kernel(*kind))
    if native:
        native_kernels.rewrite(model)
    has_masks = any(node.op_type in elementwise.FAST_MASKS and node.domain == DOMAIN for node in model.graph)
    masks = elementwise.EXACT_MASKS if exact_masks else elementwise.FAST_MASKS
    passes.rewrite(model, _STANDARD | masks | (sums.FOR_GPUS if cuda else sums.FOR_CPUS))
    if cuda:
        cuda_forms.adapt(model, contrib=contrib)
    products.tidy(model, contrib=contrib)
    passes.deduplicate(model)
    model.opset_imports.pop(DOMAIN, None)
    return has_masks and not exact_masks
