"""Rewrites high-level nodes into the kernels that a runtime has. Never imports torch.

Each has a form in standard operators, which serves wherever no better kernel does.
"""

import onnx_ir as ir

from ort_trainer._graph import DOMAIN, passes
from ort_trainer._lowering import convolution, elementwise, indexing, losses, normalization, products, sums
from ort_trainer._lowering import native as native_kernels

_STANDARD = {**elementwise.RULES, **normalization.RULES, **convolution.RULES, **indexing.RULES, **losses.RULES}
_STANDARD |= sums.RULES


def lower(model: ir.Model, *, native: bool = False, contrib: bool = False, exact_masks: bool = False) -> bool:
    """`native` admits our own kernels, and `contrib` the runtime's non-standard ones.

    Selecting with `Where` takes some twenty times as long as multiplying by 0 and 1, and gives the same unless a
    masked element is not finite. So masks multiply unless `exact_masks` is set. Returns whether any mask does.
    """
    passes.prune(model)
    if native:
        native_kernels.rewrite(model)
    has_masks = any(node.op_type in elementwise.FAST_MASKS and node.domain == DOMAIN for node in model.graph)
    passes.rewrite(model, _STANDARD | (elementwise.EXACT_MASKS if exact_masks else elementwise.FAST_MASKS))
    products.tidy(model, contrib=contrib)
    passes.deduplicate(model)
    model.opset_imports.pop(DOMAIN, None)
    return has_masks and not exact_masks
