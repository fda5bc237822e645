"""Rewrites high-level nodes into the kernels that a runtime has. Never imports torch."""

import onnx_ir as ir

from ort_trainer._graph import DOMAIN, passes
from ort_trainer._lowering import convolution, elementwise, normalization, products, scatter


def lower(model: ir.Model, *, exact_masks: bool = False, contrib: bool = True) -> bool:
    """Leaves only nodes that ONNX Runtime runs, or with `contrib` off only standard ones.

    Selecting with `Where` takes some twenty times as long as multiplying by 0 and 1, and gives the same unless a
    masked element is not finite. So masks multiply unless `exact_masks` is set. Returns whether any mask does.
    """
    passes.prune(model)
    multiplies = not exact_masks and any(node.op_type in elementwise.FAST_MASKS for node in model.graph)
    masks = elementwise.EXACT_MASKS if exact_masks else elementwise.FAST_MASKS
    passes.rewrite(model, {**elementwise.RULES, **masks, **normalization.RULES, **convolution.RULES, **scatter.RULES})
    products.tidy(model, contrib=contrib)
    passes.deduplicate(model)
    model.opset_imports.pop(DOMAIN, None)
    return multiplies
