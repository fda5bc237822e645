"""Computes in float32 what PyTorch would compute in 16 bits."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.tracing.values import HALVES, leaves, mapped


@contextlib.contextmanager
def wide_default() -> Iterator[None]:
    """Makes float32 the default type if that has 16 bits, since such results as a quotient of integers get it."""
    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float32 if default in HALVES else default)
        yield
    finally:
        torch.set_default_dtype(default)


def has_rounded(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> bool:
    """Tells whether the results have 16 bits, and would be others in float32."""

    def widen(given: Tensor | torch.dtype) -> Tensor | torch.dtype:
        if isinstance(given, Tensor):
            return given.float() if given.dtype in HALVES else given
        return torch.float32 if given in HALVES else given

    if not any(isinstance(result, Tensor) and result.dtype in HALVES for result in leaves(results)):
        return False
    args, kwargs = mapped((Tensor, torch.dtype), widen, (args, kwargs))
    with wide_default():
        pairs = zip(leaves(mapped(Tensor, widen, results)), leaves(operator(*args, **kwargs)), strict=True)
    return not all(torch.equal(narrow, wide) for narrow, wide in pairs)
