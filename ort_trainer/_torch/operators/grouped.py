"""The grouped matrix product, with which a mixture of experts multiplies each token by its own expert's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._graph import DOMAIN
from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.emitting import emit


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: None = None
) -> Tensor:
    """A matrix is cut into groups at `offs`, and a stack has one matrix for each. PyTorch takes no bias."""
    result: Tensor
    if offs is None:
        result = left @ right
    elif right.dim() == 3:
        result = markers.grouped_gemm(left, right, offs.long())
    elif left.dim() == 3:
        result = markers.grouped_gemm(right.T, left.mT, offs.long()).T
    else:
        result = markers.grouped_outer(left.T, right, offs.long())
    return result


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten._grouped_mm.default: _grouped_mm}

# The operators of other libraries, which exist only once those are imported.
DECOMPOSITIONS_BY_NAME: dict[str, Callable[..., Any]] = {"transformers::grouped_mm_fallback": _grouped_mm}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    markers.grouped_gemm: lambda *operands: emit(DOMAIN, "GroupedGemm", operands)[0],
    markers.grouped_outer: lambda *operands: emit(DOMAIN, "GroupedOuter", operands)[0],
}
